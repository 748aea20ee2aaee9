"""Timings of float64 from int8, for notebooks 15 and 04. They need Triton and a GPU from Ampere on."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from precisionlab.bench import operations
from precisionlab.bench.timing import Race, race
from precisionlab.modes import MODES
from precisionlab.modes.matmul import prepare_pair
from precisionlab_support.precompile import Precompilation
from precisionlab_tools.accurate.float64.choice import moduli_worth_using
from precisionlab_tools.accurate.float64.matmul import chosen_moduli
from precisionlab_tools.accurate.float64.moduli import MOST_MODULI, log_limit
from precisionlab_tools.accurate.float64.norms import row_norms
from precisionlab_tools.accurate.float64.product import multiply_residues
from precisionlab_tools.accurate.float64.rebuild import rebuild
from precisionlab_tools.accurate.float64.residues import to_residues
from precisionlab_tools.accurate.matmul import accurate_matmul

_REBUILD_HELPERS = 4  # processes; each takes longer to start than to compile two kernels


def start_compiling(counts: Sequence[int], device: torch.device) -> Precompilation:
    """Compile the kernels of a matmul with 15 moduli, while other processes start on notebook 15's other kernels.

    Only the last step has a kernel for each count. Beside `counts`, the default may choose any from 16 up.
    """
    others = sorted({*counts, *range(16, MOST_MODULI + 1)} - {15})
    calls: list[Callable[[], object]] = [partial(_prepare_operands, device)]
    calls += [partial(_rebuild_with, others[first::_REBUILD_HELPERS], device) for first in range(_REBUILD_HELPERS)]
    helpers = Precompilation(calls, device)
    x = torch.ones(256, 256, dtype=torch.float64, device=device)
    accurate_matmul(x, x.T, moduli=15)
    return helpers


def _prepare_operands(device: torch.device) -> None:
    """Choose the moduli, and run the first two steps in both layouts and with integers of both lengths."""
    x = torch.ones(1, 256, 256, dtype=torch.float64, device=device)
    chosen_moduli(x, x)
    for operand, count in [(x.mT, 15), (x.mT, MOST_MODULI), (x, MOST_MODULI)]:
        to_residues(operand, row_norms(operand).logs, count, log_limit(count, 256))


def _rebuild_with(counts: Sequence[int], device: torch.device) -> None:
    """Run the last step with each number of moduli."""
    logs = torch.zeros(1, 256, dtype=torch.int32, device=device)
    result = logs.new_empty(1, 256, 256, dtype=torch.float64)
    for count in counts:
        rebuild(logs.new_zeros(count, 1, 256, 256, dtype=torch.uint8), logs, logs, 0, result)


def against_cublas(a: Tensor, b: Tensor, versions: Mapping[str, Mapping[str, Any]], **options: Any) -> Race:
    """Time a @ b as "cuBLAS", in turns with `accurate_matmul` under each version's keywords. Launches are included."""
    calls: dict[str, Callable[[], Any]] = {"cuBLAS": lambda: a @ b}
    calls |= {name: partial(accurate_matmul, a, b, **keywords) for name, keywords in versions.items()}
    return race(calls, device=a.device, launch="included", **options)


def auto_path(a: Tensor, b: Tensor) -> str:
    """Say what path="auto" does with two matrices."""
    most = moduli_worth_using(1, len(a), b.shape[1], len(b), a.device)
    count = chosen_moduli(a, b)
    return f"{count} moduli" if count is not None and count <= most else "plain"


def time_steps(a: Tensor, b: Tensor, count: int, seconds: float) -> pd.DataFrame:
    """Time each of the four steps on two square matrices alone. Give its speed in the unit that limits it."""
    size = len(a)
    operands = (a[None], b.T[None])
    limit = log_limit(count, size)
    a_logs, b_logs = (row_norms(x).logs for x in operands)

    def residues() -> tuple[Tensor, Tensor]:
        return to_residues(operands[0], a_logs, count, limit), to_residues(operands[1], b_logs, count, limit)

    left, right = residues()
    products = multiply_residues(left, right)
    result = a.new_empty(1, size, size)
    steps: dict[str, Callable[[], Any]] = {
        "measure the rows": lambda: [row_norms(x) for x in operands],
        "take residues": residues,
        "multiply": lambda: multiply_residues(left, right),
        "rebuild": lambda: rebuild(products, a_logs, b_logs, limit, result),
    }
    timings = race(steps, device=a.device, max_seconds=seconds).timings
    times = pd.Series({step: timing.median for step, timing in timings.items()})
    bytes_per_element = pd.Series({"measure the rows": 2 * 8, "take residues": 2 * (8 + count), "rebuild": count + 8})
    columns = {
        "ms": 1e3 * times,
        "GB/s": bytes_per_element * size**2 / times / 1e9,
        "TOP/s": 2 * count * size**3 / times[["multiply"]] / 1e12,
    }
    return pd.DataFrame(columns, index=list(steps))


def race_int8_kernels(a: Tensor, b: Tensor, seconds: float) -> Race:
    """Time the int8 mode's matmul as "PyTorch", and our kernel on the same integers as "ours".

    Ours stores its sums modulo 256. This raises AssertionError unless those are the lowest bytes of PyTorch's sums.
    """
    library = operations.matmul("int8", a, b)
    x, y = prepare_pair(a, b, MODES["int8"])
    # Unscaled, the residues of int8 numbers modulo 256 are those numbers, so this only rearranges them.
    operands = [rows[None].double() for rows in (x.values, y.values.T)]
    unscaled = [rows.new_zeros(rows.shape[:2], dtype=torch.int32) for rows in operands]
    left, right = (to_residues(rows, logs, 1, 0) for rows, logs in zip(operands, unscaled, strict=True))
    ours = partial(multiply_residues, left, right)
    same = torch.equal(ours()[0, 0, : len(a), : b.shape[1]], (library() % 256).byte())
    assert same, "Integer sums are exact, so both int8 kernels should give the same lowest byte on any card"
    return race({"PyTorch": library, "ours": ours}, device=a.device, max_seconds=seconds)
