"""The error of a backward pass, and the loss scales at which fp16's is good."""

import bisect
import functools
import math
from collections.abc import Callable

import torch

from .subject import Tensors

_POWERS = range(-24, 65)


def gradient_error(found: Tensors, exact: Tensors, scale: float = 1.0) -> float:
    """Over all weights together. One by one, a bias before a norm, whose true gradient is zero, would look ruined."""
    gaps, sizes = [], []
    for name, right in exact.items():
        mine = found[name].to_dense().to(right.dtype) / scale if name in found else 0
        gaps.append(torch.linalg.vector_norm(right - mine).cpu())
        sizes.append(torch.linalg.vector_norm(right).cpu())
    gap, size = math.hypot(*gaps), math.hypot(*sizes)
    return math.inf if not math.isfinite(gap) else gap / size if size else float(gap > 0)


class LossScales:
    """Found by running the backward pass. Overflow has one edge and underflow the other, so both are bisected."""

    def __init__(self, error_at: Callable[[float], float]) -> None:
        self.error = functools.cache(lambda power: error_at(2.0**power))
        overflowing = bisect.bisect_left(_POWERS, True, key=lambda power: self.error(power) == math.inf)
        self.top = _POWERS[overflowing - 1] if overflowing else None

    @property
    def best(self) -> int:
        """The power of two that a GradScaler would settle near."""
        return 0 if self.top is None else self.top - 1

    def safe(self, limit: float) -> tuple[float, float] | None:
        """The scales that overflow nowhere, and keep the error within `limit` and near the least there is."""
        if self.top is None or (least := self.error(self.top)) > limit:
            return None
        powers, enough = range(_POWERS[0], self.top + 1), min(limit, max(2 * least, 1e-3))
        return 2.0 ** powers[
            bisect.bisect_left(powers, True, key=lambda power: self.error(power) <= enough)
        ], 2.0**self.top
