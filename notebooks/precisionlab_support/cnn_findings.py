"""The tables, figures, sentences and headlines that notebook 08 makes from its trials."""

import statistics
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from precisionlab import record
from precisionlab.bench.estimates import Estimate
from precisionlab.modes import MODES

from . import data_parallel, training_figures
from .cnn_trials import CnnBench, CnnTrial, trials_table
from .garbage import free_unused_memory

Trials = dict[tuple[str, str], CnnTrial]  # by the network and the configuration's name

_CAUSES = {
    "fp32": "storage alone",
    "default": "tensor cores alone (default)",
    "amp-fp16": "all of amp-fp16",
    "+ channels-last": "that, with channels-last",
}


class CnnFindings:
    """What the trials of every network in every configuration show."""

    def __init__(self, bench: CnnBench, trials: Trials) -> None:
        self.bench = bench
        self.trials = trials
        self.table = trials_table(trials)
        configurations = list(dict.fromkeys(name for _, name in trials))
        self._speedups = self.table["× fp32"].unstack("configuration").loc[list(bench.sides), configurations]
        self._errors = self.table["error"].unstack("configuration").drop(columns="fp32")
        self._typical = self._speedups.apply(statistics.geometric_mean)
        self.best = str(self._typical.drop(["fp32", "default"]).idxmax())  # the fastest kind of mixed precision
        self._on_gpu = bench.device.type == "cuda"
        self._has_tf32 = not MODES["tf32"].missing_on(bench.device)
        self._no_search = " without cuDNN's search" if self._on_gpu else ""

    def speedup_chart(self) -> Figure:
        """Draw each configuration's speed-up over strict float32."""
        title = (
            f"Over strict fp32{self._no_search}, an untouched script has {self._typical['default']:.1f}× the speed "
            f"and the best mixed precision {self._typical[self.best]:.1f}× (geometric means)"
        )
        return training_figures.speedups_by_network(title, self._speedups)

    def against_predictions(self) -> str:
        """Set the gains and the errors of the two 16-bit formats beside what the notebook predicted."""
        typical = self._typical
        errors = self._errors
        said = f"By itself, amp-fp16 has **{typical['amp-fp16'] / typical['default']:.2f}×** the speed of the default"
        if self._has_tf32:
            fp16_ratio = (errors["amp-fp16"] / errors["default"]).median()
            said += f", against a ceiling of about 2×, and typically {fp16_ratio:.1f}× its error"
        said += f". Channels-last multiplies its speed by **{typical['+ channels-last'] / typical['amp-fp16']:.2f}**."
        if "amp-bf16" in errors:
            bf16_ratio = statistics.geometric_mean(errors["amp-bf16"] / errors["amp-fp16"])
            said += f" bf16 has {typical['amp-bf16'] / typical['amp-fp16']:.2f}× the speed of fp16, "
            said += f"and {bf16_ratio:.1f}× its error, where we predicted 8×."
        return said

    def show_against_default(self, tuned_default: dict[str, CnnTrial], over_tuned: Estimate) -> None:
        """Compare the best mixed precision with the default, both untouched and tuned."""
        rows = {}
        for network, tuned in tuned_default.items():
            mixed = self.trials[network, self.best]
            rows[network] = {
                "untouched": self.trials[network, "default"].images_per_second,
                "tuned": tuned.images_per_second,
                "its layout": "channels-last" if tuned.configuration.channels_last else "plain",
                "mixed": mixed.images_per_second,
                "mixed / tuned": mixed.speedup_over(tuned).value,
            }
        record.table("default", pd.DataFrame.from_dict(rows, orient="index").rename_axis("img/s"))
        over_fp32 = self._typical[self.best]
        record.say(
            f"Mixed precision has **{over_tuned:.2f}×** the speed of the tuned default, as a geometric mean. "
            f"The same runs are {over_fp32 / self._typical['default']:.2f}× an untouched script, "
            f"and {over_fp32:.2f}× strict fp32{self._no_search}. "
            f"The error of its logits is at most {self._errors[self.best].max():.2g}, "
            f"and the default's is at most {self._errors['default'].max():.2g}."
        )
        if not self._has_tf32:
            record.say("This device has no TF32, so the default is strict fp32. Any gap between those two is noise.")

    def show_search(self, unsearched: Trials, searched: Trials, over_fp32: Estimate) -> None:
        """Show what cuDNN's search gained."""
        table = pd.DataFrame(
            {
                "img/s without": {key: trial.images_per_second for key, trial in unsearched.items()},
                "img/s with search": {key: trial.images_per_second for key, trial in searched.items()},
            }
        )
        table["gain"] = table["img/s with search"] / table["img/s without"]
        record.table("searched", table.rename_axis(["network", "configuration"]))
        record.say(
            f"The best mixed precision has **{over_fp32:.2f}×** the speed of strict float32 with the search, "
            f"against {self._typical[self.best]:.2f}× without it. "
            "The headline over strict float32 is the first of these."
        )

    def time_chart(self, total_ms: pd.DataFrame) -> Figure:
        """Draw where a step's time goes, given each configuration's kernel time summed over the networks."""
        step_ms = (1e3 * self.bench.batch / self.table["img/s"]).groupby("configuration").sum()
        gain: Any = total_ms.loc["fp32"] / total_ms.loc["amp-fp16"]
        title = (
            f"Over fp32{self._no_search}, amp-fp16 gives the convolutions {gain['convolutions']:.1f}× the speed, "
            f"and the rest {gain['the rest']:.1f}×"
        )
        return training_figures.time_by_kind(title, "ms for one step, summed over the networks", total_ms, step_ms)

    def show_causes(self, gains: pd.DataFrame) -> None:
        """Show each cause's speed-up over fp32. The row "fp32" stands for storage alone."""
        record.table("causes", gains.rename(index=_CAUSES).rename_axis("speed, × fp32"))
        together = gains["together"]
        rest = gains["the rest"]
        said = f"Over fp32{self._no_search}, storage alone gives a step **{together['fp32']:.2f}×**. "
        if self._has_tf32:
            said += f"Tensor cores alone give it **{together['default']:.2f}×**. "
        said += f"Against the predicted ceiling of 2×, 16 bits give the rest {rest['amp-fp16']:.2f}× "
        said += f"in the plain layout. With channels-last as well, it gains {rest['+ channels-last']:.2f}×."
        record.say(said)

    def record_headlines(self, over_tuned: Estimate, over_fp32: Estimate, *, featured: bool) -> None:
        """Record the gain over the tuned default, its error, and the gain over strict float32."""
        chosen = self.trials[next(iter(self.bench.sides)), self.best].configuration
        recipe = chosen.mode
        if chosen.channels_last:
            recipe += ", channels-last"
        if chosen.graph:
            recipe += ", in a CUDA graph"
        workload = f"geometric mean of {', '.join(self.bench.sides)} at batch {self.bench.batch}"
        default_conditions = fp32_conditions = f"{recipe}; {workload}"
        default = "PyTorch's default"
        if self._has_tf32:
            default += " (TF32 convolutions, float32 matmuls)"
        default += " in its faster layout"
        if self._on_gpu:
            default += " and a CUDA graph"
            default_conditions += "; cuDNN's search off on both sides"
            fp32_conditions += "; cuDNN's search on for the baseline alone"
        speed: dict[str, Any] = {"measures": "speed", "unit": "×", "better": "higher"}
        record.headline(
            "cnn.speedup_over_default",
            over_tuned,
            "CNN training in mixed precision, over PyTorch's tuned default",
            baseline=default,
            conditions=default_conditions,
            featured=featured,
            **speed,
        )
        record.headline(
            "cnn.amp_error",
            statistics.geometric_mean(self._errors[self.best]),
            "Relative error of a CNN's logits in mixed precision",
            measures="numerics",
            better="lower",
            baseline="float32 with TF32 off",
            conditions=f"{recipe}; random weights; {workload}",
        )
        record.headline(
            "cnn.best_speedup_geomean",
            over_fp32,
            "CNN training in mixed precision, over strict float32",
            baseline="float32 with TF32 off, in the plain layout and with no graph",
            conditions=fp32_conditions,
            **speed,
        )


def show_scaling(bench: CnnBench, gpus: int) -> None:
    """Train the first network in one process and in `gpus` of them, and show how well each mode scales."""
    free_unused_memory()
    network = next(iter(bench.sides))
    scaling = pd.DataFrame(index=["fp32", "amp-fp16"])
    for processes in (1, gpus):
        scaling[f"img/s on {processes}"] = [_parallel_rate(bench, network, mode, processes) for mode in scaling.index]
    share = scaling[f"img/s on {gpus}"] / scaling["img/s on 1"] / gpus
    scaling["% of perfect scaling"] = 100 * share
    record.table("scaling", scaling.rename_axis(f"{network}, channels-last"))
    record.say(f"amp-fp16 reaches {share['amp-fp16']:.0%} of perfect scaling, and fp32 reaches {share['fp32']:.0%}.")


def _parallel_rate(bench: CnnBench, network: str, mode: str, processes: int) -> float:
    """Return the images per second of several processes together."""
    result = data_parallel.train_in_parallel(processes, network, bench.batch, bench.sides[network], mode, bench.device)
    assert result.drift == 0, "the processes ended with different weights"
    return result.images_per_second
