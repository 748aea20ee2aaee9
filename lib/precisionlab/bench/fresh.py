"""What a switch does to float32, judged in a process that has seen no other switch.

Processes start side by side, because starting takes most of the time. They are timed one after another.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from precisionlab.numerics.errors import relative_error

from . import software
from .timing import measure

_BYTES_EACH = 2.5 * 2**30  # what one process may take, of the host's memory and of the GPU's

_Ops = dict[str, tuple[Callable[[], object], float]]  # by name, a function to time and its relative error


@dataclass(frozen=True)
class Trial:
    library: str  # "torch" or "jax", imported under that name
    code: str = ""  # runs before any arithmetic
    variables: dict[str, str] = field(default_factory=dict)


def run_trials(trials: Sequence[Trial], device: torch.device, size: int) -> list[dict[str, Any]]:
    """For each trial, `matmul error`, `matmul ms`, `conv error` and `conv ms`, or `failure` with the reason.

    The product is of two size × size matrices. JAX trials have no convolution, and their times include a wait.
    """
    free = psutil.virtual_memory().available
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = min(free, torch.cuda.mem_get_info(device)[0])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wave = max(1, min(cores, 16, int(free / (_BYTES_EACH + 48 * size**2))))
    results = []
    for first in range(0, len(trials), wave):
        with ExitStack() as stack:
            children = [_start(trial, device, size, stack) for trial in trials[first : first + wave]]
            errors = [_answer(*child) for child in children]
            for found, child in zip(errors, children, strict=True):
                results.append(found if "failure" in found else found | _answer(*child, ask=True))
    return results


def _start(
    trial: Trial, device: torch.device, size: int, stack: ExitStack
) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    variables = software.without_overrides() | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if device.type == "cuda":
        variables["OMP_NUM_THREADS"] = variables["OPENBLAS_NUM_THREADS"] = "1"
    command = [sys.executable, "-P", "-m", __name__, trial.library, trial.code, str(device), str(size)]
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
    child = stack.enter_context(subprocess.Popen(command, env=variables | trial.variables, **pipes))
    stack.callback(child.kill)
    return child, log


def _answer(child: subprocess.Popen[bytes], log: IO[bytes], *, ask: bool = False) -> dict[str, Any]:
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(b"\n" * ask)
    for line in child.stdout:
        if line.startswith(b'{"'):
            return dict(json.loads(line))
    status = child.wait()
    log.seek(0)
    return {"failure": log.read().decode(errors="replace").strip().rpartition("\n")[2][:200] or f"status {status}"}


def _torch_ops(code: str, device: torch.device, size: int) -> _Ops:
    exec(code, {"torch": torch})
    torch.manual_seed(0)
    shapes = [(size, size), (size, size), (max(1, size // 128), 128, 32, 32), (128, 128, 3, 3)]
    a, b, images, filters = (torch.randn(shape, device=device) for shape in shapes)
    # The references are made on the CPU, where no variable under test can reach them.
    product = a[:16].cpu().double() @ b.cpu().double()
    convolved = F.conv2d(images[:1].cpu().double(), filters.cpu().double(), padding=1)

    def conv() -> torch.Tensor:
        return F.conv2d(images, filters, padding=1)

    return {
        "matmul": (lambda: a @ b, relative_error((a @ b)[:16], product)),
        "conv": (conv, relative_error(conv()[:1], convolved)),
    }


def _jax_ops(code: str, device: torch.device, size: int) -> _Ops:
    import jax

    exec(code, {"jax": jax})
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    x, y = jax.device_put((a, b), jax.devices(device.type)[device.index or 0])
    multiply = jax.jit(jax.numpy.matmul)
    product = torch.from_numpy(a[:16].astype(float) @ b.astype(float))
    error = relative_error(torch.tensor(np.asarray(multiply(x, y))[:16]), product)
    return {"matmul": (lambda: multiply(x, y).block_until_ready(), error)}


def _child(library: str, code: str, where: str, size: str) -> None:
    device = torch.device(where)
    ops = {"torch": _torch_ops, "jax": _jax_ops}[library](code, device, int(size))
    print(json.dumps({f"{name} error": error for name, (_, error) in ops.items()}), flush=True)
    if sys.stdin.readline():
        clock = device if library == "torch" else "cpu"
        times = {name: measure(fn, device=clock, max_seconds=0.05).median for name, (fn, _) in ops.items()}
        print(json.dumps({f"{name} ms": 1e3 * seconds for name, seconds in times.items()}), flush=True)
        sys.stdin.readline()  # leaving the GPU now would disturb the next one's timing


if __name__ == "__main__":
    _child(*sys.argv[1:])
