"""Medians, means and ratios, with their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from precisionlab.errors import needed


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. It converts, formats and compares as the value."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        """The estimate scaled by an exact, positive factor."""
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else f"{self.value:.3g} ({self.low:.3g} to {self.high:.3g})"

    def __lt__(self, other: float) -> bool:
        return self.value < float(other)

    def __le__(self, other: float) -> bool:
        return self.value <= float(other)

    def __gt__(self, other: float) -> bool:
        return self.value > float(other)

    def __ge__(self, other: float) -> bool:
        return self.value >= float(other)


def median_of(samples: Sequence[float]) -> Estimate:
    """The interval lies between two order statistics. Under six samples it is their range, and covers less than 95%."""
    ordered, n = sorted(samples), len(samples)
    outside, ways, tail = 0, 1, 1  # of the 2^n ways to fall about the median, `tail` leave at most `outside` below it
    while 40 * (tail + (ways := ways * (n - outside) // (outside + 1))) <= 2**n:
        outside, tail = outside + 1, tail + ways
    return Estimate(math.fsum((ordered[(n - 1) // 2], ordered[n // 2])) / 2, ordered[outside], ordered[-1 - outside])


def ratio_of_medians(top: Sequence[float], bottom: Sequence[float]) -> Estimate:
    """A seeded bootstrap. Samples of equal number were taken in rounds and are drawn in pairs, which cancels drift."""
    rng = np.random.default_rng(0)
    top_picks = rng.integers(len(top), size=(2000, len(top)))
    bottom_picks = top_picks if len(top) == len(bottom) else rng.integers(len(bottom), size=(2000, len(bottom)))
    ratios = np.median(np.take(top, top_picks), axis=1) / np.median(np.take(bottom, bottom_picks), axis=1)
    value, (low, high) = float(np.median(top) / np.median(bottom)), np.quantile(ratios, [0.025, 0.975]).tolist()
    return Estimate(value, min(low, value), max(high, value))


def mean_of(values: Any, confidence: float = 0.95) -> Estimate:
    """Student's t interval, for independent values that are roughly normal, such as results over seeds."""
    stdtrit, numbers = needed("scipy.special", "Install scipy.").stdtrit, np.asarray(values, dtype=float)
    mean, freedom = float(numbers.mean()), len(numbers) - 1
    reach = float(stdtrit(freedom, (1 + confidence) / 2) * numbers.std(ddof=1) / math.sqrt(len(numbers)))
    return Estimate(mean, mean - reach, mean + reach)
