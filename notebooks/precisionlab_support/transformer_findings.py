"""The tables, figures, sentences and headlines that notebook 10 makes from its trials."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.optim import Optimizer

from precisionlab import record
from precisionlab.bench.estimates import Estimate
from precisionlab.bench.profiling import profile_call
from precisionlab.bench.timing import Race

from . import timeline, training_figures
from .garbage import collector_paused
from .transformer_trials import TransformerBench, TransformerTrial, state_mib

NEEDS_FULL_SIZE = "It needs a GPU, and the full-size model with its full batch."

_PROFILER_BARRED = "the profiler is not allowed to see this GPU"
_CHANGES = {
    "+ master weights": "bf16 with float32 master weights",
    "+ our attention": "our own attention kernel for 16, 32 or 64 tokens",
    "+ compiled": "torch.compile",
}


def in_graph(mode: str) -> str:
    """Return the name of the trial that runs `mode` in a CUDA graph."""
    return f"{mode} in a graph"


def toy_chart(toys: dict[str, timeline.Timeline]) -> Figure:
    """Draw the toy step with slow kernels, with fast ones, and with fast ones in a graph."""
    slow, fast, replayed = (toy.end for toy in toys.values())
    title = f"Kernels 4× as fast make this toy step {slow / fast:.1f}× as fast, and {slow / replayed:.1f}× in a graph"
    return timeline.draw_modelled(title, toys)


def fusion_in_words(gain: Estimate, error: float) -> str:
    """Set the compiled function's speed-up beside the prediction."""
    return (
        f"The compiled function has **{gain:.1f}×** the speed, where the count of "
        f"passes gives 2.3×. The count assumes that every kernel moves its bytes equally fast, and real kernels "
        f"differ. The two results differ by {error:.1g}, relative to their size."
    )


def dropout_table(with_dropout: TransformerTrial, without_dropout: TransformerTrial) -> pd.DataFrame:
    """Return one row that compares a step with dropout and without it."""
    row = {
        "mode": with_dropout.configuration.mode,
        "ms with dropout": with_dropout.ms,
        "ms without": without_dropout.ms,
        "gain": without_dropout.speedup_over(with_dropout).value,
    }
    return pd.DataFrame([row])


def show_suspects(suspects: Race, errors: dict[str, float], cast_cost: Estimate, detour_gain: Estimate) -> None:
    """Show the time and the error of each cast and scatter."""
    microseconds = {name: 1e6 * timing.median for name, timing in suspects.timings.items()}
    record.table("suspects", pd.DataFrame({"µs": microseconds, "error": errors}).rename_axis("operation"))
    record.say(
        f"The stochastic cast takes {cast_cost:.1f}× as long as the plain one. "
        f"The detour through float32 has {detour_gain:.2f}× the speed of the direct scatter."
    )


