"""Where the time of one call goes, by kind of work, and how much memory it takes."""

import gc
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from .stopwatches import Function

# By the name of the operator that launched a kernel, as a kernel's own name often says nothing. The first match wins.
_KINDS = {
    "optimizer": r"Optimizer\.step",
    "fused": r"^triton_",
    "attention": r"attention",
    "products": r"convolution|aten::(add|b|badd?b|_scaled_)?mm$",
    "norms": r"_norm",
    "dropout": r"dropout",
}
# The profiler's notes of its own delays. Each has the id of an operator, and so is given that operator's kernels again.
_OVERHEAD = re.compile(r"Command Buffer Full|Activity Buffer Request|Buffer Flush|Loading$|^Unrecognized$")
KINDS = ("products", "attention", "norms", "dropout", "fused", "optimizer", "other")


@dataclass(frozen=True)
class Census:
    launches: int  # kernels, or on a CPU operators that call no others
    seconds: dict[str, float]  # by kind

    @property
    def busy(self) -> float:
        return sum(self.seconds.values())


def quietly() -> AbstractContextManager[None]:
    """The context for a profiler, which otherwise announces each start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    return warnings.catch_warnings(action="ignore")


def census(fn: Function, device: torch.device) -> Census:
    """Profile one call of a function that has run before. Launches in this process are slower afterwards."""
    on_gpu = device.type == "cuda"
    with quietly(), torch.autograd.profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True) as profile:
        fn()
        if on_gpu:
            torch.cuda.synchronize(device)
    seconds, launches = dict.fromkeys(KINDS, 0.0), 0
    for event in profile.function_events or ():
        for name, microseconds in _kernels(event) if on_gpu else _own_time(event):
            seconds[kind_of([name, *_callers(event)])] += microseconds / 1e6
            launches += on_gpu or not event.cpu_children
    return Census(launches, seconds)


def _kernels(event: Any) -> list[tuple[str, float]]:
    if _OVERHEAD.search(event.name):
        return []
    # An annotation, such as the optimizer's, is listed as a kernel that spans the real ones.
    return [(k.name, k.duration) for k in event.kernels if not (event.is_user_annotation and k.name == event.name)]


def _own_time(event: Any) -> list[tuple[str, float]]:
    return [(event.name, event.self_cpu_time_total)] if event.name.startswith("aten::") else []


def kind_of(names: list[str]) -> str:
    """The kind of a kernel, given its name and those of the operators that led to it."""
    return next((kind for kind, words in _KINDS.items() if any(re.search(words, name) for name in names)), "other")


def _callers(event: Any) -> Iterator[str]:
    while event is not None:
        yield event.name
        event = event.cpu_parent


class PeakMemory:
    """The most that torch has allocated on a GPU, beyond what it held when this object was made."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.restart()
        self.before = torch.cuda.memory_allocated(device) if self.on_gpu else 0

    def restart(self) -> None:
        """Forget the peak so far."""
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)

    def gib(self) -> float | None:
        return (torch.cuda.max_memory_allocated(self.device) - self.before) / 2**30 if self.on_gpu else None
