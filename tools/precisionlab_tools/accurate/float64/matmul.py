"""The forward pass of `accurate_matmul` on float64 operands. Importing this module does not import Triton."""

import math
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from precisionlab.errors import InputError
from precisionlab_tools.shared.triton_support import triton_missing

from . import reference
from .choice import moduli_worth_using
from .moduli import FEWEST_MODULI, MOST_MODULI, RowNorms
from .overlap import moduli_needed, running_totals


class _Implementation(NamedTuple):
    """The steps of the method, as one kind of device runs them."""

    row_norms: Callable[[Tensor], RowNorms]
    running_totals: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    multiply: Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]
    fill_not_finite: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]


def check_options(path: str, moduli: int | None, device: torch.device) -> None:
    """Raise InputError unless `path` and `moduli` can be used together, on float64 operands on `device`."""
    if moduli is not None:
        if not isinstance(moduli, Integral) or not FEWEST_MODULI <= moduli <= MOST_MODULI:
            raise InputError(f"moduli must be None or an int from {FEWEST_MODULI} to {MOST_MODULI}, not {moduli!r}.")
        if path == "plain":
            raise InputError("The plain path uses no moduli. Leave out either path='plain' or moduli.")
    insists = moduli is not None or path == "split"
    if insists and device.type not in ("cpu", "meta") and (reason := triton_missing(device)):
        raise InputError(f"On {device}, float64 from int8 {reason}. On the CPU it gives the same bits, slowly.")


def float64_matmul(a: Tensor, b: Tensor, path: str, moduli: int | None) -> Tensor:
    """Return a @ b for (*batch, M, K) and (*batch, K, N) operands in memory, with options that have been checked."""
    if path == "plain" or a.numel() == 0 or b.numel() == 0:
        return a @ b
    if moduli is not None:
        return _from_residues(a, b, int(moduli), MOST_MODULI)

    *batch, m, k = a.shape
    most = MOST_MODULI if path == "split" else moduli_worth_using(math.prod(batch), m, b.shape[-1], k, a.device)
    # To choose the moduli the host has to wait for the GPU, which the capture of a CUDA graph forbids.
    if most == 0 or (a.is_cuda and torch.cuda.is_current_stream_capturing()):
        return a @ b
    if path == "split":
        return _from_residues(a, b, None, most)
    with suppress(torch.OutOfMemoryError):  # the plain path needs no memory for residues
        return _from_residues(a, b, None, most)
    return a @ b


def chosen_moduli(a: Tensor, b: Tensor) -> int | None:
    """Return how many moduli path="split" uses for these non-empty operands, or None if it takes the plain path."""
    a_rows, b_rows = _as_rows(a, b)
    row_norms, find_totals, *_ = _implementation(a.device)
    return moduli_needed(a_rows, b_rows, row_norms(a_rows), row_norms(b_rows), find_totals)


def _from_residues(a: Tensor, b: Tensor, moduli: int | None, most: int) -> Tensor:
    """Return a @ b from that many moduli. For None, use those that the data needs, or the plain path if over `most`."""
    a_rows, b_rows = _as_rows(a, b)
    row_norms, find_totals, multiply, fill_not_finite = _implementation(a.device)
    a_norms = row_norms(a_rows)
    b_norms = row_norms(b_rows)
    count = moduli or moduli_needed(a_rows, b_rows, a_norms, b_norms, find_totals)
    if count is None or count > most:
        return a @ b
    result = multiply(a_rows, b_rows, a_norms.logs, b_norms.logs, count)
    if moduli:  # otherwise infinities and NaN have taken the plain path
        fill_not_finite(a_rows, b_rows, a_norms.logs, b_norms.logs, result)
    # Autograd would restrict in-place changes to an ordinary view.
    shaped: Tensor = torch.ops.aten._unsafe_view(result, (*a.shape[:-1], b.shape[-1]))
    return shaped


def _as_rows(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return A and the transpose of B in the shape (batch, rows, K), as tensors whose raw memory can be read."""
    a_rows, b_rows = (x.detach().resolve_neg().reshape(-1, *x.shape[-2:]) for x in (a, b.mT))
    return a_rows, b_rows


def _implementation(device: torch.device) -> _Implementation:
    """Return the NumPy version for a CPU, and for a GPU the kernels, whose import needs Triton."""
    if device.type == "cpu":
        return _Implementation(
            reference.row_norms, running_totals, reference.reference_matmul, reference.fill_not_finite
        )
    from . import kernel_path, norms, rebuild, totals

    return _Implementation(norms.row_norms, totals.running_totals, kernel_path.kernel_matmul, rebuild.fill_not_finite)
