"""Timing a language model's prefill and decode in CUDA graphs, and showing the result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from precisionlab import plots, record
from precisionlab.bench.estimates import Estimate, ratio_of_medians
from precisionlab.bench.timing import Timing, measure
from precisionlab.errors import first_line
from precisionlab.modes import MODES
from precisionlab.numerics.errors import relative_error

from .steps import GraphedStep, StepTimes, capture, time_steps

Step = Callable[[], Tensor]


def graphed(step: Step, what: str, device: torch.device) -> GraphedStep | None:
    """Capture `step` in a CUDA graph. Return None on a CPU, and after a labelled skip of `what` if capture fails."""
    if device.type != "cuda":
        return None
    try:
        return capture(step, warm_up=1, device=device)
    except RuntimeError as error:
        record.skip(f"{what} in a CUDA graph", f"capture failed: {first_line(error).rstrip('.')}")
        return None


@dataclass(frozen=True)
class PhaseTimings:
    """How long prefill and decode take in one mode, and the logits that the timed code gave."""

    prefill: StepTimes  # in a CUDA graph, if one could be captured
    decode: Timing | None  # in a CUDA graph, or None without one
    decode_from_python: StepTimes
    logits: Tensor


def time_phases(prefill: Step, decode: Step, mode: str, device: torch.device, seconds: float) -> PhaseTimings:
    """Time both phases in CUDA graphs, and decode also as Python launches it."""
    from_python = time_steps(decode, device, seconds=seconds / 2, least=5)
    prefill = graphed(prefill, f"prefill in {mode}", device) or prefill
    decode_graph = graphed(decode, f"decode in {mode}", device)
    prefill_times = time_steps(prefill, device, seconds=seconds, least=3, rest=True)
    return PhaseTimings(
        prefill=prefill_times,
        decode=measure(decode_graph, device=device, max_seconds=seconds, min_samples=3) if decode_graph else None,
        decode_from_python=from_python,
        logits=torch.cat([prefill_times.result, (decode_graph or decode)()], dim=1),
    )


def speedup(timing: Timing | StepTimes, baseline: Timing | StepTimes) -> Estimate:
    """Return how many times as fast `timing` is as `baseline`."""
    return ratio_of_medians(baseline.samples, timing.samples)


def in_words(gain: float) -> str:
    """Describe a speed-up. One within 5% of 1 is called no faster, since "1× the speed" reads like a gain."""
    if float(gain) > 1.05:
        return f"{gain:.2f}× as fast"
    if float(gain) < 0.95:
        return f"slower ({gain:.2f}×)"
    return f"no faster ({gain:.2f}×)"


def table(timings: dict[str, PhaseTimings], prompt: int) -> pd.DataFrame:
    """Return each mode's tokens per second, and the relative error of its logits against float32's."""
    rows = {}
    for mode, timed in timings.items():
        rows[mode] = {
            "prefill": prompt / timed.prefill.median,
            "decode": 1 / timed.decode.median if timed.decode else None,
            "decode from Python": 1 / timed.decode_from_python.median,
            "error": relative_error(timed.logits, timings["fp32"].logits) or None,
        }
    return pd.DataFrame.from_dict(rows, orient="index", dtype=float).rename_axis("tokens/s in")


def chart(speeds: pd.DataFrame, mode: str) -> Figure:
    """Draw each mode's speed-up over float32 in both phases, from `table`. The title states that of `mode`."""
    phases = speeds[["prefill", "decode"]]
    gains = phases / phases.loc["fp32"]
    prefill, decode = gains.loc[mode]
    title = f"On random weights, {mode} prefills at {prefill:.1f}× and decodes at {decode:.1f}× float32's speed"
    fig, axes = plots.chart(title, "speed-up over float32", "", panels=2, height=4.2)
    errors = speeds["error"]
    labels = [f"{name}\nerror {100 * error:.2g}%" if error > 0 else str(name) for name, error in errors.items()]
    colours = [plots.COLOURS[name] for name in speeds.index]
    for ax, phase in zip(axes, gains, strict=True):
        ax.bar_label(ax.barh(labels, gains[phase], color=colours), fmt=" %.1f×", fontsize=10)
        ax.axvline(1, **plots.GUIDE)
        ax.set_title(phase)
        ax.margins(x=0.25)
    axes[0].invert_yaxis()
    return fig


