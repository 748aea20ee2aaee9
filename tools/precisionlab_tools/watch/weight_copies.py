"""Keeping the weights that a step began with, so that its check can be read after the optimizer has run."""

import torch
from torch import Tensor

from precisionlab.bench import hardware

from .readback import groups_of, is_measurable

_LARGEST_COPY = 1 / 32  # of a GPU's memory: with more weights than this, a step is long and waiting costs little


class WeightCopies:
    """One copy of a model's trained weights, which each step overwrites. `wait` is the watch's argument."""

    def __init__(self, *, wait: bool | None) -> None:
        self._wait = wait
        self._weights: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []  # copies and weights of one device and type

    def refresh(self, trained: dict[str, Tensor], device: torch.device) -> None:
        """Choose what to copy, which is nothing if the check should wait instead."""
        self._weights = {}
        self._groups = []
        if self._wait is False or (self._wait is None and _are_small(trained, device)):
            self._weights = {name: each for name, each in trained.items() if is_measurable(each)}
        self._copies = {name: each for name, each in self._copies.items() if self._can_hold(name, each)}

    def _can_hold(self, name: str, copy: Tensor) -> bool:
        weight = self._weights.get(name)
        if weight is None:
            return False
        return (weight.shape, weight.dtype, weight.device) == (copy.shape, copy.dtype, copy.device)

    def update(self) -> dict[str, Tensor]:
        """Copy the weights as they are now, and return the copies by name. Call this without autograd."""
        if self._weights and not self._groups:
            self._allocate()
        for copies, weights in self._groups:
            torch._foreach_copy_(copies, weights)  # with mixed types, it would launch a kernel for each weight
        return self._copies

    def release(self) -> None:
        """Free the copies. The next `update` makes new ones."""
        self._copies = {}
        self._groups = []

    def _allocate(self) -> None:
        held = self._copies
        self._copies = {
            name: held[name] if name in held else torch.empty_like(each) for name, each in self._weights.items()
        }
        copies = list(self._copies.values())
        weights = list(self._weights.values())
        self._groups = [
            ([copies[each] for each in group], [weights[each] for each in group]) for group in groups_of(weights)
        ]


def _are_small(weights: dict[str, Tensor], device: torch.device) -> bool:
    """Return whether a device is a GPU with ample room for a copy of these weights."""
    if device.type != "cuda":
        return False
    size = sum(each.nbytes for each in weights.values() if is_measurable(each))
    return size <= _LARGEST_COPY * hardware.gpu(device).memory_mib * 2**20
