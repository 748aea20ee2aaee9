"""Whether Triton kernels can run on a device, and quick ways to launch them. None of it imports Triton."""

import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.torch_version import TorchVersion

from precisionlab.bench import hardware

# Queues a kernel whose sizes are already fixed, given a raw CUDA stream and the address of each of its tensors.
Relaunch = Callable[[int, Sequence[int]], None]


@cache
def triton_missing(device: torch.device) -> str | None:
    """Say why Triton cannot compile for `device`, or return None if it can."""
    if reason := hardware.gpu_missing(device, (8, 0)):
        return reason
    if not importlib.util.find_spec("triton"):
        return "needs Triton"
    if triton_is_too_old(hardware.capability(device)):
        return "needs Triton 3.3.1 or newer on this card, which comes with torch 2.7.1"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "needs a C compiler, with which Triton builds its launchers"
    if not _has_python_headers():
        return (
            "needs Python's headers (the package python3-dev or python3-devel), with which Triton builds its launchers"
        )
    return None


def triton_is_too_old(capability: tuple[int, int] | None) -> bool:
    """Return whether the installed Triton fails to compile a matmul for a card, as 3.3.0 does for the RTX 50 series."""
    if capability is None or capability < (12, 0):
        return False
    try:
        return TorchVersion(importlib.metadata.version("triton")) < "3.3.1"
    except importlib.metadata.PackageNotFoundError:  # torch's nightly builds give the package another name
        return False


def _has_python_headers() -> bool:
    """Return whether Python.h is where Triton tells the C compiler to look, or on the compiler's own search path."""
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's scheme, which Triton replaces too
        scheme = "posix_prefix"
    folders = [sysconfig.get_paths(scheme=scheme)["include"]]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    return any(os.access(Path(folder, "Python.h"), os.R_OK) for folder in folders)


def interpreting() -> bool:
    """Return whether Triton runs kernels in NumPy, as it does for the tests on a CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def launch(kernel: Any, programs: int, tensors: tuple[torch.Tensor, ...], *integers: int, **options: int) -> None:
    """Run `kernel[(programs,)](*tensors, *integers, **options)`, with less work on the host.

    At every launch Triton inspects each argument to choose a compiled variant, which can take longer than a small
    kernel runs. This remembers the choice. It does not look at dtypes, so a kernel must always be given the same ones.
    """
    aligned = tuple([x.data_ptr() % 16 == 0 for x in tensors])
    slot = _launcher_slot(id(kernel), programs, tensors[0].get_device(), aligned, integers, *options.values())
    if slot:
        slot[0](*tensors, *integers)
        return
    compiled = kernel[(programs,)](*tensors, *integers, **options)
    if compiled and not interpreting():
        slot.append(compiled[programs, 1, 1])


def launch_and_bind(
    kernel: Any, programs: int, tensors: Sequence[torch.Tensor], *integers: int, **options: int
) -> Relaunch | None:
    """Launch a kernel, and return a function that does so again on other memory. The interpreter has no such function.

    It checks nothing. The device must be the same, and so must each tensor's dtype and its alignment to 16 bytes.
    """
    compiled = kernel[(programs,)](*tensors, *integers, **options)
    if not compiled or interpreting():
        return None
    # This is how torch.compile launches Triton kernels. The three Nones stand for a profiler's data and hooks.
    run = compiled.run
    fixed = (compiled.function, compiled.packed_metadata, None, None, None)

    def relaunch(stream: int, addresses: Sequence[int]) -> None:
        run(programs, 1, 1, stream, *fixed, *addresses, *integers)

    return relaunch


@lru_cache(maxsize=4096)
def _launcher_slot(*key: object) -> list[Any]:
    """Return the list that holds the compiled launcher for `key`. It is empty until the first launch has filled it."""
    return []
