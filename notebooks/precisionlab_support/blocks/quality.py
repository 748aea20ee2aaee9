"""What each block format does to a language model in notebook 14: its tables, figures, sentences and headlines."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from precisionlab import plots, record, text
from precisionlab.bench.estimates import Estimate, mean_of
from precisionlab.errors import InputError, needed
from precisionlab.markup import escape_markdown
from precisionlab.modes import get_mode
from precisionlab.modes.linear import linear_layers, weight_by_output
from precisionlab.numerics.blocks import get_block_format
from precisionlab.predictions import compare_rows
from precisionlab_support import language_quality, published
from precisionlab_support.language_quality import Reading, divergence, overflowed

_BATCH = 8  # passages in one call, on every device, since they share a scale that serves a whole tensor
_BUDGETS = (4.25, 4.5, 6.25, 8.5)  # bits for each weight
_SLACK = 0.05  # bits by which a short last block may exceed a budget
_BITS_AXIS = (3.8, 11.4)  # with room for names on the right
_ROLES = {published.ORDINARY: ("", "an ordinary"), published.FRAGILE: ("_fragile", "a fragile")}


def inner_layers(network: Any) -> Iterator[Any]:
    """Yield every linear layer but the last, which makes the logits."""
    return (layer for _, layer in linear_layers(network) if layer is not network.get_output_embeddings())


def bits_per_weight(network: Any, name: str) -> float:
    """Return the mean bits of a weight of the inner layers in a format, with its scales."""
    fmt = get_block_format(name)
    shapes = [weight_by_output(layer).shape for layer in inner_layers(network)]
    bits = [fmt.bits_per_value(shape, tile=fmt.tiled_weights) for shape in shapes]
    return float(np.average(bits, weights=[shape.numel() for shape in shapes]))


class Reader:
    """A model's passages with its float32 logits, against which a changed copy of the network is scored."""

    def __init__(self, model: published.LanguageModel, passages: Tensor) -> None:
        if not any(inner_layers(model.network)):
            raise InputError(f"{model.name} has no plain linear layer to quantize, other than its last.")
        self._batches = passages.split(_BATCH)
        self._exact = [self._logits(model.network, batch) for batch in self._batches]

    def __call__(self, network: Any) -> Reading:
        """Return the loss, the KL divergence, the top-1 agreement and the number of predictions of each passage."""
        rows: list[dict[str, float]] = []
        for batch, exact in zip(self._batches, self._exact, strict=True):
            rows.extend(map(_score_passage, self._logits(network, batch), exact, batch[:, 1:]))
        return pd.DataFrame(rows)

    @staticmethod
    def _logits(network: Any, batch: Tensor) -> Tensor:
        with get_mode("fp32").switches():  # TF32 would add an error of its own
            logits: Tensor = network(batch, use_cache=False).logits
        return logits[:, :-1]  # nothing follows the last token


def _score_passage(logits: Tensor, exact: Tensor, targets: Tensor) -> dict[str, float]:
    found = compare_rows(logits, exact)
    measures = {"kl": found.kl, "agreement": found.agrees}
    # float32 is enough for a loss, and a CPU takes far longer over compare_rows's in float64.
    measures["loss"] = F.cross_entropy(logits, targets)
    measures["exact loss"] = F.cross_entropy(exact, targets)
    return {name: values.double().mean().item() for name, values in measures.items()} | {"tokens": len(targets)}


def agreement(reading: Reading) -> Estimate:
    """Return the top-1 agreement in percent, with an interval over the passages.

    A few passages can agree by chance, so the interval is never narrower than Wilson's for independent tokens.
    """
    mean = mean_of(reading["agreement"])
    tokens = int(reading["tokens"].sum())
    binomtest = needed("scipy.stats", "Install scipy.").binomtest
    least = binomtest(round(mean.value * tokens), tokens).proportion_ci(method="wilson")
    return Estimate(mean.value, max(min(mean.low, least.low), 0), min(max(mean.high, least.high), 1)).times(100)


def _perplexity_change(reading: Reading) -> Estimate:
    return language_quality.perplexity_change(reading, _in_float32(reading))


