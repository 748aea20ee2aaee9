"""`emulate_matmul`: the bits that a tensor core would return, on any machine."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from precisionlab.numerics.formats import Format, get_format
from precisionlab.numerics.rounding import round_to
from precisionlab_tools.shared.operands import as_matrices, check_same_device, real_tensor
from precisionlab_tools.shared.triton_support import interpreting, triton_missing

from .block_sums import block_sums
from .tensor_core import TensorCore, converts_to_fp16, reference_dot, tensor_core

_MultiplyAdd = Callable[[Tensor, Tensor, Tensor], Tensor]  # returns c + a @ b, for batches of matrices a, b and c
_INPUT_ROUNDINGS = ("nearest_even", "nearest_away", "toward_zero")
_TOTAL_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_FP8_TERMS = 32  # how many terms one fp8 instruction takes
_GROUP_ELEMENTS = 1 << 22  # small matmuls are grouped until their operands and results have this many elements


def emulate_matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    gpu: str = "h100",
    inputs: Any = "fp16",
    accumulator: Any = "fp32",
    promote_every: int | None = None,
    slice_k: int | None = None,
    slice_sum: Any = "fp32",
    input_rounding: str = "nearest_even",
    backend: str = "auto",
    instruction: str | None = None,
) -> Tensor:
    """Return a @ b + c as the tensor cores of `gpu` compute it, bit for bit, in a float32 tensor on a's device.

    Shapes and batches are those of `torch.matmul`. The operands are rounded to `inputs`, which may be a pair of fp8
    formats, by `input_rounding`: nearest_even, nearest_away or toward_zero. `c` is rounded to the accumulator and is
    its first value, as in the instruction itself; `torch.addmm` adds its own afterwards.

    `instruction` is the card's newest unless "mma.sync" is named, which changes the bits of fp8 on Hopper and a B200.

    `promote_every` moves the accumulator into a float32 total, which starts from `c`, after that many terms. `slice_k`
    does the same for slices of that length, each with its own promotions, and with a total in the format `slice_sum`.
    Those additions round to nearest even.

    `backend` is "reference" (exact arithmetic, slow), "torch" or "triton". All give the same bits, and "auto" takes
    Triton on a GPU. Nothing is differentiable, and NaNs carry no payload.
    """
    core = tensor_core(gpu, inputs, accumulator)
    if input_rounding not in _INPUT_ROUNDINGS:
        raise ValueError(f"input_rounding must be one of {', '.join(_INPUT_ROUNDINGS)}, not {input_rounding!r}")
    _check_length("promote_every", promote_every)
    _check_length("slice_k", slice_k)
    a = real_tensor(a, "a")
    b = real_tensor(b, "b")
    check_same_device(a, b)
    sums = _backend(backend, a.device)
    multiply_add: _MultiplyAdd = partial(sums, core=core)
    if converts_to_fp16(gpu, core.inputs[0], instruction):
        in_fp16 = partial(sums, core=tensor_core(gpu, "fp16", accumulator))
        multiply_add = partial(_fp8_through_fp16, in_fp16=in_fp16, accumulator=core.accumulator)
    slice_format = get_format(slice_sum)
    if slice_format.name not in _TOTAL_DTYPES:
        raise ValueError(f"slice_sum must be fp32, fp16 or bf16, not {slice_format.name}")

    # Promotion wraps the tensor core, and split-K wraps both. `c` starts the outermost sum, and takes its format.
    c_format = core.accumulator
    if promote_every:
        c_format = get_format("fp32")
        multiply_add = partial(_in_slices, length=int(promote_every), inner=multiply_add, total_format=c_format)
    if slice_k:
        c_format = slice_format
        multiply_add = partial(_in_slices, length=int(slice_k), inner=multiply_add, total_format=c_format)

    a = round_to(a, core.inputs[0], mode=input_rounding).float()
    b = round_to(b, core.inputs[1], mode=input_rounding).float()
    a, b, shape = as_matrices(a, b)
    result: Tensor = a.new_zeros(shape)
    if c is not None:
        addend = round_to(real_tensor(c, "c"), c_format)
        try:
            result.copy_(addend)
        except RuntimeError:
            raise ValueError(f"c has shape {tuple(addend.shape)}, which does not broadcast to {shape}.") from None
    if result.numel() > 0 and a.shape[-1] > 0:
        with torch.cuda.device(a.get_device()):  # on a CPU the index is −1, and this does nothing
            _update_in_groups(a, b, result.view(-1, a.shape[-2], b.shape[-1]), multiply_add)
    return result


def _check_length(name: str, length: Any) -> None:
    """Raise ValueError unless `length` is None or a positive integer, which may be NumPy's."""
    if length is None:
        return
    if isinstance(length, bool) or not hasattr(length, "__index__") or length < 1:
        raise ValueError(f"{name} must be None or a whole number of at least 1, not {length!r}")


