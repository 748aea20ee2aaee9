# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""`overlap.running_totals` as one kernel. The GPU idles until the moduli are chosen, so each launch counts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from precisionlab_tools.shared.triton_support import launch

from . import overlap
from .moduli import LOG_BITS

_RUN = tl.constexpr(overlap.RUN)
_RUNS_PER_STEP = tl.constexpr(16)
_LOG_TO_EXPONENT = tl.constexpr(-(2.0 ** -(LOG_BITS + 1)))  # from the log of a squared norm to that of 1 / norm


@triton.jit
def _load_normalised(row, log, terms, k, term_stride):
    """Load these terms of a row, each over the row's norm, as float32."""
    inverse_norm = tl.exp2(tl.minimum(log.to(tl.float64) * _LOG_TO_EXPONENT, 1023.0))
    return (tl.load(row + terms * term_stride, terms < k, other=0.0) * inverse_norm).to(tl.float32)


@triton.jit(do_not_specialize=list(range(18)))  # all the arguments, as a sample has no alignment to speak of
def _running_totals(
    a, b, a_logs, b_logs, norms, m, n, k,
    a_batch, a_row, a_term, b_batch, b_row, b_term, a_logs_batch, a_logs_row, b_logs_batch, b_logs_row,
):  # fmt: skip
    """Store the norm of the running totals of one row of A with one row of B."""
    pair = tl.program_id(0).to(tl.int64)
    batch = pair // (m * n)
    row = pair // n % m
    column = pair % n
    a += batch * a_batch + row * a_row
    b += batch * b_batch + column * b_row
    a_log = tl.load(a_logs + batch * a_logs_batch + row * a_logs_row)
    b_log = tl.load(b_logs + batch * b_logs_batch + column * b_logs_row)

    in_step = tl.arange(0, _RUNS_PER_STEP)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    squares = tl.zeros((_RUNS_PER_STEP, _RUN), tl.float32)
    for start in range(0, k, _RUNS_PER_STEP * _RUN):
        ks = in_step.to(tl.int64) + start
        terms = _load_normalised(a, a_log, ks, k, a_term) * _load_normalised(b, b_log, ks, k, b_term)
        totals = tl.where(terms == 0, 0.0, tl.cumsum(terms, 1))
        squares += totals * totals
    norm = tl.sqrt(tl.sum(squares))
    tl.store(norms + pair, tl.where(norm == 0, 1.0, norm))


def running_totals(a: Tensor, b_rows: Tensor, a_logs: Tensor, b_logs: Tensor) -> Tensor:
    """Return what `overlap.running_totals` does, up to float32's rounding."""
    batch, m, k = a.shape
    n = b_rows.shape[1]
    norms = a.new_empty(batch, m, n, dtype=torch.float32)
    strides = (*a.stride(), *b_rows.stride(), *a_logs.stride(), *b_logs.stride())
    with torch.cuda.device(a.get_device()):
        launch(_running_totals, batch * m * n, (a, b_rows, a_logs, b_logs, norms), m, n, k, *strides, num_warps=8)
    return norms
