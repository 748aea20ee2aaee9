"""Splitting float32 operands into two fp16 parts each: x = (high + low / 2048) × a power of two.

Powers of two change no digit, and they are applied twice. Column k of A is multiplied, and row k of B divided, by one
that brings them to a like size. Then each row of A and column of B is scaled so that its largest number is just under
2¹⁵. B is handled as its transpose, so "row" serves for both.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(128)  # rows that are stored together
DEPTH = tl.constexpr(64)  # terms that are stored together, and that a tensor core adds before their sum is promoted
LOW_SCALE = tl.constexpr(2048.0)  # gives the low part the range of the high one
OFFSET = tl.constexpr(512)  # keeps a row's stored exponent positive, so that it can be a maximum that starts from zero

_SMALL = tl.constexpr(2.0**-13)  # a scaled number below this loses digits
_NOT_FINITE = tl.constexpr(4096)  # the exponent of a row with an infinity or NaN: any product with it may overflow
_SAMPLE = tl.constexpr(32)
_ROWS = tl.constexpr(64)
_STEPS = 4  # blocks of DEPTH in which one program looks for the largest number


@dataclass(frozen=True)
class Parts:
    values: Tensor  # fp16, (batch, row tiles, blocks of K, high and low, TILE, DEPTH), padded with zeros; see `places`
    exponents: Tensor  # (batch, padded rows): the power of two that undoes a row's scaling, plus OFFSET
    small: Tensor  # (batch, padded rows): how many of a row's numbers lost digits


@triton.jit
def places(rows):
    """Offsets in a TILE × DEPTH block. Each row's 16-byte pieces are shuffled as Hopper's tensor cores expect."""
    offsets = rows[:, None] * DEPTH + (tl.arange(0, DEPTH)[None, :] ^ (rows[:, None] % 8 * 8))
    return tl.max_contiguous(tl.multiple_of(offsets, [1, 8]), [1, 8])


@triton.jit
def scaled(x, exponent):
    """x × 2^exponent, in two steps because the factor may lie outside float32."""
    exponent = tl.minimum(tl.maximum(exponent, -252), 254)
    first = exponent >> 1
    x *= ((first + 127) << 23).to(tl.float32, bitcast=True)
    return x * ((exponent - first + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def load(x, rows, ks, m, k, row_stride, k_stride):
    at = rows[:, None].to(tl.int64) * row_stride + ks[None, :].to(tl.int64) * k_stride
    return tl.load(x + at, (rows[:, None] < m) & (ks[None, :] < k), other=0.0)


@triton.jit
def _exponent_field(x):
    return (x.to(tl.int32, bitcast=True) >> 23) & 255


@triton.jit(do_not_specialize=list(range(3, 13)))
def _balance(a, b, shifts, m, n, k, blocks, a_batch, a_row, a_k, b_batch, b_row, b_k):
    """A sample of rows is enough: a poor balance is caught later, and costs only time."""
    program = tl.program_id(0).to(tl.int64)
    batch, ks = program // blocks, program % blocks * DEPTH + tl.arange(0, DEPTH)
    picks = tl.arange(0, _SAMPLE).to(tl.int64)
    left = tl.max(_exponent_field(load(a + batch * a_batch, picks * m // _SAMPLE, ks, m, k, a_row, a_k)), 0)
    right = tl.max(_exponent_field(load(b + batch * b_batch, picks * n // _SAMPLE, ks, n, k, b_row, b_k)), 0)
    seen = (left > 0) & (right > 0)
    shift = tl.where(seen, (right - left) >> 1, 0)
    usual = (tl.sum(shift) / tl.maximum(tl.sum(seen.to(tl.int32)), 1)).to(tl.int32)
    tl.store(shifts + program * DEPTH + tl.arange(0, DEPTH), tl.where(seen, shift, usual))


@triton.jit(do_not_specialize=["sign", "strips", "blocks"])
def _find_exponents(x, shifts, exponents, sign, strips, blocks, m, k, x_batch, x_row, x_k, STEPS: tl.constexpr):
    chunks = tl.cdiv(blocks, STEPS)
    strip, first = tl.program_id(0) // chunks, tl.program_id(0) % chunks * STEPS
    batch, rows = (strip // strips).to(tl.int64), strip % strips * _ROWS + tl.arange(0, _ROWS)
    largest = tl.zeros((_ROWS, DEPTH), tl.int32)
    for step in tl.static_range(STEPS):
        ks = (first + step) * DEPTH + tl.arange(0, DEPTH)
        values = load(x + batch * x_batch, rows, ks, m, k, x_row, x_k)
        shift = sign * tl.load(shifts + batch * blocks * DEPTH + ks, ks < k, other=0)
        field = _exponent_field(values)
        exponent = tl.where(field == 255, _NOT_FINITE, tl.maximum(field, 1) + (shift + OFFSET - 127 - 14)[None, :])
        largest = tl.maximum(largest, tl.where(values != 0, exponent, 0))
    tl.atomic_max(exponents + batch * strips * _ROWS + rows, tl.max(largest, 1), sem="relaxed")


@triton.jit(do_not_specialize=["sign", "strips", "blocks"])
def _split(x, shifts, exponents, small, parts, sign, strips, blocks, m, k, x_batch, x_row, x_k):
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # backwards, to start with what is still in the cache
    strip, block = program // blocks, program % blocks
    batch, rows = (strip // strips).to(tl.int64), strip % strips * _ROWS + tl.arange(0, _ROWS)
    ks, notes = block * DEPTH + tl.arange(0, DEPTH), batch * strips * _ROWS + rows
    values = load(x + batch * x_batch, rows, ks, m, k, x_row, x_k)
    shift = sign * tl.load(shifts + batch * blocks * DEPTH + ks)
    fitted = scaled(values, shift[None, :] - (tl.load(exponents + notes) - OFFSET)[:, None])
    high = fitted.to(tl.float16)
    low = ((fitted - high.to(tl.float32)) * LOW_SCALE).to(tl.float16)
    parts += ((strip // (TILE // _ROWS)).to(tl.int64) * blocks + block) * (2 * TILE * DEPTH)
    tl.store(parts + places(rows % TILE), high)
    tl.store(parts + TILE * DEPTH + places(rows % TILE), low)
    count = tl.sum(((values != 0) & (tl.abs(fitted) < _SMALL)).to(tl.int32), 1)
    tl.atomic_add(small + notes, count, count > 0, sem="relaxed")


def split(a: Tensor, b: Tensor) -> tuple[Parts, Parts]:
    """The parts of a (batch, M, K) and a (batch, N, K) operand, of any strides."""
    (batch, m, k), n = a.shape, b.shape[1]
    blocks = -(-k // DEPTH.value)
    shifts = a.new_empty(batch, blocks * DEPTH.value, dtype=torch.int32)
    _balance[(batch * blocks,)](a, b, shifts, m, n, k, blocks, *a.stride(), *b.stride())
    return _parts(a, shifts, 1, blocks), _parts(b, shifts, -1, blocks)


def _parts(x: Tensor, shifts: Tensor, sign: int, blocks: int) -> Parts:
    batch, m, k = x.shape
    tiles = -(-m // TILE.value)
    strips = tiles * TILE.value // _ROWS.value
    values = x.new_empty(batch, tiles, blocks, 2, TILE.value, DEPTH.value, dtype=torch.float16)
    exponents, small = shifts.new_zeros(2, batch, tiles * TILE.value).unbind()
    layout = (sign, strips, blocks, m, k, *x.stride())
    _find_exponents[(batch * strips * -(-blocks // _STEPS),)](x, shifts, exponents, *layout, _STEPS, num_warps=8)
    _split[(batch * strips * blocks,)](x, shifts, exponents, small, values, *layout, num_warps=8)
    return Parts(values, exponents, small)