def _backend(name: str, device: torch.device) -> Callable[..., Tensor]:
    """Return the backend's function of (a, b, c, core), which gives c + a @ b for batches of matrices."""
    if name == "auto":
        name = "torch" if triton_missing(device) else "triton"
    if name == "reference":
        return _reference_sums
    if name == "torch":
        return block_sums
    if name != "triton":
        raise ValueError(f"backend must be auto, reference, torch or triton, not {name!r}")
    if device.type != "cuda" and not interpreting():
        raise ValueError("The triton backend needs tensors on a GPU.")
    from . import block_sums_triton

    return block_sums_triton.block_sums


def _reference_sums(a: Tensor, b: Tensor, c: Tensor, core: TensorCore) -> Tensor:
    """Return c + a @ b, with each output computed by `reference_dot`."""
    outputs = []
    for rows, columns, addends in zip(a.tolist(), b.mT.tolist(), c.tolist(), strict=True):
        for i, row in enumerate(rows):
            outputs += [reference_dot(row, column, addends[i][j], core) for j, column in enumerate(columns)]
    return c.new_tensor(outputs).view(c.shape)


def _group_size(a: Tensor, b: Tensor, k: int) -> int:
    """Return how many matmuls to take together, if each has a's rows, b's columns and `k` terms."""
    m = a.shape[-2]
    n = b.shape[-1]
    if a.is_cuda:  # there, small matrices are padded to whole tiles
        m = max(m, 64)
        n = max(n, 64)
    return max(1, _GROUP_ELEMENTS // (m * n + (m + n) * k))


def _update_in_groups(a: Tensor, b: Tensor, c: Tensor, multiply_add: _MultiplyAdd) -> None:
    """Add a @ b to `c` a few matrices at a time, so that a broadcast operand is never copied out in full.

    The operands may have several batch dimensions, which are flattened into one in `c`.
    """
    size = _group_size(a, b, a.shape[-1])
    for start in range(0, len(c), size):
        stop = min(start + size, len(c))
        matrices = torch.unravel_index(torch.arange(start, stop), a.shape[:-2])
        c[start:stop] = multiply_add(a[matrices], b[matrices], c[start:stop])


def _fp8_through_fp16(a: Tensor, b: Tensor, c: Tensor, *, in_fp16: _MultiplyAdd, accumulator: Format) -> Tensor:
    """Return c + a @ b as an fp8 instruction gives it that the compiler has replaced with two fp16 ones.

    Of each 32 terms, the first fp16 instruction takes 0, 1, 4, 5, ... and starts from zero. The second adds the rest.
    An ordinary addition, which rounds to nearest even, then puts that sum into the accumulator.
    """

    def reordered(x: Tensor) -> Tensor:
        slices = _padded_slices(x, math.ceil(x.shape[2] / _FP8_TERMS), _FP8_TERMS)
        return torch.unflatten(slices, 3, (-1, 2, 2)).transpose(3, 4).flatten(2)

    return _in_slices(reordered(a), reordered(b.mT).mT, c, length=_FP8_TERMS, inner=in_fp16, total_format=accumulator)


def _in_slices(a: Tensor, b: Tensor, c: Tensor, *, length: int, inner: _MultiplyAdd, total_format: Format) -> Tensor:
    """Return c + a @ b, where `inner` sums each slice of K from zero, and those sums are added to `c` in order.

    A small matmul's slices go to `inner` in groups, as one batch.
    """
    batch, m, k = a.shape
    n = b.shape[2]
    length = min(length, k)
    dtype = _TOTAL_DTYPES[total_format.name]
    group_length = length * max(1, _group_size(a, b, length) // batch)
    for a_group, b_group in zip(a.split(group_length, 2), b.mT.split(group_length, 2), strict=True):
        count = math.ceil(a_group.shape[2] / length)
        a_slices = _padded_slices(a_group, count, length).permute(2, 0, 1, 3).flatten(0, 1)
        b_slices = _padded_slices(b_group, count, length).permute(2, 0, 3, 1).flatten(0, 1)
        slice_sums = inner(a_slices, b_slices, a.new_zeros(count * batch, m, n))
        for slice_sum in slice_sums.unflatten(0, (count, batch)).to(dtype):
            c = c.to(dtype) + slice_sum
    return c.float()


def _padded_slices(x: Tensor, count: int, length: int) -> Tensor:
    """Turn (B, rows, K) into (B, rows, count, length), filling the last slice with zeros."""
    padded = F.pad(x, (0, count * length - x.shape[2]))
    return torch.unflatten(padded, 2, (count, length))
