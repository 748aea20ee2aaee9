"""Notebook 04's checks of its own instruments: the timer, and the evidence that tensor cores ran."""

import importlib.util
from collections.abc import Mapping

import pandas as pd
import torch
from torch import Tensor

from precisionlab import record
from precisionlab.bench import evidence, hardware, operations
from precisionlab.bench.timing import measure

_WORDS = {True: "yes", False: "no", None: None}
_LONGEST_NAME = 110  # characters


def compare_timers(mode: str, device: torch.device) -> pd.DataFrame:
    """Time three short matmuls with Triton's timer and with ours, in microseconds. This needs a GPU and Triton."""
    from triton.testing import do_bench_cudagraph

    rows = {}
    for side in (512, 768, 1024):
        call = operations.matmul(mode, *operations.random_operands(side, side, side, device))
        rows[side] = {
            "Triton, µs": 1e3 * do_bench_cudagraph(call.fn, return_mode="median"),
            "ours, µs": 1e6 * measure(call, launch="removed").median,
            "ours with the launch, µs": 1e6 * measure(call, launch="included", max_seconds=0.3).median,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("size")


def show_timers(mode: str, device: torch.device) -> float | None:
    """Show `compare_timers` and return the median ratio of our reading to Triton's, or None if it cannot run."""
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        record.skip("the comparison with Triton's timer", "needs a GPU and Triton")
        return None
    timers = compare_timers(mode, device)
    record.table("timers", timers)
    ratio = float((timers["ours, µs"] / timers["Triton, µs"]).median())
    found = f"In the median, our timer reads **{ratio:.3f}×** what Triton's does."
    if not 0.8 < ratio < 1.25:
        found += " So this run's shortest timings are in doubt. Another job on the GPU can cause that."
    record.say(found)
    return ratio


def known_cases(matmuls: Mapping[str, evidence.Evidence], matrix: Tensor) -> pd.DataFrame:
    """Tabulate the signs of tensor cores beside the truth, for each mode's matmul, for convolutions and for decoys.

    `matrix` gives the added cases their size and device.
    """
    device = matrix.device
    on_cores = dict.fromkeys(matmuls, hardware.has_tensor_cores(device))
    on_cores["fp32"] = False
    on_cores["fp64"] = hardware.has_tensor_cores(device, float64=True)
    rows = [_row(f"{mode} matmul", gathered, on_cores[mode]) for mode, gathered in matmuls.items()]

    images = torch.randn(len(matrix) // 128, 128, 32, 32, device=device)
    filters = torch.randn(128, 128, 3, 3, device=device)
    for mode in ("fp32", "tf32", "fp16"):
        if mode in matmuls:
            gathered = evidence.gather(operations.conv2d(mode, images, filters), device)
            rows.append(_row(f"{mode} convolution", gathered, on_cores[mode]))

    x = matrix.half()
    decoys = {"fp16 x * x": lambda: x * x, "fp16 row sums": lambda: x.sum(1), "fp16 softmax": lambda: x.softmax(1)}
    rows += [_row(name, evidence.gather(decoy, device), False) for name, decoy in decoys.items()]
    return pd.DataFrame(rows)


def _row(case: str, gathered: evidence.Evidence, truth: bool) -> dict[str, str | None]:
    answers = {name: _WORDS[sign] for name, sign in gathered.signs.items()}
    return {"case": case, **answers, "verdict": gathered.verdict, "truth": _WORDS[truth]}


def list_kernels(cases: Mapping[str, evidence.Evidence]) -> str:
    """Return a Markdown list with each case's verdict and the name of its longest-running kernel."""
    lines = []
    for case, gathered in cases.items():
        kernel = "no name available"
        if gathered.kernels:
            kernel = gathered.kernels[0].removeprefix("void ").partition("(")[0][:_LONGEST_NAME]
        lines.append(f"- {case} (tensor cores: {gathered.verdict}): `{kernel}`")
    return "\n".join(lines)
