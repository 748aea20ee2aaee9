"""Putting notebook 04's measurements into tables, figures and sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch

from precisionlab import record, text
from precisionlab.bench import hardware
from precisionlab.bench.estimates import Estimate
from precisionlab.bench.operations import Operation
from precisionlab.bench.timing import Race
from precisionlab.modes import MODES

from . import throughput_figures, tiling
from .switch_tables import arithmetic_of

TOO_SMALL = "Judging a speed needs tensor cores, and a size of 4096 or more."

Shape = tuple[int, int, int]  # M, N and K


def shape_label(shape: Sequence[int]) -> str:
    """Write a shape as M × N × K."""
    return " × ".join(map(str, shape))


def split_modes(wanted: Sequence[str], device: torch.device) -> tuple[list[str], dict[str, str]]:
    """Return the modes that a device can run, and for each of the others the reason, which is recorded as a skip."""
    missing = {mode: reason for mode in wanted if (reason := MODES[mode].missing_on(device))}
    for reason in dict.fromkeys(missing.values()):
        record.skip(", ".join(mode for mode in missing if missing[mode] == reason), reason)
    return [mode for mode in wanted if mode not in missing], missing


class LoadEffects(NamedTuple):
    """What a sustained load and matrices of zeros do to a matmul's speed."""

    sustained_share: float  # of the speed in a burst
    zeros_speedup: float  # over normal data, both under a sustained load


