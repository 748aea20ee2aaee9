"""Putting notebook 07's measurements into tables, figures, sentences and headline figures."""

from collections.abc import Mapping, Sequence
from functools import partial

import pandas as pd
import torch
from matplotlib.figure import Figure

from precisionlab import plots, record
from precisionlab.bench.estimates import Estimate
from precisionlab.modes import MODES
from precisionlab_tools.accurate.choice import LEAST_K

from . import long_sum_charts
from .split_in_practice import MODEL_LAYERS, MODEL_TOKENS

_BASELINE = "float32 with TF32 off"
_LAYOUT = "a linear layer's layout"
_record_speedup = partial(record.headline, measures="speed", unit="×", better="higher", baseline=_BASELINE)


def show_lengths(sweep: pd.DataFrame, kind: record.Kind) -> None:
    """Draw the errors by kind of data and K, and say where float32 is the more accurate."""
    record.table("lengths", sweep.rename_axis(["data", "K"]), kind=kind, show=False)
    lengths = sweep.index.get_level_values(1)
    longest = lengths.max()
    cure = (sweep["three library calls"] / sweep["promoted every 64"])["positive", longest]
    title = f"At K = {longest} on positive data, the three library calls have {cure:.0f}× the error of promoted sums"
    promoted_style = {"color": plots.series_colours(4)[3], "marker": "o", "markeredgecolor": plots.COLOURS["ours"]}
    styles = {
        "float32": {"color": plots.COLOURS["fp32"]},
        "three library calls": {"color": plots.COLOURS["fp16"]},
        "promoted every 64": promoted_style,
    }
    record.figure("lengths", long_sum_charts.error_chart(title, sweep, styles), kind=kind)

    float32_wins = sweep[sweep["promoted every 64"] > sweep["float32"]]
    last_win = max(float32_wins.index.get_level_values(1), default=0)
    if last_win == longest:
        finding = "Here float32 is still the more accurate at the longest K, on at least one kind of data. "
        finding += "A library that keeps many short sums side by side, as a CPU's does, loses little in its additions."
    else:
        crossover = lengths[lengths > last_win].min()
        finding = f"From K = **{crossover}**, the promoted split is more accurate than float32 on both kinds of data."
    record.say(f"{finding} `pl.accurate_matmul` leaves sums of under {LEAST_K} terms to float32.")


def show_hard_inputs(hard: pd.DataFrame, size: int, missing: str | None) -> None:
    """Show the error on each hard input, and what the defences cost. `missing` says why the kernel could not run."""
    record.table("hard_inputs", hard.filter(["float32", "undefended", "ours"]).rename_axis(f"error at {size}³"))
    if missing:
        record.skip("the finished kernel's errors on hard inputs", f"it {missing}")
        return
    record.table("hard_input_costs", hard[["% redone", "% of bound", "speed-up"]].rename_axis(f"at {size}³"))
    speedups = hard["speed-up"]
    outcome = "a slow-down" if speedups["wide log-normal"] < 1 else "still a gain"
    record.say(
        f"On wide log-normal data, {hard['% redone']['wide log-normal']:.0f}% of the tiles are redone. Ours then has "
        f"**{speedups['wide log-normal']:.2f}×** float32's speed, which is {outcome}. "
        f"On normal data of that size it has {speedups['normal']:.2f}×. Unlike in step 4, B is not stored transposed "
        "here, so splitting takes two passes over the operands and not one."
    )


def native_modes(wanted: Sequence[str], device: torch.device) -> list[str]:
    """Return the modes that a device can run, and record a skip for each of the others."""
    modes = []
    for mode in wanted:
        if reason := MODES[mode].missing_on(device):
            record.skip(mode, reason)
        else:
            modes.append(mode)
    return modes


