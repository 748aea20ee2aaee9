"""Whether int8 tensor cores would beat the library's float64 matmul, by predicting the time of each.

Nothing is timed at run time, so the same call on the same card always takes the same path.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from precisionlab.bench import hardware
from precisionlab_tools.shared import nvrtc
from precisionlab_tools.shared.triton_support import triton_missing

from .moduli import BLOCK, MOST_MODULI
from .overlap import moduli_for_overlap
from .panels import padded, panel_shape, workspace_bytes

_FIXED_SECONDS = 400e-6  # for a dozen launches and one wait
_OUTPUTS_PER_TILE = 128 * 256
_TERMS_PER_EPILOGUE = 256  # reducing and storing a tile takes about as long as this many more terms
# The passes before and after the int8 matmuls do a little float64 arithmetic, which counts where that is slow.
_FLOAT64_OPERATIONS_PER_INPUT = 24
_FLOAT64_OPERATIONS_PER_OUTPUT = 200


class CardRates(NamedTuple):
    """What the timing model assumes of a kind of card. Rates are per second, for a card with `multiprocessors`."""

    multiprocessors: int
    float64_operations: float
    int8_operations: float
    memory_bytes: float
    least_speedup: float  # that the model has to predict for dense data, for the int8 path to be taken


def _from_datasheet(multiprocessors: int, float64_tflops: float, int8_tops: float, gigabytes: float) -> CardRates:
    """Return cautious rates for a card that has not been measured: the library reaches its peak, and we do not."""
    return CardRates(multiprocessors, float64_tflops * 1e12, int8_tops * 1e12 / 4, gigabytes * 1e9 / 2, 2.0)


# By compute capability. Any other kind of card takes the plain path.
CARD_RATES = {
    (8, 0): _from_datasheet(108, 19.5, 624, 1555),  # A100
    (8, 6): _from_datasheet(72, 0.488, 250, 600),  # A10
    (8, 9): _from_datasheet(58, 0.473, 242, 300),  # L4
    (9, 0): CardRates(132, 61.5e12, 1650e12, 2.6e12, 1.15),  # fitted to an H100's timings
    (10, 0): _from_datasheet(148, 37, 4500, 7700),  # B200
    (12, 0): _from_datasheet(170, 1.64, 838, 1792),  # RTX 5090
}


def takes_cuda_kernel(device: torch.device) -> bool:
    """Return whether the int8 matmuls on this device run in product_hopper.cu, and not in Triton."""
    return hardware.capability(device) == nvrtc.HOPPER and not nvrtc.missing()


@lru_cache(maxsize=1024)
def moduli_worth_using(batch: int, m: int, n: int, k: int, device: torch.device) -> int:
    """Return the most moduli with which a batch of M×K by K×N matmuls should beat the plain path, or 0 to take that."""
    if triton_missing(device):
        return 0
    capability = hardware.gpu(device).capability
    rates = CARD_RATES.get(capability)
    fewest = moduli_for_overlap(1, k)
    if rates is None or fewest is None or predicted_speedup(batch, m, n, k, fewest, device) < rates.least_speedup:
        return 0
    if capability == nvrtc.HOPPER and not takes_cuda_kernel(device):  # the margin is too narrow for the Triton kernel
        return 0
    counts = range(fewest, MOST_MODULI + 1)
    return max(count for count in counts if predicted_speedup(batch, m, n, k, count, device) >= 1)


def predicted_speedup(batch: int, m: int, n: int, k: int, count: int, device: torch.device) -> float:
    """Return the plain path's predicted time over that with `count` moduli, on a kind of card in CARD_RATES."""
    card = hardware.gpu(device)
    rates = CARD_RATES[card.capability]
    multiprocessors = card.sm_count
    card_size = multiprocessors / rates.multiprocessors
    plain_seconds = 2 * batch * m * n * k / rates.float64_operations / card_size

    _, panel_m, panel_n = panel_shape(batch, m, n, k, workspace_bytes(device) / count)
    terms = math.ceil(k / BLOCK) * BLOCK
    outputs = batch * padded(m) * padded(n)
    inputs = batch * terms * (padded(m) * math.ceil(n / panel_n) + padded(n) * math.ceil(m / panel_m))
    # The norms take one reading of the operands, and each panel's residues another.
    moved_bytes = 8 * batch * (m + n) * k + (8 + count) * (inputs + outputs)
    float64_operations = _FLOAT64_OPERATIONS_PER_INPUT * inputs + _FLOAT64_OPERATIONS_PER_OUTPUT * outputs
    passes_seconds = max(moved_bytes / rates.memory_bytes, float64_operations / rates.float64_operations) / card_size

    waves = math.ceil(count * outputs / _OUTPUTS_PER_TILE / multiprocessors)  # each gives every multiprocessor a tile
    wave_seconds = 2 * _OUTPUTS_PER_TILE * (terms + _TERMS_PER_EPILOGUE) * rates.multiprocessors / rates.int8_operations
    return plain_seconds / (_FIXED_SECONDS + passes_seconds + waves * wave_seconds)