@dataclass(frozen=True)
class ThroughputFindings:
    """Shows the results from one device.

    A table called `main` has a row for each mode of the main matmul, and the columns "TFLOP/s", "× fp32" and "error".
    """

    device: torch.device
    size: int  # of the main square matmul
    half: str  # the mode for experiments that need only one

    @property
    def card(self) -> str:
        """The device's name."""
        return str(hardware.describe(self.device)["name"])

    @property
    def fills_gpu(self) -> bool:
        """Whether this run can judge a claim about speed."""
        return hardware.has_tensor_cores(self.device) and self.size >= 4096

    @property
    def tflop(self) -> float:
        """The work of the main matmul."""
        return 2 * self.size**3 / 1e12

    def introduce(self) -> None:
        """Say what the run is on, and whether it is large enough for the predictions."""
        summary = f"This run is on **{self.card}**, and its main matmul is {shape_label([self.size] * 3)}."
        if not self.fills_gpu:
            summary += " The effects below need tensor cores and a size of 4096 or more,"
            summary += " so do not expect the predictions to fit."
        record.say(summary)

    def show_peaks(self, main: pd.DataFrame) -> None:
        """Set each speed beside the datasheet's peak, and explain the ones that stand out."""
        speeds = main["TFLOP/s"]
        table = main.rename_axis("mode")
        if peaks := hardware.peaks(self.device):
            table["% of peak"] = 100 * speeds / pd.Series({mode: peaks.of(mode) for mode in main.index}, dtype=float)
        elif self.device.type == "cuda":
            record.skip("shares of the peak", "this card is not in the peak table")
        record.table("modes", table)

        half = self.half
        cost = main["error"][half] / main["error"]["fp32"]
        remarks = [f"{half} has **{main['× fp32'][half]:.1f}×** the speed of fp32, and {cost:,.0f}× its error."]
        if "tf32" in speeds:
            gain = speeds[half] / speeds["tf32"]
            remarks.append(f"Against tf32, which needs no change of dtype, it has {gain:.1f}× the speed.")
        if self.fills_gpu and speeds["fp64"] > speeds["fp32"] and hardware.has_tensor_cores(self.device, float64=True):
            remarks.append("fp64 beats fp32 because this card runs fp64 on tensor cores, where true fp32 never runs.")
        if self.fills_gpu and peaks:
            remarks += _shortfalls(table["% of peak"])
        record.say(" ".join(remarks))

    def show_int8_kernels(self, kernels: Race) -> None:
        """Tabulate the int8 kernels "PyTorch" and "ours", and say how much of the gap to the peak is the kernel's."""
        speeds = pd.Series({name: self.tflop / timing.median for name, timing in kernels.timings.items()})
        table = speeds.to_frame("TOP/s")
        peaks = hardware.peaks(self.device)
        peak = peaks.of("int8") if peaks else None
        if peak:
            table["% of peak"] = 100 * speeds / peak
        record.table("int8_kernels", table.rename_axis("int8 kernel"))

        gain = kernels.speedup("ours", over="PyTorch").value
        found = f"Ours has **{gain:.2f}×** the speed of PyTorch's. "
        if not self.fills_gpu:
            found += TOO_SMALL
        elif gain < 1.15:
            found += "So this run does not show that PyTorch's kernel is what holds int8 back on this card."
        elif peak and peak > speeds["ours"]:
            closed = (speeds["ours"] - speeds["PyTorch"]) / (peak - speeds["PyTorch"])
            found += (
                f"A change of kernel closes {closed:.0%} of the gap to the peak, so that much was not the hardware's."
            )
        else:
            found += "So these tensor cores can multiply int8 faster than PyTorch's kernel shows."
        record.say(found)

    def show_loads(self, main: pd.DataFrame, sustained: Race, on_zeros: Race) -> LoadEffects:
        """Tabulate the speeds under each load, and say whether the predictions held."""
        loads = pd.DataFrame({"burst": main["TFLOP/s"]})
        for load, result in {"sustained": sustained, "on zeros": on_zeros}.items():
            loads[load] = pd.Series({mode: self.tflop / timing.median for mode, timing in result.timings.items()})
        record.table("loads", loads.add_suffix(", TFLOP/s").assign(error=main["error"]).rename_axis("mode"))

        half = self.half
        sustained_share = loads["sustained"][half] / loads["burst"][half]
        zeros_speedup = loads["on zeros"][half] / loads["sustained"][half]
        zeros_share = loads["on zeros"][half] / loads["burst"][half]
        found = f"Under a sustained load, {half} runs at **{sustained_share:.0%}** of its burst speed. On zeros it "
        found += f"runs **{zeros_speedup:.2f}×** as fast as on random data, or {zeros_share:.0%} of the burst. "
        if not (self.fills_gpu and sustained_share < 0.97 and zeros_speedup > 1.03):
            found += "So this run does not show the predicted effect, "
            found += "which needs a card that is held at its power limit."
        elif zeros_share > 0.97:
            found += "So both predictions hold: the data changes the speed, although the arithmetic is the same."
        else:
            found += "So the first prediction holds, but zeros win back only part of the loss, "
            found += "where we predicted all of it."
        record.say(found)
        return LoadEffects(sustained_share, zeros_speedup)

    def show_power(self, burst: Race, sustained: Race) -> None:
        """Tabulate the clock and the power in each mode, as far as the device's sensors can be read."""
        rows = {}
        for mode, timing in sustained.timings.items():
            rows[mode] = {
                "burst MHz": burst.timings[mode].clock_mhz,
                "sustained MHz": timing.clock_mhz,
                "watts": timing.watts,
                "J per TFLOP": timing.joules / self.tflop if timing.joules else None,
                "limit": ", ".join(timing.throttled) or None,
            }
        power = pd.DataFrame.from_dict(rows, orient="index").dropna(axis=1, how="all")
        if power.empty:
            record.skip("the clock and the power", "needs a GPU whose sensors can be read")
        else:
            record.table("power", power.rename_axis("mode"))

    def show_sizes(self, main: pd.DataFrame, smaller: Sequence[tuple[str, int, float, float]]) -> None:
        """Draw speed against size, from the main matmul and from rows of (mode, size, TFLOP/s, error)."""
        largest = [(str(mode), self.size, row["TFLOP/s"], row["error"]) for mode, row in main.iterrows()]
        sweep = pd.DataFrame([*smaller, *largest], columns=["mode", "size", "TFLOP/s", "error"])
        record.table("sizes", sweep, show=False)
        by_size = sweep.pivot(index="size", columns="mode", values="TFLOP/s")
        record.figure("sizes", throughput_figures.draw_sizes(by_size, main["error"], self.half))
        gains = by_size[self.half] / by_size["fp32"]
        record.say(
            f"At size {gains.index[0]}, {self.half} has **{text.number(gains.iloc[0])}×** the speed of fp32. "
            f"At size {gains.index[-1]} it has **{text.number(gains.iloc[-1])}×**."
        )

    def show_waves(self, microseconds: "pd.Series[float]", n: int) -> None:
        """Draw the times by M beside the predicted stairs, and tell steps from spikes."""
        record.table("waves", microseconds.rename_axis("M").to_frame("microseconds"), show=False)
        sm_count = hardware.describe(self.device)["sm_count"] if self.fills_gpu else None
        title, found = tiling.describe_waves(microseconds, n, sm_count)
        record.figure("waves", throughput_figures.draw_waves(title, microseconds, n, self.half, sm_count))
        record.say(found)

    def show_roofline(self, main: pd.DataFrame, rows: Sequence[tuple[Any, ...]], bandwidth: float) -> None:
        """Draw rows of (mode, M, operations per byte, TFLOP/s, error) under the roof, and discuss M = 1."""
        half = self.half
        speeds = main["TFLOP/s"]
        roofline = pd.DataFrame(rows, columns=["mode", "M", "operations per byte", "TFLOP/s", "error"])
        record.table("roofline", roofline, show=False)
        title = "This run is too small for the roofline to predict its speeds"
        if self.fills_gpu:
            title = f"Below about {speeds[half] * 1e12 / bandwidth:.0f} operations per byte, {half} is memory-bound"
        record.figure("roofline", throughput_figures.draw_roofline(title, roofline, bandwidth, speeds))

        one_row = roofline[roofline["M"] == 1].set_index("mode")
        roof_share = one_row["TFLOP/s"] * 1e12 / (one_row["operations per byte"] * bandwidth)
        record.say(
            f"A copy moves {text.number(bandwidth / 1e9)} GB/s. With one row, {half} has "
            f"**{one_row['TFLOP/s'][half] / one_row['TFLOP/s']['fp32']:.1f}×** the speed of fp32, against the "
            f"predicted 2× and the {main['× fp32'][half]:.1f}× of the square matmul. The prediction assumes that both "
            f"kernels use the memory equally well. Here {half} reaches {roof_share[half]:.0%} of the copy's "
            f"bandwidth, and fp32 {roof_share['fp32']:.0%}."
        )