def _in_float32(reading: Reading) -> Reading:
    return reading.assign(loss=reading["exact loss"])


@dataclass(frozen=True)
class ModelResult:
    """One model's readings, each under the name of its format."""

    label: str
    model: published.LanguageModel
    passages: Tensor
    weights_alone: dict[str, Reading]
    with_activations: dict[str, Reading]

    def bits(self) -> dict[str, float]:
        """Return the bits for each weight in each format that kept the logits finite."""
        finite = [name for name, reading in self.weights_alone.items() if not overflowed(reading)]
        return {name: bits_per_weight(self.model.network, name) for name in finite}

    def kl(self, name: str) -> Estimate:
        """Return the divergence with the weights alone in a format."""
        return divergence(self.weights_alone[name])

    def activation_factors(self) -> dict[str, float]:
        """Return by how much quantizing the activations too multiplies the divergence, where both are finite."""
        return {
            name: divergence(reading).value / self.kl(name).value
            for name, reading in self.with_activations.items()
            if not overflowed(reading) and self.kl(name) > 0
        }

    def frontier(self) -> list[str]:
        """Return the formats that have less divergence than every format of as few bits or fewer, smallest first."""
        bits = self.bits()
        best: list[str] = []
        for name in sorted(bits, key=lambda name: (round(bits[name], 2), self.kl(name).value)):
            if not best or self.kl(name) < self.kl(best[-1]).value:
                best.append(name)
        return best

    def best_within(self, budget: float) -> list[str]:
        """Return the best format of at most `budget` bits, and then those that these passages cannot tell from it."""
        fitting = [name for name, bits in self.bits().items() if bits <= budget + _SLACK]
        ranked = sorted(fitting, key=lambda name: self.kl(name).value)
        kl = {name: self.weights_alone[name]["kl"] for name in ranked}
        return [name for name in ranked if mean_of(kl[name] - kl[ranked[0]]).low <= 0]


def _measures(reading: Reading) -> dict[str, object]:
    """Return the cells that give the three measures with their intervals."""
    change = language_quality.change_in_words(reading, _in_float32(reading))
    if overflowed(reading):
        return {"perplexity": change}
    kl = divergence(reading)
    top_1 = agreement(reading)
    return {
        "KL": f"{kl.value:.2g} ({kl.low:.2g} to {kl.high:.2g})",
        "top-1, %": f"{top_1.value:.1f} ({top_1.low:.1f} to {top_1.high:.1f})",
        "perplexity": change,
    }


def bits_chart(results: Sequence[ModelResult]) -> Figure:
    """Draw the three measures against the bits for each weight, and mark the least divergence at each size."""
    winners = [f"{' or '.join(best)} for {each.label}" for each in results if (best := each.best_within(4.5))]
    title = f"The best format of at most 4.5 bits is {', and '.join(winners) or 'not known'}"
    fig, _ = plots.chart(title, "", "", height=8.6)
    fig.axes[0].remove()
    fig.set_figwidth(max(fig.get_figwidth(), 3.2 * len(results)))
    axes = fig.subplots(3, len(results), sharex=True, sharey="row", squeeze=False, height_ratios=(3, 1, 1))
    for row, (label, measure) in zip(axes, _CHARTED.items(), strict=True):
        row[0].set_ylabel(label)
        for ax, result in zip(row, results, strict=True):
            _draw_formats(ax, result, measure)
    first = axes[0, 0]
    first.set(yscale="log", xlim=_BITS_AXIS, xticks=range(4, 10))
    first.margins(y=0.12)
    first.set_ylim(first.get_ylim())  # from here on, nothing moves the axis
    for top, bottom, result in zip(axes[0], axes[-1], results, strict=True):
        top.set_title(result.label)
        bottom.set_xlabel("bits for each weight")
        _shade_what_is_beaten(top, result)
        _name_the_dots(top, result)
    first.plot([], [], "o", color="0.4", markersize=7, label="the least divergence at its size")
    first.plot([], [], "o", color="0.4", markersize=7, fillstyle="none", label="beaten at its size")
    fig.legend(loc="outside lower center", ncols=2, title="Bars are 95% intervals.")
    return fig


