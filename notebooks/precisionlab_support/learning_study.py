"""The size, the tables and the sentences of notebook 09's experiments on a language model.

A *change* is in per cent of the baseline's mean test loss, from differences that are taken seed by seed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from precisionlab import record
from precisionlab.bench import estimates
from precisionlab.bench.estimates import Estimate
from precisionlab.errors import InputError
from precisionlab.text import percent

from . import learning_figures
from .learning_model import CONTEXT, HEAD_WIDTH, ByteTransformer
from .learning_runs import LanguageTask, TrainedRuns
from .learning_text import python_source

LIMIT = 1.0  # the change that counts as an effect, in per cent

_LARGEST_CPU_TASK = {"width": 64, "seeds": 3, "batch": 16, "steps": 300}


def language_task(device: torch.device, *, width: int, seeds: int, batch: int, steps: int) -> LanguageTask:
    """Check the task's size, read its text, and say what it is. A CPU gets a smaller task than one that takes hours."""
    size = {"width": width, "seeds": seeds, "batch": batch, "steps": steps}
    if width < HEAD_WIDTH or width % HEAD_WIDTH:
        raise InputError(f"lm_width must be a multiple of {HEAD_WIDTH}, the width of an attention head, not {width}.")
    if seeds < 3 or batch < 1 or steps < 4:
        raise InputError("The language model needs lm_seeds of 3, lm_batch of 1 and lm_steps of 4, or more.")
    if device.type == "cpu" and _work(**size) > _work(**_LARGEST_CPU_TASK):
        size = _LARGEST_CPU_TASK
        reason = "a CPU is too slow, so {seeds} seeds take {steps} steps at width {width} and batch {batch}"
        record.skip(f"the language model of width {width}", reason.format(**size), shrunk_to=size["width"])
    model = ByteTransformer(size["width"])
    task = LanguageTask(model, python_source(device), size["seeds"], size["batch"], size["steps"])
    record.say(f"We train {task}.")
    return task


def _work(width: int, seeds: int, batch: int, steps: int) -> int:
    """Return a number that the task's arithmetic is proportional to."""
    return ByteTransformer(width).size * seeds * batch * steps


def bytes_needed(width: int, runs: int, batch: int) -> int:
    """Estimate the memory of a stack of runs: ten copies of the weights, and 200 × `width` numbers for each token."""
    return 4 * runs * (10 * ByteTransformer(width).size + 200 * width * batch * CONTEXT)


def change_from(base: "pd.Series[float]", losses: "pd.Series[float]", confidence: float = 0.95) -> Estimate:
    """Return the change from one loss for each seed to another. It is NaN if a run of either has diverged."""
    return estimates.mean_of(100 * (losses - base) / base.mean(skipna=False), confidence)