@collector_paused()
def profile_optimizers(optimizers: Mapping[str, Optimizer], updates: Race, device: torch.device) -> pd.DataFrame:
    """Profile one update by each optimizer, and return a table of that beside the times in `updates`."""
    rows = {}
    for name, optimizer in optimizers.items():
        optimizer.step()  # the first update sets up the state
        profile = profile_call(optimizer.step, device)
        rows[name] = {
            "ms": 1e3 * updates.timings[name].median,
            "kernel ms": 1e3 * profile.busy,
            "kernels": profile.launches,
            "state, MiB": state_mib(optimizer),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("optimizer")


def show_timelines(eager: timeline.Timeline, replayed: timeline.Timeline, mode: str) -> None:
    """Draw the recorded timelines of one step, launched eagerly and replayed."""
    if not (eager.kernels and replayed.kernels):
        record.skip("the recorded timeline", _PROFILER_BARRED)
        return
    title = (
        f"Under the profiler, an {mode} step takes {eager.end / 1e3:.0f} ms eagerly, "
        f"in {len(eager.launches):,} launches, and {replayed.end / 1e3:.0f} ms in a graph"
    )
    record.figure("timeline", timeline.draw_recorded(title, {"eager": eager, "in a graph": replayed}))


def judge_speed(
    number: int, speedup: Estimate, quoted: float, found: str, *, full_size: bool, part: str = "", **more: str
) -> None:
    """Judge a quoted speed-up as `record.claim_speed` does, or record that a small run cannot."""
    if full_size:
        record.claim_speed(number, speedup, quoted, found, part=part, **more)
    else:
        record.claim_speed(number, None, quoted, NEEDS_FULL_SIZE, part=part)


def judge_profile(
    number: int, verdict: str | bool, found: str, *, can_judge: bool, test: str, part: str, **more: str
) -> None:
    """Record a verdict that rests on a profile of the full-size model, or record that this run has none."""
    if can_judge:
        record.claim(number, verdict, found, test=test, part=part, **more)
    else:
        record.claim(number, record.NOT_RUN, f"{NEEDS_FULL_SIZE} It also needs the profiler.", test=test, part=part)


@dataclass(frozen=True)
class StepProfiles:
    """Where each trial's time goes, by the trial's name."""

    kernel_ms: pd.DataFrame  # a column for each kind of kernel
    launches: "pd.Series[int]"
    step_ms: "pd.Series[float]"  # from the timing, and not from the profile

    @staticmethod
    def of(bench: TransformerBench) -> "StepProfiles":
        """Profile every trial that the bench has run."""
        profiles = {name: bench.profile(trial.configuration) for name, trial in bench.trials.items()}
        seconds = pd.DataFrame.from_dict({name: each.seconds for name, each in profiles.items()}, orient="index")
        launches = pd.Series({name: each.launches for name, each in profiles.items()})
        return StepProfiles(1e3 * seconds, launches, pd.Series({name: each.ms for name, each in bench.trials.items()}))

    @property
    def saw_kernels(self) -> bool:
        """Whether the profiler was allowed to see the device."""
        return bool(self.kernel_ms["matmuls"].all())

    @property
    def busy(self) -> "pd.Series[float]":
        """The share of each step in which a kernel runs."""
        return (self.kernel_ms.sum(axis=1) / self.step_ms).clip(upper=1)


@dataclass(frozen=True)
class TransformerFindings:
    """What the trials show. On a CPU, which has no graphs, the eager trials stand in for those in a graph."""

    bench: TransformerBench
    amp: str  # the mode of mixed precision

    @property
    def _on_gpu(self) -> bool:
        return self.bench.device.type == "cuda"

    @property
    def baseline(self) -> str:
        """The name of the float32 trial that a fair speed-up is measured against."""
        return in_graph("fp32") if self._on_gpu else "fp32"

    @property
    def mixed(self) -> str:
        """The name of the mixed-precision trial that is launched as `baseline` is."""
        return in_graph(self.amp) if self._on_gpu else self.amp

    def gain(self, name: str, *, over: str) -> Estimate:
        """Return how many times as fast one trial was as another."""
        return self.bench.trials[name].speedup_over(self.bench.trials[over])

    def show_graphs(self, modes: Iterable[str]) -> None:
        """Show what a CUDA graph gave each mode."""
        record.table("graphs", self.bench.speeds(map(in_graph, modes), self.baseline))
        said = (
            f"The graph and fused Adam give fp32 {self.gain(self.baseline, over='fp32'):.2f}× its eager speed, "
            f"and {self.amp} {self.gain(self.mixed, over=self.amp):.2f}×. "
            f"Graph against graph, {self.amp} has **{self.gain(self.mixed, over=self.baseline):.2f}×** "
            "the speed of fp32."
        )
        if in_graph("tf32") in self.bench.trials:
            over_tf32 = self.gain(self.mixed, over=in_graph("tf32"))
            said += f" It has **{over_tf32:.2f}×** the speed of TF32, which takes only one line to turn on."
        record.say(said)

    def show_changes(self, changes: Iterable[str], best: str) -> None:
        """Show what each change gave over the one before it."""
        tuned = self.bench.speeds([self.mixed, *changes], self.baseline)
        record.table("tuned", tuned)
        each_gain = (tuned["ms"].shift() / tuned["ms"]).dropna()
        listed = "; ".join(f"“{name}” {gain:.2f}×" for name, gain in each_gain.items())
        record.say(
            f"Each change, over the row before it: {listed}. "
            f"The last row has **{self.gain(best, over=self.baseline):.2f}×** the speed of {self.baseline}."
        )

    def show_time_by_kind(self, profiles: StepProfiles) -> None:
        """Draw each trial's time by the kind of kernel."""
        kernel_ms = profiles.kernel_ms
        record.table("time_by_kind", kernel_ms.add_suffix(", ms").rename_axis("configuration"), show=False)
        if not profiles.saw_kernels:
            record.skip("the time by kind", _PROFILER_BARRED)
            return
        bar_ms = kernel_ms.sum(axis=1).clip(lower=profiles.step_ms)  # the profiled kernels can outlast the timed step
        share = kernel_ms["matmuls"] / bar_ms
        title = f"Matmuls are {share['fp32']:.0%} of an eager step in fp32, and {share[self.amp]:.0%} in {self.amp}"
        figure = training_figures.time_by_kind(title, "ms for one step", kernel_ms, profiles.step_ms)
        record.figure("time_by_kind", figure)

    def summary_table(self, profiles: StepProfiles) -> pd.DataFrame:
        """Return a row for every trial, with its speed over eager float32, its error, its kernels and its memory."""
        table = self.bench.speeds(self.bench.trials, "fp32")
        if profiles.saw_kernels:
            table["kernels"] = profiles.launches
            table["% busy"] = 100 * profiles.busy
        table["GiB"] = [trial.gib for trial in self.bench.trials.values()]
        return table.dropna(axis=1, how="all")

    def amdahl_in_words(self, predicted_ms: float, untouched_ms: float, profiles: StepProfiles) -> str:
        """Set the prediction of Amdahl's law beside the measurements."""
        step_ms = profiles.step_ms
        said = f"The law predicts {predicted_ms:.1f} ms for {self.mixed}, "
        said += f"and we measured **{step_ms[self.mixed]:.1f} ms**."
        least_busy = profiles.busy[[self.baseline, self.mixed]].min()
        if self._on_gpu and least_busy < 0.8:
            said += f" The law does not apply here, since kernels fill only {least_busy:.0%} of a step in a graph."
            said += " Another program may have been using the GPU, so treat this notebook's times as rough."
        elif self._on_gpu:
            ceiling = step_ms[self.baseline] / untouched_ms
            said += f" Even if matmuls and attention took no time, the gain would be {ceiling:.1f}×."
            said += f" The eager step takes **{step_ms[self.amp]:.1f} ms**,"
            said += f" and the GPU waits for {1 - profiles.busy[self.amp]:.0%} of that."
        return said

    def record_headlines(self, best: str, *, featured: bool) -> None:
        """Record the gain and the error of mixed precision, and the gain of every change together."""
        bench = self.bench
        workload = f"width {bench.width}, {bench.layers} + {bench.layers} layers, {bench.current.numel():,} tokens"
        launching = "in a CUDA graph" if self._on_gpu else "run eagerly"
        fp32_baseline = f"float32 with TF32 off, {launching}"
        conditions = f"{self.amp} {launching}, nothing compiled; {workload}"
        if in_graph("tf32") in bench.trials:
            conditions += f"; {self.gain(self.mixed, over=in_graph('tf32')):.2f}× over TF32 in a graph"
        speed: dict[str, Any] = {"measures": "speed", "unit": "×", "better": "higher"}
        record.headline(
            "transformer.amp_graph_speedup",
            self.gain(self.mixed, over=self.baseline),
            "A Transformer's training step in mixed precision, over float32",
            baseline=fp32_baseline,
            conditions=conditions,
            featured=featured,
            **speed,
        )
        record.headline(
            "transformer.amp_gradient_error",
            bench.gradient_error(bench.trials[self.mixed].configuration),
            "Relative error of a Transformer's gradient in mixed precision",
            measures="numerics",
            better="lower",
            baseline="float32 with TF32 off",
            conditions=f"{self.amp}, first step, dropout off; {workload}",
        )
        applied = [description for name, description in _CHANGES.items() if name in bench.trials]
        speed["conditions"] = f"{', '.join([*applied, launching])}; {workload}"
        record.headline(
            "transformer.best_speedup",
            self.gain(best, over=self.baseline),
            "A Transformer's training step with every change, over float32",
            baseline=fp32_baseline,
            **speed,
        )
        if self._on_gpu:
            record.headline(
                "transformer.best_speedup_over_eager",
                self.gain(best, over="fp32"),
                "A Transformer's training step with every change, over eager float32",
                baseline="float32 with TF32 off, run eagerly with plain Adam",
                **speed,
            )