_CHARTED = {
    "KL divergence, nats for each token": divergence,
    "top-1\nagreement, %": agreement,
    "change in\nperplexity, %": _perplexity_change,
}


def _draw_formats(ax: Axes, result: ModelResult, measure: Callable[[Reading], Estimate]) -> None:
    """Draw a dot with an interval for each format, filled if it has the least divergence at its size."""
    best = result.frontier()
    for name, bits in result.bits().items():
        found = measure(result.weights_alone[name])
        reach = [[found.value - found.low], [found.high - found.value]]
        colour = plots.COLOURS[name]
        face, layer = (colour, 4) if name in best else ("white", 3)
        ax.errorbar(bits, found.value, reach, marker="o", markersize=7, color=colour, mfc=face, zorder=layer)


def _shade_what_is_beaten(ax: Axes, result: ModelResult) -> None:
    """Shade every point for which some format has both fewer bits and less divergence."""
    bits = result.bits()
    for name in result.frontier():
        ax.fill_between([bits[name], _BITS_AXIS[1]], result.kl(name).value, ax.get_ylim()[1], color="#EAEFF5", zorder=0)


def _name_the_dots(ax: Axes, result: ModelResult) -> None:
    """Write the names of each cluster of dots in a column beside it, in the order of the dots."""
    bits = result.bits()
    best = result.frontier()
    low, high = np.log10(ax.get_ylim())
    # The bits of each cluster, and where its names start or end.
    for least, most, x, alignment in ((0, 5.5, 5.3, "left"), (5.5, 7.5, 5.9, "right"), (7.5, math.inf, 9.0, "left")):
        heights = {name: np.log10(max(result.kl(name).value, 10**low)) for name in bits if least <= bits[name] < most}
        names = sorted(heights, key=heights.__getitem__)
        places = plots.spread((np.array([heights[name] for name in names]) - low) / (high - low), 0.045)
        for name, place in zip(names, places, strict=True):
            ax.annotate(
                name,
                (bits[name], 10 ** heights[name]),
                (x, 10 ** (low + place * (high - low))),
                ha=alignment,
                va="center",
                fontsize=10,
                fontweight="bold" if name in best else "normal",
                arrowprops={
                    "arrowstyle": "-",
                    "color": "0.5",
                    "lw": 0.6,
                    "shrinkB": 4,
                    "relpos": (alignment == "right", 0.5),
                },
            )


def activations_chart(results: Sequence[ModelResult], ratios: Sequence[float]) -> Figure:
    """Draw each format's divergence with the weights alone quantized, and with the activations too."""
    title = f"Quantizing the activations too multiplies the divergence by {min(ratios):.1f} to {max(ratios):,.1f}"
    fig, _ = plots.chart(title, "KL divergence, nats", "", log="x", panels=len(results))
    first, *others = fig.axes
    for ax in others:
        ax.sharex(first)
    names = list(results[0].with_activations)
    for ax, result in zip(fig.axes, results, strict=True):
        for row, name in enumerate(names):
            ends = [each[name]["kl"].mean(skipna=False) for each in (result.weights_alone, result.with_activations)]
            colour = plots.COLOURS[name]
            ax.plot(ends, [row, row], color=colour)
            ax.plot(ends[0], row, "o", markersize=8, color=colour, mfc="white")
            ax.plot(ends[1], row, "o", markersize=8, color=colour)
        ax.set_title(result.label)
    first.set_yticks(range(len(names)), names)
    first.invert_yaxis()
    first.plot([], [], "o", markersize=8, color="0.4", mfc="white", label="weights alone")
    first.plot([], [], "o", markersize=8, color="0.4", label="weights and activations")
    fig.legend(loc="outside lower center", ncols=2)
    return fig


def show_weights(results: Sequence[ModelResult]) -> None:
    """Draw the divergence against the size, and tabulate the best format for each budget of bits."""
    if not results:
        record.say("No pretrained model is available here, so the measurements go on at the section on speed.")
        return
    record.figure("quality_against_bits", bits_chart(results), kind="emulated")
    rows = []
    for result in results:
        for budget in _BUDGETS:
            if ranked := result.best_within(budget):
                row = {"model": result.label, "bits, at most": budget, "best": ranked[0]}
                rows.append(
                    row | {"KL": result.kl(ranked[0]).value, "too close to call": ", ".join(ranked[1:]) or None}
                )
    record.table("best_at_each_size", pd.DataFrame(rows), kind="emulated")


