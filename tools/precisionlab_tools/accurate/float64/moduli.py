"""The moduli, and how large the integers may be that a number of them can multiply."""

import math
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

# No two share a factor, and the residues of each fit in a byte. The largest come first, because they hold most.
MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181, 179, 173)
FEWEST_MODULI = 4
MOST_MODULI = len(MODULI)

BLOCK = 128  # consecutive terms of a row that are measured, stored and multiplied together
LOG_BITS = 16  # the fraction bits of `fixed_log2`
NOT_FINITE = 2**30  # stands for the log of a row that holds an infinity or NaN


class RowNorms(NamedTuple):
    """What scaling and the choice of moduli need to know of an operand's rows. Both have the shape (batch, rows)."""

    logs: Tensor  # int32: `fixed_log2` of an upper bound on Σx², or NOT_FINITE
    flatness: Tensor  # float32: a lower bound on Σ|x| / √(K·Σx²); 1 for a row of zeros, NaN for one that is not finite


def modulus_product(count: int) -> int:
    """Return the product of the first `count` moduli. Their residues tell apart that many consecutive integers."""
    return math.prod(MODULI[:count])


def crt_weights(count: int) -> list[int]:
    """Return for each of the first `count` moduli the number that is 1 modulo it and 0 modulo all the others."""
    product = modulus_product(count)
    return [product // modulus * pow(product // modulus, -1, modulus) for modulus in MODULI[:count]]


@lru_cache(maxsize=4096)
def longest_row(count: int, k: int) -> int:
    """Return the Euclidean norm to which a row of `k` numbers may be scaled, before they are rounded to integers.

    A dot product is at most the product of the two norms, and has to stay below half the product of the moduli.
    Rounding lengthens a row by at most √k / 2, and never to more than twice its length.
    """
    after_rounding = math.isqrt(modulus_product(count) // 2)
    return max(after_rounding - math.isqrt(k) // 2 - 1, after_rounding // 2)


def fixed_log2(x: int) -> int:
    """Return about 2¹⁶ · log₂ x for a positive integer: a float64 number's exponent, and its first 16 fraction bits.

    It never falls as x grows, and doubling x adds exactly 2¹⁶. Unlike a true logarithm, it is the same on every device.
    """
    fraction, exponent = math.frexp(x)
    return ((exponent - 2) << LOG_BITS) + int(math.ldexp(fraction, LOG_BITS + 1))


def log_limit(count: int, k: int) -> int:
    """Return the most that a row's entry in `RowNorms.logs` may come to after scaling.

    It is one step short, which keeps every dot product clear of the point at which the residues would wrap around.
    """
    return fixed_log2(longest_row(count, k) ** 2) - 1