def changes_from(base: str, losses: Mapping[str, "pd.Series[float]"], confidence: float = 0.95) -> pd.DataFrame:
    """Return each recipe's mean test loss, and its change from the recipe `base` with an interval."""
    rows = {}
    for name, by_seed in losses.items():
        change = change_from(losses[base], by_seed, confidence)
        rows[name] = (by_seed.mean(skipna=False), change.value, change.low, change.high)
    columns = ["test loss", "change, %", "from", "to"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("recipe")


def in_words(change: Estimate) -> str:
    """Write a change with its interval."""
    if not math.isfinite(change.value):
        return "an unknown amount, since a run diverged"
    value, low, high = (percent(each / 100, signed=True) for each in (change.value, change.low, change.high))
    return f"{value} (interval {low} to {high})"


def kind_of(*recipes: TrainedRuns) -> record.Kind:
    """Return "emulated" if any of these recipes' matmuls were."""
    return "emulated" if any(runs.emulated for runs in recipes) else "measured"


@dataclass(frozen=True)
class LanguageStudy:
    """The task with its float32 baseline, against which each experiment is reported."""

    task: LanguageTask
    baseline: TrainedRuns  # at every learning rate of the sweep

    @property
    def best_rate(self) -> float:
        """The learning rate with float32's lowest final training loss. A diverged run counts as the worst."""
        losses = self.baseline.results["training loss"].fillna(math.inf)
        means = losses.groupby("learning rate").mean()
        return float(means.index[int(means.argmin())])

    @property
    def best_weights(self) -> Tensor:
        """Each seed's final weights in float32 at the best learning rate."""
        rows = self.baseline.results.index.get_level_values("learning rate") == self.best_rate
        return self.baseline.weights[torch.tensor(rows)]

    def losses(self, runs: TrainedRuns, column: str = "test loss") -> "pd.Series[float]":
        """Return each seed's loss at the best learning rate."""
        return runs.results[column].xs(self.best_rate)

    @property
    def too_small(self) -> str:
        """Why this task cannot judge a recipe, or "" if float32 beat a table of byte pairs with every seed."""
        if (self.losses(self.baseline) < self.task.bigram_loss).all():
            return ""
        return "The float32 model does not beat a table of byte pairs, so this run is too small to judge by."

    def _title(self, finding: str) -> str:
        return "This run is too small to judge the recipes by" if self.too_small else finding

    def show_baseline(self) -> None:
        """Show float32's loss at each learning rate, and say whether it has learnt enough to judge by."""
        means = self.baseline.results[["training loss", "test loss"]].fillna(math.inf).groupby("learning rate").mean()
        record.table("lm_fp32", means)
        found = (
            f"The best rate is **{self.best_rate:g}**, with a test loss of {means['test loss'][self.best_rate]:.3f} "
            f"nats a byte. A table of byte pairs gets {self.task.bigram_loss:.3f}."
        )
        if self.too_small:
            advice = "What follows shows the method, and its numbers say little. Use `--profile full` on a GPU."
            record.say(f"{found} **{self.too_small}** {advice}")
            return
        found += " Every seed does better, so the model has learnt to use its context."
        if self.best_rate in (means.index.min(), means.index.max()):
            found += " **That rate is at an end of the sweep**, so a better one may lie beyond `RATES_OF_ADAM`."
        record.say(found)

    def show_bits(self, by_bits: Mapping[int, "pd.Series[float]"]) -> None:
        """Show the test loss of the trained weights, by the significant bits that they were rounded to."""
        table = changes_from("24", {str(bits): losses for bits, losses in by_bits.items()})
        record.table("lm_bits", table.rename_axis("significant bits"), kind="emulated")
        found = f"One-bit weights change the test loss by **{in_words(change_from(by_bits[24], by_bits[1]))}**."
        if table["from"]["4"] > 0:
            factor = (table["change, %"]["1"] / table["change, %"]["4"]) ** (1 / 3)
            found += f" From four bits down, each bit multiplies the cost by {factor:.1f}, where we predicted 4."
        record.say(found)

    def show_sweep(self, sweep: Mapping[str, TrainedRuns]) -> None:
        """Draw each recipe's change from float32 at each learning rate. One of them is "bf16 weights"."""
        by_rate = {}
        for rate in self.baseline.results.index.unique("learning rate"):
            losses = {name: runs.results["test loss"].xs(rate) for name, runs in sweep.items()}
            by_rate[rate] = changes_from("fp32", losses)
        table = pd.concat(by_rate, names=["learning rate"])
        kind = kind_of(*sweep.values())
        record.table("lm_rates", table, kind=kind, show=False)

        lowest = min(by_rate)
        at_lowest, at_best = (by_rate[rate]["change, %"]["bf16 weights"] for rate in (lowest, self.best_rate))
        title = f"bf16 weights change the loss by {at_lowest:+.1f}% at the lowest rate, and {at_best:+.1f}% at the best"
        if not math.isfinite(at_lowest + at_best):
            title = "Some runs diverged, and their points are missing"
        record.figure("lm_rates", learning_figures.changes_by_rate(self._title(title), table), kind=kind)
        lines = [f"At the lowest rate, {lowest:g}, the test loss changes from float32's as follows.\n"]
        for name, row in by_rate[lowest].drop("fp32").iterrows():
            lines.append(f"- {name}: {in_words(Estimate(row['change, %'], row['from'], row['to']))}")
        record.say("\n".join(lines))

    def show_formats(self, recipes: Mapping[str, TrainedRuns]) -> None:
        """Show and draw each recipe's change from float32, at the best learning rate."""
        table = changes_from("fp32", {name: self.losses(runs) for name, runs in recipes.items()})
        table["skipped steps"] = [self.losses(runs, "skipped steps").mean() for runs in recipes.values()]
        table["matmuls"] = [kind_of(runs) for runs in recipes.values()]
        kind = kind_of(*recipes.values())
        record.table("lm_formats", table, kind=kind)
        worst = str(table["change, %"].drop("fp32").fillna(math.inf).idxmax())
        change = table["change, %"][worst]
        title = f"{worst} fares worst, and changes the test loss by {change:+.1f}%"
        if not math.isfinite(change):
            title = f"Training with {worst} diverged"
        narrow = table.drop("fp32")
        labels = {name: f"{name} (emulated)" for name, runs in recipes.items() if runs.emulated}
        figure = learning_figures.changes_by_recipe(self._title(title), narrow.rename(index=labels), LIMIT)
        record.figure("lm_formats", figure, kind=kind)
        if not self.too_small:
            harmful = narrow.index[narrow["from"] > LIMIT]
            harmless = narrow.index[narrow["to"] < LIMIT]
            record.say(
                f"Clearly over the limit of {LIMIT:g}%: **{'; '.join(harmful) or 'none'}**. "
                f"Clearly under it: {'; '.join(harmless) or 'none'}."
            )

    def show_recovery(self, nearest: Mapping[str, TrainedRuns], stochastic: Mapping[str, TrainedRuns]) -> None:
        """Say how much of each format's harm goes away when its gradients are rounded stochastically."""
        base = self.losses(self.baseline)
        rows = {}
        sentences = []
        for name, runs in stochastic.items():
            before, after = self.losses(nearest[name]), self.losses(runs)
            change = change_from(before, after)
            harm = change_from(base, before)
            recovered = 100 * (before - after).mean() / (before - base).mean() if harm.low > 0 else math.nan
            rows[name] = (harm.value, change_from(base, after).value, recovered)
            if change.high < 0 and harm.low > 0:
                meaning = f"That **recovers {recovered:.0f}%** of what the format had cost."
            elif change.low > 0:
                meaning = "Here it **does more harm than good**."
            else:
                meaning = "That shows **no clear recovery**."
            sentence = f"- In {name}, stochastic rounding changes the test loss by {in_words(change)}."
            sentences.append(sentence if self.too_small else f"{sentence} {meaning}")
        columns = ["to nearest, % above fp32", "stochastic, % above fp32", "recovered, %"]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
        record.table("lm_stochastic", table.rename_axis("gradients in"), kind="emulated")
        record.say("\n".join(sentences))

    def show_overfitting(self, recipes: Mapping[str, TrainedRuns], excerpt: Tensor) -> None:
        """Show the runs on a short excerpt. The intervals are widened to hold for all the comparisons at once."""
        table = self.overfitting(recipes)
        table.insert(0, "training loss", [self.losses(runs, "training loss").mean() for runs in recipes.values()])
        record.table("lm_overfitting", table, kind=kind_of(*recipes.values()))
        passes = self.task.steps * self.task.tokens / len(excerpt)
        record.say(
            f"Each run made {passes:.1f} passes over {len(excerpt):,} bytes. In float32 it ends with a loss of "
            f"{table['training loss']['fp32']:.2f} on them, and of {table['test loss']['fp32']:.2f} on new text."
        )

    def overfitting(self, recipes: Mapping[str, TrainedRuns]) -> pd.DataFrame:
        """Return each recipe's change from float32, with intervals that all hold together with 95% confidence."""
        losses = {name: self.losses(runs) for name, runs in recipes.items()}
        return changes_from("fp32", losses, confidence=1 - 0.05 / (len(recipes) - 1))

    def save_runs(self, experiments: Mapping[str, Mapping[str, TrainedRuns]]) -> None:
        """Save every run's losses, and the seconds that each recipe took, by experiment and recipe."""
        recipes = {(part, name): runs for part, group in experiments.items() for name, runs in group.items()}
        names = ["experiment", "recipe"]
        results = pd.concat({key: runs.results for key, runs in recipes.items()}, names=names)
        record.table("lm_runs", results, kind=kind_of(*recipes.values()), show=False)
        seconds = pd.Series({key: runs.seconds for key, runs in recipes.items()}).rename_axis(names)
        record.table("lm_seconds", seconds.to_frame("seconds"), show=False)