def _shortfalls(percent_of_peak: "pd.Series[float]") -> list[str]:
    """Return a paragraph on int8 and one on the other modes, for those that reach under 60% of their peak."""
    far_short = [str(mode) for mode, percent in percent_of_peak.items() if percent < 60]
    remarks = []
    if "int8" in far_short:
        far_short.remove("int8")
        remarks.append(
            f"\n\n**int8 reaches only {percent_of_peak['int8']:.0f}% of its peak.** This row measures the kernel "
            "behind `torch._int_mm`, a private function of PyTorch, which need not be the best that the card can do. "
            "The next section tries another."
        )
    if far_short:
        remarks.append(
            f"\n\nThe prediction fails for **{', '.join(far_short)}**, at under 60% of the peak. "
            "A poor kernel, a low power limit or another job on the card can each cause that."
        )
    return remarks


def show_alignment(calls: Mapping[str, Operation], result: Race) -> float:
    """Tabulate the shapes of the experiment on alignment, and return the worst slowdown from one odd dimension.

    The first four shapes are aligned and odd in M, N and K. The last two are the vocabulary, unpadded and padded.
    """
    rows = [(shape, call.tflop / result.timings[shape].median, call.error()) for shape, call in calls.items()]
    record.table("alignment", pd.DataFrame(rows, columns=["M × N × K", "TFLOP/s", "error"]))
    aligned, odd_m, odd_n, odd_k, *_, unpadded, padded = (speed for _, speed, _ in rows)
    record.say(
        f"The aligned matmul has **{aligned / odd_n:.1f}×** the speed of the one with an odd N, "
        f"**{aligned / odd_k:.1f}×** that with an odd K, and {aligned / odd_m:.1f}× that with an odd M. "
        f"Padding the vocabulary gives **{padded / unpadded:.1f}×** the speed, at the same error."
    )
    return aligned / min(odd_m, odd_n, odd_k)


def show_tf32_use(errors: Mapping[str, float], missing: str | None) -> list[str]:
    """Tabulate what each case ran as with TF32 allowed, and return those that left the tensor cores unused."""
    if missing:
        record.skip("the shapes that decline TF32", missing)
        return []
    unused = [case for case, error in errors.items() if arithmetic_of(error) == "fp32"]
    rows = [(case, error, arithmetic_of(error)) for case, error in errors.items()]
    record.table("tf32_use", pd.DataFrame(rows, columns=["with TF32 allowed", "error", "ran as"]))
    record.say(f"Tensor cores were allowed but went unused in **{len(unused)} of {len(errors)}** cases.")
    return unused


def flag_rows(shape: Shape, calls: Mapping[str, Operation], result: Race) -> list[tuple[Any, ...]]:
    """Return each setting's speed and error on one shape, and the percentage of outputs that differ from "flag off"."""
    rows = []
    for name, call in calls.items():
        changed = 100 * (call() != calls["flag off"]()).double().mean().item()
        rows.append((shape_label(shape), name, call.tflop / result.timings[name].median, call.error(), changed))
    return rows


def show_flags(rows: Sequence[tuple[Any, ...]], error_ratios: Mapping[Shape, float]) -> pd.DataFrame:
    """Show and return `flag_rows` of the square matmul and of the worst deep shape, and say what the flag changed."""
    flagged = pd.DataFrame(rows, columns=["M × N × K", "setting", "TFLOP/s", "error", "% changed"])
    affected = sum(ratio != 1 for ratio in error_ratios.values())
    found = f"The flag changed the error of **{affected} of {len(error_ratios)}** small, deep shapes"
    if (worst := max(error_ratios.values())) > 1:
        found += f", and at worst multiplied it by {worst:.2f}"
    found += f". It changed **{flagged['% changed'][1]:.0f}%** of the square matmul's outputs."
    record.say(f"{found} The table shows the square matmul, and the deep shape on which the flag did most.")
    record.table("reduction_flag", flagged)
    return flagged


def show_best_shape(
    shapes: Mapping[str, Sequence[int]], calls: Mapping[str, Operation], result: Race, tried: int
) -> Estimate:
    """Compare the "best found" of `tried` shapes with the "record shape", and return the ratio of their speeds."""
    rows = [
        (name, *shapes[name], call.tflop / result.timings[name].median, call.error()) for name, call in calls.items()
    ]
    record.table("best_shape", pd.DataFrame(rows, columns=["shape", "M", "N", "K", "TFLOP/s", "error"]))
    work_ratio = calls["best found"].tflop / calls["record shape"].tflop
    gain = result.speedup("best found", over="record shape").times(work_ratio)
    record.say(
        f"The best of {tried} shapes has **{gain:.2f}×** the speed of the record shape on this device. "
        "Both were timed here, in bursts, so this says nothing about the published figure itself."
    )
    return gain