def modes_in_hardware(wanted: list[str], device: torch.device) -> list[str]:
    """Return the modes that the device does not emulate, after a labelled skip of what it cannot time."""
    modes = [mode for mode in wanted if not MODES[mode].emulated_on(device)]
    if lacking := [mode for mode in wanted if mode not in modes]:
        record.skip(f"the speed of {', '.join(lacking)}", MODES[lacking[0]].missing_on(device) or "emulated here")
    if device.type != "cuda":
        record.skip("decode in a CUDA graph", "needs an NVIDIA GPU")
    return modes


def show_speeds(speeds: pd.DataFrame) -> None:
    """Show a `table` of speeds. If 16 bits were timed in a graph, draw it too, and compare it with the predictions."""
    record.table("speeds", speeds)
    half = "bf16" if "bf16" in speeds.index else "fp16"
    decoded_in_graph = speeds["decode"].dropna().index
    if "fp32" not in decoded_in_graph or half not in decoded_in_graph:
        return
    record.figure("speeds", chart(speeds, half))
    gain = speeds / speeds.loc["fp32"]
    said = [f"Against float32, prefill in {half} is **{in_words(gain['prefill'][half])}**."]
    if "tf32" in speeds.index:
        said.append(f"Against TF32, it is {in_words(gain['prefill'][half] / gain['prefill']['tf32'])}.")
    said.append(f"Decode, against float32, is **{in_words(gain['decode'][half])}**, where the bytes predict 2×.")
    from_python = gain["decode from Python"][half]
    said.append(f"From Python, {half} decodes at {from_python:.1f}× float32's rate, which varies with the host.")
    for mode, predicted in {"tf32": "no gain", "fp8": "at most 4×"}.items():
        if mode in decoded_in_graph:
            said.append(f"In {mode}, decode is {in_words(gain['decode'][mode])}, where the bytes predict {predicted}.")
    record.say(" ".join(said))


def show_accumulator(
    prefill_gain: Estimate | None, decode_gain: Estimate | None, speeds: pd.DataFrame, predicted_error: float
) -> str:
    """Say what an fp16 accumulator gained and cost. Return the sentence on its speed, or "" if that was not timed."""
    finding = ""
    if prefill_gain and decode_gain:
        finding = (
            f"With an fp16 accumulator, on random weights, prefill is {in_words(prefill_gain.value)} "
            f"and decode is {in_words(decode_gain.value)}."
        )
        record.say(f"**{finding}**")
    errors = speeds["error"]
    if "fp16-acc" in errors:
        record.say(
            f"The error of the logits is **{errors['fp16-acc'] / errors['fp16']:.1f}×** that of plain fp16, "
            f"against {predicted_error:.1f}× predicted for one matmul of this width. A whole model also "
            "rounds in its norms, its attention and its residual sums, which the switch leaves as they are."
        )
    else:
        record.say("This device has no fp16 accumulator to time.")
    return finding


def record_headlines(
    timings: dict[str, PhaseTimings], accumulator_gain: Estimate | None, model: str, prompt: int, *, featured: bool
) -> None:
    """Record what bf16 gains in each phase and what an fp16 accumulator gains in prefill, each with its error."""
    about: dict[str, Any] = {"measures": "speed", "unit": "×", "better": "higher"}
    conditions = f"{model}, one prompt of {prompt} tokens"
    errors = table(timings, prompt)["error"]
    if "bf16" in timings:
        bf16 = timings["bf16"]
        fp32 = timings["fp32"]
        options = {"baseline": "float32 with TF32 off", **about}
        with_error = f"{conditions}, logits off by {errors['bf16']:.1%}"
        gain = speedup(bf16.prefill, fp32.prefill)
        label = "Speed of prefill in bf16"
        record.headline("lm.prefill_speedup_bf16", gain, label, conditions=with_error, featured=featured, **options)
        if bf16.decode and fp32.decode:
            gain = speedup(bf16.decode, fp32.decode)
            error = relative_error(bf16.logits.cpu()[:, -1], fp32.logits.cpu()[:, -1])  # the last position is decode's
            in_graph = f"{model}, one token after {prompt}, both in a CUDA graph, its logits off by {error:.1%}"
            record.headline("lm.decode_speedup_bf16", gain, "Speed of decode in bf16", conditions=in_graph, **options)
    if accumulator_gain:
        record.headline(
            "lm.prefill_speedup_fp16_acc",
            accumulator_gain,
            "Speed of prefill with an fp16 accumulator, where 1× means no faster",
            baseline="fp16 with a float32 accumulator",
            conditions=f"{conditions}, logits off by {errors['fp16-acc']:.1%} against {errors['fp16']:.1%}",
            **about,
        )