def show_trade(trade: pd.DataFrame, size: int, tf32x3_tile: str, earlier_fp32_speed: float) -> None:
    """Draw each mode's speed against its error, and compare ours with the other accurate choices."""
    speed = trade["TFLOP/s"]
    gain = speed / speed["fp32"]
    error_ratio = trade.error / trade.error["fp32"]
    title = (
        "accurate_matmul's split path makes one fp32 matmul from three in fp16, "
        f"with {gain['ours']:.1f}× the speed of fp32 and {error_ratio['ours']:.2f}× its error"
    )
    setting = f"{size} × {size} Gaussian matrices, timed in short bursts"
    fig = _trade_chart(title, setting, trade)
    record.figure("speed_against_error", fig, lead=size >= 8192)
    record.say(
        f"Ours has **{speed['ours'] / speed['tf32x3']:.1f}×** the speed of tf32x3, whose best tile was {tf32x3_tile}, "
        f"and {speed['ours'] / speed['fp64']:.1f}× that of fp64, which is far more accurate than either. "
        f"TF32 has {gain['tf32']:.1f}× the speed of fp32, and {error_ratio['tf32']:.0f}× its error. "
        f"From int8, float64 has {speed['fp64 from int8'] / speed['fp64']:.2f}× the speed of cuBLAS's, "
        f"and {trade.error['fp64 from int8'] / trade.error['fp64']:.2g}× its error."
    )
    drift = speed["fp32"] / earlier_fp32_speed - 1
    if abs(drift) > 0.05:
        record.say(
            f"The speed of fp32 differs by {drift:+.0%} from step 4's, so the card was not in the same state. "
            "The modes were timed in turns, so their ratios are more reliable than their TFLOP/s."
        )


def _trade_chart(title: str, setting: str, trade: pd.DataFrame) -> Figure:
    """Draw each row's error and speed, with ours named in full for a reader who sees nothing else."""
    named = trade.rename(index={"ours": "accurate_matmul"})
    fig = plots.speed_against_error(title, {name: (named.error[name], named["TFLOP/s"][name]) for name in named.index})
    ax = fig.axes[0]
    for name, dot, label in zip(named.index, ax.lines, ax.texts, strict=True):
        if name in ("accurate_matmul", "fp64 from int8"):
            dot.set_color(plots.COLOURS["ours"])
            label.set_color(plots.COLOURS["ours"])
        if name == "fp64 from int8":  # it is the leftmost dot, and fp64 lies just to its right
            label.set(text=f"accurate_matmul,\n{name}", position=(-4, 8), ha="left", va="bottom")
            if named["TFLOP/s"][name] < named["TFLOP/s"]["fp64"]:
                label.set(position=(-4, -8), va="top")
    ax.set(title=setting, xlabel="relative error (further left is more accurate)", ylabel="TFLOP/s (higher is faster)")
    return fig


def show_shapes(large: pd.DataFrame, small: pd.DataFrame) -> None:
    """Show the timings of the large and the small shapes, and name the worst of each."""
    record.table("shapes", pd.concat([large, small]))
    speedups = large["speed-up"]
    on_tensor_cores = large[large.path != "plain"]
    finding = f"Of the {len(large)} large shapes, {len(on_tensor_cores)} go to tensor cores"
    if not on_tensor_cores.empty:
        gains = on_tensor_cores["speed-up"]
        error_ratios = on_tensor_cores["our error"] / on_tensor_cores["fp32's error"]
        finding += f", where they get {gains.min():.2f}× to {gains.max():.2f}× float32's speed"
        finding += f" and {error_ratios.min():.2f}× to {error_ratios.max():.2f}× its error"
    record.say(
        f"{finding}. The worst of the large shapes is {speedups.idxmin()}, at **{speedups.min():.2f}×**. "
        f"On the {len(small)} small shapes, a call takes at most **{_added_microseconds(small):.0f} µs** longer."
    )


def _added_microseconds(shapes: pd.DataFrame) -> float:
    """Return the most time that ours adds to any of these shapes."""
    return max(0.0, float((shapes["ours, µs"] - shapes["fp32, µs"]).max()))


