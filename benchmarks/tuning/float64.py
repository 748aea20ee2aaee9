"""Compare settings of the kernels of float64 from int8 on this GPU: python benchmarks/tuning/float64.py

It times each step with 15 moduli at 8192³, and checks that every setting gives the same bytes. The best `rows` and
`warps` belong in the defaults of each function, and the best tiling in product.py. The last table sets the timing
model of choice.py against whole matmuls, for fitting CARD_RATES.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from precisionlab.bench import hardware, operations
from precisionlab.bench.timing import race
from precisionlab_support.float64.speed import against_cublas, auto_path
from precisionlab_tools.accurate.float64 import choice, product
from precisionlab_tools.accurate.float64.moduli import log_limit
from precisionlab_tools.accurate.float64.norms import row_norms
from precisionlab_tools.accurate.float64.rebuild import rebuild
from precisionlab_tools.accurate.float64.residues import to_residues
from precisionlab_tools.shared import nvrtc, terminal
from precisionlab_tools.shared.triton_support import triton_missing

SIDE = 8192
COUNT = 15
OPERAND_SETTINGS = [(16, 4), (8, 2), (32, 8)]  # rows and warps; the first of each list is the default
REBUILD_SETTINGS = [(4, 4), (2, 4), (1, 1), (8, 8)]
HOPPER_TILINGS = [product.HopperTiling(*each) for each in [(3, 8), (3, 4), (3, 16), (4, 8), (4, 16)]]
TRITON_TILINGS = [product.PORTABLE_TILING, product.TritonTiling(128, 4, 3), product.TritonTiling(256, 8, 2)]
SHAPES = [(2048,) * 3, (3072,) * 3, (4096,) * 3, (6144,) * 3, (8192,) * 3, (8192, 8192, 2048), (2048, 2048, 32768)]


def compare(title: str, unit: str, work: float, calls: Mapping[str, Callable[[], Tensor]]) -> None:
    """Print the time of each call, its work per second, and whether its result is that of the first."""
    first = next(iter(calls.values()))().clone()
    same = {name: torch.equal(call(), first) for name, call in calls.items()}
    rows = [[title, "ms", unit, "same"]]
    for name, timing in race(calls, max_seconds=0.1).timings.items():
        rows.append([name, f"{1e3 * timing.median:.3f}", f"{work / timing.median:.0f}", "yes" if same[name] else "NO"])
    print(terminal.table(rows), end="\n\n", flush=True)


def with_settings(step: Callable[..., Tensor], settings: list[tuple[int, int]]) -> dict[str, Callable[[], Tensor]]:
    """Return a named call of a step for each number of rows and of warps."""
    return {f"rows={rows} warps={warps}": partial(step, rows=rows, warps=warps) for rows, warps in settings}


def compare_steps(device: torch.device) -> None:
    """Print a table for each step, and for the first two in both layouts of an operand."""
    x = torch.randn(1, SIDE, SIDE, dtype=torch.float64, device=device)
    limit = log_limit(COUNT, SIDE)
    gigabytes = SIDE**2 / 1e9  # for each byte that an element moves
    logs = []
    residues = []
    for layout, operand in {"along K": x, "transposed": x.mT}.items():
        logs.append(row_norms(operand).logs)
        residues.append(to_residues(operand, logs[-1], COUNT, limit))
        calls = with_settings(lambda x=operand, **setting: row_norms(x, **setting).logs, OPERAND_SETTINGS)
        compare(f"norms, {layout}", "GB/s", 8 * gigabytes, calls)
        calls = with_settings(partial(to_residues, operand, logs[-1], COUNT, limit), OPERAND_SETTINGS)
        compare(f"residues, {layout}", "GB/s", (8 + COUNT) * gigabytes, calls)

    tilings: list[product.TritonTiling | product.HopperTiling] = [*TRITON_TILINGS]
    if hardware.capability(device) == nvrtc.HOPPER:
        tilings.append(product.WIDE_TILING)
    if choice.takes_cuda_kernel(device):
        tilings += HOPPER_TILINGS
    left, right = residues
    calls = {str(tiling): partial(product.multiply_residues, left, right, tiling) for tiling in tilings}
    compare("int8 matmuls", "TOP/s", 2 * COUNT * SIDE**3 / 1e12, calls)

    products = product.multiply_residues(left, right)

    def rebuilt(**setting: int) -> Tensor:
        result = torch.empty_like(x)
        rebuild(products, logs[0], logs[1], limit, result, **setting)
        return result

    compare("rebuild", "GB/s", (8 + COUNT) * gigabytes, with_settings(rebuilt, REBUILD_SETTINGS))


def compare_shapes(device: torch.device) -> None:
    """Print the measured and the predicted speed-up over cuBLAS of whole matmuls, with their launches."""
    rows = [["M × N × K", "TFLOP/s", "speed-up", "predicted", "auto picks"]]
    for m, n, k in SHAPES:
        a, b = operations.random_operands(m, n, k, device)
        timed = against_cublas(a, b, {"ours": {"path": "split"}}, max_seconds=0.1)
        speed = 2 * m * n * k / timed.timings["ours"].median / 1e12
        measured = timed.speedup("ours", over="cuBLAS").value
        predicted = "–"
        if hardware.capability(device) in choice.CARD_RATES:
            predicted = f"{choice.predicted_speedup(1, m, n, k, COUNT, device):.2f}"
        rows.append([f"{m} × {n} × {k}", f"{speed:.1f}", f"{measured:.2f}", predicted, auto_path(a, b)])
    print(terminal.table(rows))


def main() -> None:
    """Print every table."""
    device = hardware.choose_device()
    if reason := triton_missing(device):
        raise SystemExit(f"This {reason}.")
    compare_steps(device)
    compare_shapes(device)


if __name__ == "__main__":
    main()
