"""Notebook 14's timings: the fp8 matmuls against bf16 with their casts counted, and `pl.quantize` against a copy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from precisionlab import plots, record, text
from precisionlab.bench import operations
from precisionlab.bench.estimates import Estimate
from precisionlab.bench.timing import race
from precisionlab.errors import first_line
from precisionlab.modes import get_mode
from precisionlab.modes.matmul import mode_matmul, prepare_pair, run_kernel
from precisionlab.numerics.quantization import quantize
from precisionlab_support.result_kinds import kind_of_modes
from precisionlab_tools.gemm import casts
from precisionlab_tools.gemm.fused_casts import fused_casts_missing
from precisionlab_tools.gemm.measuring import LEAST_GAIN
from precisionlab_tools.shared.triton_support import triton_missing

RECIPES = ("fp8-tensor", "fp8-row", "fp8-block")
NO_CAST = "matmul alone"
ONE_CAST = "casting the input"
TWO_CASTS = "casting both"
UNFUSED = "casting both, unfused"
ONE_KERNEL = ("mxfp8", "mxfp6", "mxfp4", "mxint8", "fp8-block")  # the formats that `quantize` makes one pass for

_LARGEST_CPU_SIDE = 2048  # of the matrix on which a CPU times `quantize`
_MOST_FP8_ERROR = 0.05  # two e4m3 operands give 0.04; a scale in the wrong place gives far more
_CAST_BYTES = 3  # a cast reads two bytes of bf16 and writes one of fp8


@dataclass(frozen=True)
class SizeTimings:
    """The interleaved benchmark of one size of square matmul."""

    bf16_seconds: float
    speedups: dict[tuple[str, str], Estimate]  # over bf16, by the recipe and by what is cast
    errors: dict[str, float]  # against float64, by the recipe, bf16 among them


Sweep = Mapping[int, SizeTimings]


def recipes_in_hardware(device: torch.device) -> list[str]:
    """Return the recipes that can be timed on this device. Each of the others gets a labelled skip."""
    reasons = {recipe: get_mode(recipe).missing_on(device) or fused_casts_missing(device) for recipe in RECIPES}
    for reason in filter(None, dict.fromkeys(reasons.values())):
        record.skip(f"the speed of {', '.join(each for each in RECIPES if reasons[each] == reason)}", reason)
    return [recipe for recipe in RECIPES if not reasons[recipe]]


def _operands(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return operations.random_operands(size, size, size, device, dtype=torch.bfloat16)


def _variants(recipe: str, a: Tensor, b: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Return a @ b in a recipe, with more and more of its casts inside the call."""
    mode = get_mode(recipe)
    cast_input = partial(casts.fused_operand, a, mode, is_weight=False)
    cast_weight = partial(casts.fused_operand, b.T, mode, is_weight=True)
    x, weight = cast_input(), cast_weight().transposed()
    return {
        NO_CAST: lambda: run_kernel(x, weight, mode),
        ONE_CAST: lambda: run_kernel(cast_input(), weight, mode),
        TWO_CASTS: lambda: run_kernel(cast_input(), cast_weight().transposed(), mode),
        UNFUSED: lambda: run_kernel(*prepare_pair(a, b, mode), mode),
    }


def time_size(size: int, recipes: Sequence[str], device: torch.device, seconds: float) -> SizeTimings:
    """Check each recipe's result on one size, and time its variants and bf16 in turns."""
    a, b = _operands(size, device)
    functions: dict[str, Callable[[], Tensor]] = {"bf16": lambda: a @ b}
    errors = {"bf16": operations.matmul_error(a @ b, a, b)}
    labels = {}
    for recipe in recipes:
        try:
            variants = _variants(recipe, a, b)
            errors[recipe] = operations.matmul_error(variants[TWO_CASTS](), a, b)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # cuBLAS lacks kernels for some cards and sizes that torch lets through
            record.skip(f"the speed of {recipe} at {size}³", first_line(error).partition(" when calling")[0])
            continue
        assert errors[recipe] < _MOST_FP8_ERROR, f"{recipe} has an error of {errors[recipe]:.2g} at {size}³"
        for variant, function in variants.items():
            labels[recipe, variant] = f"{recipe}, {variant}"
            functions[labels[recipe, variant]] = function
    timed = race(functions, device=device, max_seconds=seconds)
    speedups = {key: timed.speedup(label, over="bf16") for key, label in labels.items()}
    return SizeTimings(timed.timings["bf16"].median, speedups, errors)