def show_measures(results: Sequence[ModelResult]) -> None:
    """Tabulate all three measures for the weights alone, and say what each model read."""
    rows = []
    for result in results:
        bits = {name: bits_per_weight(result.model.network, name) for name in result.weights_alone}
        for name in sorted(bits, key=bits.__getitem__, reverse=True):
            row = {"model": result.label, "format": name, "bits": bits[name]}
            rows.append(row | _measures(result.weights_alone[name]))
    if rows:
        record.table("weights_alone", pd.DataFrame(rows), kind="emulated")
    for result in results:
        count, length = result.passages.shape
        network = result.model.network
        share = sum(layer.weight.numel() for layer in inner_layers(network)) / network.num_parameters()
        perplexity = math.exp(next(iter(result.weights_alone.values()))["exact loss"].mean())
        record.say(
            f"**{escape_markdown(result.label)}** read {count} passages of {length} tokens, with a perplexity of "
            f"{perplexity:.1f} in float32. The quantized layers hold {text.percent(share)} of its parameters. "
            f"Its divergence in q4_0 is {result.kl('q4_0').value / result.kl('q8_0').value:,.0f}× that in q8_0, "
            "where we predicted 256×. "
            f"In MXFP4 it is {result.kl('mxfp4').value / result.kl('nvfp4').value:.2f}× that in NVFP4, "
            "where the quarter of a bit alone would explain 1.41×."
        )


def show_activations(results: Sequence[ModelResult]) -> None:
    """Draw and tabulate what quantizing the activations adds."""
    ratios = [factor for result in results for factor in result.activation_factors().values()]
    if ratios:
        record.figure("activations", activations_chart(results, ratios), kind="emulated")
    rows = [
        {"model": result.label, "format": name, **_measures(reading)}
        for result in results
        for name, reading in result.with_activations.items()
    ]
    if rows:
        record.table("weights_and_activations", pd.DataFrame(rows), kind="emulated")
    for result in results:
        if factors := result.activation_factors():
            worst = max(factors, key=factors.__getitem__)
            best = min(factors, key=lambda name: divergence(result.with_activations[name]).value)
            record.say(
                f"For **{escape_markdown(result.label)}** the median factor is {np.median([*factors.values()]):.1f}, "
                f"where we predicted 2. The largest is {factors[worst]:,.1f}, in {worst}. "
                f"With the activations quantized, {best} has the least divergence."
            )
    if [result.model.name for result in results] == [published.FRAGILE]:
        record.say(
            "This run has only the fragile model, whose ranking of the formats need not be an ordinary model's. "
            "The project's `results/cpu` folder holds a run with both."
        )


def record_headlines(results: Sequence[ModelResult]) -> None:
    """Record the divergence of the two usual models in the settings that the report's guide speaks of."""
    for result in results:
        if result.model.name not in _ROLES:
            continue
        suffix, role = _ROLES[result.model.name]
        count, length = result.passages.shape
        settings: Mapping[str, tuple[str, Reading]] = {
            "w_int8_row": ("weights in int8 by row", result.weights_alone["int8-row"]),
            "fp8_row": ("weights and activations in fp8 by row", result.with_activations["fp8-row"]),
            "w_nvfp4": ("weights in NVFP4", result.weights_alone["nvfp4"]),
            "nvfp4": ("weights and activations in NVFP4", result.with_activations["nvfp4"]),
        }
        for key, (words, reading) in settings.items():
            record.headline(
                f"blocks.kl_{key}{suffix}",
                divergence(reading),
                f"KL divergence of {role} language model with {words}",
                measures="numerics",
                unit="nats",
                better="lower",
                kind="emulated",
                baseline="float32",
                conditions=f"{result.label}, {count} passages of {length} tokens, plain rounding with no calibration",
            )
