"""Whether Triton kernels can run on a device. Asking does not import Triton."""

import importlib.util
import os
import shutil
from functools import cache

import torch


@cache
def triton_missing(device: torch.device) -> str | None:
    """Why Triton cannot compile for `device`, or None if it can."""
    if device.type != "cuda" or torch.version.cuda is None:
        return "needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "needs compute capability 8.0"
    if not importlib.util.find_spec("triton"):
        return "needs Triton"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "needs a C compiler, with which Triton builds its launchers"
    return None


def interpreting() -> bool:
    """Whether Triton runs kernels in NumPy, as it does for the tests on a CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"