def pays_from(sweep: Sweep, recipe: str, variant: str) -> int | None:
    """Return the smallest size from which every size that was timed beats bf16 beyond noise, if there is one."""
    first = None
    for size in sorted(sweep, reverse=True):
        speedup = sweep[size].speedups.get((recipe, variant))
        if speedup is None or speedup.low <= LEAST_GAIN:
            break
        first = size
    return first


def speed_chart(sweep: Sweep, recipes: Sequence[str]) -> Figure:
    """Draw each recipe's speed over bf16's against the size, with a panel for each number of fused casts."""
    starts = [size for recipe in recipes if (size := pays_from(sweep, recipe, TWO_CASTS))]
    title = f"With both casts counted, no fp8 recipe is clearly ahead of bf16 at {max(sweep)}³"
    if starts:
        title = f"With both casts counted, the best fp8 recipe is over {LEAST_GAIN - 1:.0%} faster than bf16 "
        title += f"from a size of {min(starts)}"
    ticks = [size for size in (512, 2048, 8192) if min(sweep) <= size <= max(sweep)]
    if len(ticks) < 2:
        ticks = [min(sweep), max(sweep)]
    fig, axes = plots.chart(title, "matrix size, n", "speed ÷ bf16's (95% interval)", log="x", panels=3)
    for ax, variant in zip(axes, (NO_CAST, ONE_CAST, TWO_CASTS), strict=True):
        for recipe, marker in zip(recipes, "osD", strict=False):
            found = {size: each.speedups[recipe, variant] for size, each in sweep.items() if recipe in each.errors}
            colour = plots.COLOURS[recipe]
            ax.plot(list(found), [each.value for each in found.values()], f"{marker}-", color=colour, label=recipe)
            lows, highs = [each.low for each in found.values()], [each.high for each in found.values()]
            ax.vlines(list(found), lows, highs, color=colour)
        ax.axhline(1, **plots.GUIDE)
        ax.set_title(variant)
        ax.set_xlim(min(sweep) / 1.5, max(sweep) * 1.5)
        plots.plain_ticks(ax.xaxis, ticks)
    axes[0].set_ylim(bottom=0)
    fig.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return fig


def show_matmuls(sweep: Sweep, copy_bytes_per_second: float) -> None:
    """Draw and tabulate the sweep, and hold its break-even sizes against the predicted one."""
    size = max(sweep)
    largest = sweep[size]
    recipes = [recipe for recipe in RECIPES if recipe in largest.errors]
    if not recipes:
        return
    record.figure("fp8_speed", speed_chart(sweep, recipes))
    rows = [
        (each_size, recipe, variant, gain.value, gain.low, gain.high)
        for each_size, timings in sweep.items()
        for (recipe, variant), gain in timings.speedups.items()
    ]
    columns = ["size", "recipe", "what is timed", "speed ÷ bf16's", "low", "high"]
    record.table("fp8_sweep", pd.DataFrame(rows, columns=columns), show=False)
    summary = [
        {
            "recipe": recipe,
            "what is timed": variant,
            f"speed ÷ bf16's at {size}³": gain.value,
            "pays from": pays_from(sweep, recipe, variant),
            "error": largest.errors[recipe],
        }
        for (recipe, variant), gain in largest.speedups.items()
    ]
    record.table("fp8_speed", pd.DataFrame(summary).astype({"pays from": "Int64"}))
    rate = 2 * size**3 / largest.bf16_seconds
    starts = [f"{recipe} from {start:,}" for recipe in recipes if (start := pays_from(sweep, recipe, TWO_CASTS))]
    paying = f"these pay: {', '.join(starts)}" if starts else "none pays"
    record.say(
        f"At {size}³ bf16 ran at R = {text.number(rate / 1e12)} TFLOP/s with an error of {largest.errors['bf16']:.2g}, "
        f"and a copy moved B = {text.number(copy_bytes_per_second / 1e12)} TB/s. "
        f"So we predicted that with two casts fp8 draws level at a size of "
        f"{2 * _CAST_BYTES * rate / copy_bytes_per_second:,.0f}. The table asks for more than that: a recipe "
        f"*pays from* a size if its whole interval is above {LEAST_GAIN}× there and at every larger size. A dash "
        f"means that it does not pay at the largest size. With two casts, {paying}."
    )


def show_emulated_errors(recipes: Sequence[str], size: int, device: torch.device) -> None:
    """Tabulate the errors of the recipes that were not timed."""
    a, b = (matrix.float() for matrix in _operands(size, device))
    errors = {recipe: operations.matmul_error(mode_matmul(a, b, recipe), a, b) for recipe in recipes}
    if errors:
        table = pd.DataFrame({"recipe": list(errors), f"error at {size}³": list(errors.values())})
        record.table("fp8_errors", table, kind=kind_of_modes(recipes, device))


