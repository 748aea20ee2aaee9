"""How many moduli the data needs, so that the result is at least as accurate as a float64 matmul.

Rounding to integers leaves an error in proportion to ‖a‖·‖b‖, for a row a of A and a column b of B. Float64's own
error is in proportion to Σ|a||b|. The *overlap* is Σ|a||b| / (‖a‖·‖b‖): it is 1 if the large numbers of a meet the
large numbers of b, and tiny if they meet only small ones. Each halving of the least overlap calls for one more bit.

Where neighbouring terms cancel, float64 does better than Σ|a||b| suggests, because it rounds only small running totals.
A sample of those totals shows that, and it then counts as a smaller overlap.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .moduli import FEWEST_MODULI, LOG_BITS, MOST_MODULI, RowNorms, longest_row
from .panels import panels, workspace_bytes

_SMALLEST_MAGNITUDE = 2.0**-60  # its square does not underflow in bf16, and is far below any overlap that would do
_MEASURING_MARGIN = 7 / 8  # allows for bf16's rounding, and for `fixed_log2`, which can be 6% short
_BYTES_PER_MAGNITUDE = 5  # at most a float32 and a mask
RUN = 256  # terms after which a library may start a new running total, which makes its error smaller
_MOST_SAMPLED_ROWS = 8  # of each operand
_MOST_SAMPLED_TERMS = 2**20  # of one matmul, unless a single sum has more
# Float64's error is about 0.43 · 2⁻⁵³ times the norm of the running totals. Ours is at most about 0.2 · 2⁻⁵³ times the
# overlap that it was chosen for. So the two would be level at a factor of 2.
_OVERLAP_PER_TOTAL = 1.75


def moduli_for_overlap(overlap: float, k: int) -> int | None:
    """Return the fewest moduli that suffice for that overlap and K terms, or None if even all of them do not.

    Scaled to integers, the two rows then have ‖a‖ + ‖b‖ ≤ 2⁻⁵³ · Σ|a||b|. The 4 below is for the two rows, each of
    which a power of two may scale to only half of `longest_row`.
    """
    counts = range(FEWEST_MODULI, MOST_MODULI + 1)
    return next((count for count in counts if longest_row(count, k) * overlap >= 4 * 2**53), None)


def moduli_needed(
    a: Tensor, b_rows: Tensor, a_norms: RowNorms, b_norms: RowNorms, find_totals: Callable[..., Tensor]
) -> int | None:
    """Return the moduli that these (batch, rows, K) operands need, or None if they need the plain path.

    `find_totals` is `running_totals`, or its kernel. The host waits here for the device.
    """
    k = a.shape[-1]
    totals = find_totals(*_sample(a, b_rows, a_norms.logs, b_norms.logs))
    least = torch.stack([a_norms.flatness.min(), b_norms.flatness.min(), totals.min()])
    a_flatness, b_flatness, least_totals = least.tolist()
    fewest = moduli_for_overlap(min(_OVERLAP_PER_TOTAL * least_totals, 1), k)
    if fewest is None or math.isnan(a_flatness + b_flatness):
        return None

    # Flatness is the cosine of the angle between |a| and a row of ones, and the overlap is that of the angle between
    # |a| and |b|. The last angle is at most the sum of the other two, which settles dense data with no further pass.
    widest_angle = math.acos(min(a_flatness, 1)) + math.acos(min(b_flatness, 1))
    count = moduli_for_overlap(math.cos(widest_angle) * 0.999, k)  # flatness was rounded to float32
    if count is None or count > fewest + 1:  # measuring costs more than one modulus
        count = moduli_for_overlap(least_overlap(a, b_rows, a_norms.logs, b_norms.logs), k)
    return None if count is None else max(count, fewest)


def _sample(a: Tensor, b_rows: Tensor, a_logs: Tensor, b_logs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return views of a few evenly spread rows of each operand, and of their logs."""
    batch, m, k = a.shape
    side = min(max(math.isqrt(_MOST_SAMPLED_TERMS // k), 1), _MOST_SAMPLED_ROWS)
    matrices = _spread(batch, 2)
    rows = _spread(m, side)
    columns = _spread(b_rows.shape[1], side)
    return a[matrices, rows], b_rows[matrices, columns], a_logs[matrices, rows], b_logs[matrices, columns]


def running_totals(a: Tensor, b_rows: Tensor, a_logs: Tensor, b_logs: Tensor) -> Tensor:
    """Return for each pair of rows the norm of the running totals that float64 would round, over ‖a‖·‖b‖.

    A pair whose terms are all zero gives 1, which calls for no further moduli.
    """
    terms = _normalised(a, a_logs, torch.float32)[:, :, None] * _normalised(b_rows, b_logs, torch.float32)[:, None]
    runs = F.pad(terms, (0, -a.shape[-1] % RUN)).unflatten(-1, (-1, RUN))
    totals = runs.cumsum(dim=-1).masked_fill_(runs == 0, 0)  # adding a zero rounds nothing
    norms: Tensor = torch.linalg.vector_norm(totals, dim=(-2, -1))
    return norms.masked_fill_(norms == 0, 1)


def _spread(size: int, most: int) -> slice:
    """Return a slice that takes up to `most` of `size` elements. Its step is odd, as patterns have even periods."""
    step = math.ceil(size / most) | 1
    return slice(min(step, size) // 2, None, step)


def least_overlap(a: Tensor, b_rows: Tensor, a_logs: Tensor, b_logs: Tensor) -> float:
    """Return a lower bound on the overlap of every pair of rows, from a low-precision matmul of their magnitudes.

    A pair in which every term has a zero factor is left out, because any number of moduli gives exactly 0 for it.
    """
    batch, m, k = a.shape
    most_numbers = workspace_bytes(a.device) / _BYTES_PER_MAGNITUDE
    least = []
    for matrices, rows, columns in panels(batch, m, b_rows.shape[1], k, most_numbers):
        left = _magnitudes(a[matrices, rows], a_logs[matrices, rows])
        right = _magnitudes(b_rows[matrices, columns], b_logs[matrices, columns])
        with torch.autocast(a.device.type, enabled=False):  # fp16 would underflow
            overlaps = left @ right.mT
        least.append(overlaps.masked_fill_(overlaps == 0, 1).min())
        del left, right, overlaps  # before the next panel's are allocated
    return _MEASURING_MARGIN * torch.stack(least).min().item()


def _magnitudes(x: Tensor, logs: Tensor) -> Tensor:
    """Return |x| over the norm of its row, in a type that multiplies fast. Only a zero gives a zero."""
    magnitudes = _normalised(x, logs, torch.bfloat16 if x.is_cuda else torch.float32)
    return magnitudes.abs_().clamp_(min=_SMALLEST_MAGNITUDE).mul_(x != 0)


def _normalised(x: Tensor, logs: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each number over the norm of its row, in a narrower type."""
    exponents = logs.double() / -(2 ** (LOG_BITS + 1))
    inverse_norms = exponents.clamp_(max=1023).exp2_()[..., None]
    return torch.mul(x, inverse_norms, out=torch.empty_like(x, dtype=dtype))