def record_shapes(large: pd.DataFrame, speedups: Mapping[str, Estimate], small: pd.DataFrame) -> None:
    """Record the worst speed-up among the large shapes, and the most time added to a small one."""
    worst = str(large["speed-up"].idxmin())
    _record_speedup(
        "accurate.worst_speedup_with_launches",
        speedups[worst],
        "Worst speed-up of accurate_matmul on a large shape, with its launches",
        conditions=f"{worst}; the worst of {len(large)} fixed shapes, on which float32 took at least "
        f"{large['fp32, µs'].min():.0f} µs; in a burst, normal data; it depends on the host",
    )
    record.headline(
        "accurate.added_microseconds",
        _added_microseconds(small),
        "Time that accurate_matmul adds to a small matmul",
        measures="speed",
        unit="µs",
        better="lower",
        baseline=_BASELINE,
        conditions=f"the worst of {len(small)} fixed shapes, with launches; it depends on the host",
    )


def show_model(model: pd.DataFrame) -> None:
    """Show the model's time and error in each mode."""
    record.table("model", model)
    gain = model["× fp32"]
    error_ratio = model.error / model.error["fp32"]
    record.say(
        f"Under fp32-split the forward pass has **{gain['fp32-split']:.2f}×** float32's speed, and "
        f"**{error_ratio['fp32-split']:.2f}×** its error. "
        f"Under TF32 it has {gain['tf32']:.2f}× the speed, and {error_ratio['tf32']:.0f}× the error."
    )


def record_model(model: pd.DataFrame, speedup: Estimate) -> None:
    """Record the full-width model's speed-up, with its error and float32's."""
    setting = f"{MODEL_LAYERS} layers of LLaMA-2-7B's shape with random weights, {MODEL_TOKENS} tokens"
    ours, theirs = model.error["fp32-split"], model.error["fp32"]
    _record_speedup(
        "accurate.model_speedup",
        speedup,
        "Speed-up of a float32 forward pass under fp32-split",
        conditions=f"{setting}, with launches; its error is {ours:.2g}, and float32's {theirs:.2g}",
    )
    record.headline(
        "accurate.model_error",
        ours,
        "Relative error of that forward pass under fp32-split",
        measures="numerics",
        better="lower",
        baseline="the same layers in float64",
        conditions=f"{setting}, where float32's own error is {theirs:.2g}",
    )


def record_speedups(size: int, sustained: Estimate, burst: Estimate, limits: str) -> None:
    """Record the speed-ups at the main size. `limits` says where the split does not pay."""
    _record_speedup(
        f"accurate.sustained_speedup_{size}",
        sustained,
        "Sustained speed-up of accurate_matmul's split path",
        conditions=f"{size}³ under a sustained load, normal data, {_LAYOUT}; {limits}",
        featured=size == 8192,
    )
    _record_speedup(
        f"accurate.speedup_{size}",
        burst,
        "Speed-up of accurate_matmul's split path in a burst",
        conditions=f"{size}³ in a burst, normal data, {_LAYOUT}; {limits}",
    )


def record_mid_size(in_gpu_time: Estimate, with_launches: float) -> None:
    """Record the speed-up at size 2048."""
    _record_speedup(
        "accurate.speedup_2048",
        in_gpu_time,
        "Speed-up of accurate_matmul's split path on a mid-sized matmul",
        conditions=f"2048³ in a burst, normal data, {_LAYOUT}, GPU time alone; {with_launches:.2f}× with launches",
    )


def record_errors(errors: "pd.Series[float]", size: int, hard: pd.DataFrame, hard_size: int) -> None:
    """Record our error at the main size, and its worst ratio to float32's on the hard inputs but the hostile one."""
    record.headline(
        f"accurate.error_{size}",
        errors["ours"],
        "Relative error of accurate_matmul's split path",
        measures="numerics",
        better="lower",
        baseline="a float64 matmul",
        conditions=f"{size}³, normal data, where float32's own error is {errors['fp32']:.2g}",
    )
    record.headline(
        "accurate.error_ratio_worst",
        (hard.ours / hard.float32).drop("hostile").max(),
        "Worst ratio of the split path's error to float32's",
        measures="numerics",
        unit="×",
        better="lower",
        baseline=_BASELINE,
        conditions=f"{hard_size}³, the worst of {len(hard) - 1} kinds of data, without one built to defeat the split",
    )