def record_matmul_headlines(sweep: Sweep) -> None:
    """Record each recipe's speed-up at the largest size with both casts, its error, and the size from which it pays."""
    size = max(sweep)
    for recipe, error in sweep[size].errors.items():
        if recipe == "bf16":
            continue
        key = f"blocks.{recipe.replace('-', '_')}"
        conditions = f"{size}³, normal operands, both cast from bf16 by fused kernels, bursts, no launch overhead"
        conditions += f", relative error {error:.1e}"
        record.headline(
            f"{key}_speedup",
            sweep[size].speedups[recipe, TWO_CASTS],
            f"Speed of a matmul in {recipe}, casts included",
            measures="speed",
            unit="×",
            better="higher",
            baseline="bf16",
            conditions=conditions,
        )
        record.headline(
            f"{key}_error",
            error,
            f"Relative error of a matmul in {recipe}",
            measures="numerics",
            better="lower",
            baseline="float64",
            conditions=f"{size}³, normal operands",
        )
        if start := pays_from(sweep, recipe, TWO_CASTS):
            record.headline(
                f"{key}_pays_from",
                start,
                f"Side of the smallest square matmul from which {recipe} pays for both its casts",
                measures="speed",
                better="lower",
                baseline="bf16",
                conditions=f"of the sizes {', '.join(map(str, sweep))}; no launch overhead",
            )


@dataclass(frozen=True)
class QuantizeTimings:
    """How fast `pl.quantize` ran on a square matrix."""

    side: int
    shares: dict[str, dict[str, Estimate]]  # of a copy's speed, in percent, by the input's type and then by format
    copy_bytes_per_second: float  # read and written together, in the faster type
    is_fused: bool  # whether the fused kernel ran, and not separate operations


def time_quantize(side: int, device: torch.device, seconds: float) -> QuantizeTimings:
    """Time `pl.quantize` in turns with a copy, which also allocates its result, for bf16 and float32 inputs."""
    if device.type == "cpu":
        side = min(side, _LARGEST_CPU_SIDE)
    why_unfused = triton_missing(device)
    if why_unfused:
        record.skip("the fused kernel of pl.quantize", why_unfused)
    shares = {}
    bandwidth = 0.0
    for label, dtype in {"bf16": torch.bfloat16, "float32": torch.float32}.items():
        x = torch.randn(side, side, dtype=dtype, device=device)
        functions = {name: partial(quantize, x, name) for name in (*ONE_KERNEL, "nvfp4")}
        timed = race({"copy": x.clone, **functions}, device=device, max_seconds=seconds)
        shares[label] = {name: timed.speedup(name, over="copy").times(100) for name in functions}
        bandwidth = max(bandwidth, 2 * x.nbytes / timed.timings["copy"].median)
    return QuantizeTimings(side, shares, bandwidth, is_fused=why_unfused is None)


def show_quantize(timings: QuantizeTimings) -> None:
    """Tabulate each format's share of a copy's speed."""
    columns = {
        f"% of a copy's speed, {label}": {name: share.value for name, share in by_format.items()}
        for label, by_format in timings.shares.items()
    }
    table = pd.DataFrame(columns).rename_axis("format")
    record.table("quantize_speed", table)
    one_kernel = table.loc[list(ONE_KERNEL)].to_numpy()
    record.say(
        f"On a {timings.side}×{timings.side} matrix, the MX formats and fp8-block ran at {one_kernel.min():.0f} to "
        f"{one_kernel.max():.0f}% of a copy's speed, and NVFP4 at {table.loc['nvfp4'].min():.0f}% or more."
    )


def record_quantize_headlines(timings: QuantizeTimings) -> None:
    """Record the slowest case of the formats that take one pass, and that of NVFP4, which takes two."""
    groups = {
        "blocks.quantize_share_of_copy": ("the MX formats and fp8-block", ONE_KERNEL),
        "blocks.quantize_share_of_copy_nvfp4": ("NVFP4, which reads its input twice", ("nvfp4",)),
    }
    for key, (words, names) in groups.items():
        cases = {f"{name} from {label}": shares[name] for label, shares in timings.shares.items() for name in names}
        slowest = min(cases, key=lambda case: cases[case].value)
        record.headline(
            key,
            cases[slowest],
            f"Speed of pl.quantize for {words}",
            measures="speed",
            unit="%",
            better="higher",
            baseline="a copy of the same tensor",
            conditions=f"{timings.side}×{timings.side}, the slowest of {len(cases)} cases ({slowest})",
        )
