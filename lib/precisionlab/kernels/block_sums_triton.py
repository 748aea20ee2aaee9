"""The tensor core's arithmetic as a Triton kernel that uses no tensor core.

An operand is split into a significand and an exponent, because bf16 products do not fit float32. A term is the product
of two significands, shifted by adding to its exponent field, and cut by converting it to an integer.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from precisionlab.numerics.block_sums import ZERO_EXPONENT, exponents
from precisionlab.numerics.formats import Format
from precisionlab.numerics.tensor_core import TensorCore

TILE = (32, 64, 4)  # rows, columns and warps


@triton.jit
def _exponent(x):
    return ((x.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF) - 1023


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _rounded(total, BITS: tl.constexpr, LEAST: tl.constexpr, MOST: tl.constexpr, NEAREST: tl.constexpr):
    """Adding 1.5 × 2^52 spacings rounds to nearest even. Stepping back, where that went outward, cuts."""
    spacing = _power_of_two(tl.minimum(tl.maximum(_exponent(total), LEAST), MOST + 1) - BITS)
    shifter, size = spacing * 6755399441055744, tl.abs(total)
    rounded = (size + shifter) - shifter
    if not NEAREST:
        rounded = tl.where(rounded > size, rounded - spacing, rounded)
    rounded = tl.where(_exponent(rounded) > MOST, rounded + float("inf"), rounded)
    return tl.where(total < 0, 0 - rounded, rounded)  # 0 − 0 is +0, and a tensor core never returns −0


@triton.jit(do_not_specialize=["blocks", "row_tiles", "column_tiles"])
def _kernel(
    a, ea, ea_again, b, eb, eb_again, c, blocks, row_tiles, column_tiles,
    BLOCK: tl.constexpr, KEPT: tl.constexpr, FLOOR: tl.constexpr, SUM_BITS: tl.constexpr, LEAST: tl.constexpr,
    MOST: tl.constexpr, NEAREST: tl.constexpr, SPECIALS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The exponents come twice, or the compiler would keep them from one pass to the next, and spill registers."""
    tile = tl.program_id(0).to(tl.int64)
    strip_a, column = tile // column_tiles, tile % column_tiles
    strip_b = strip_a // row_tiles * column_tiles + column
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at_a, at_b = strip_a * blocks * BLOCK * ROWS, strip_b * blocks * BLOCK * COLUMNS
    c += (strip_a * ROWS + i) * (column_tiles * COLUMNS) + column * COLUMNS + j
    running = tl.load(c).to(tl.float64)
    for _ in range(blocks):
        top = tl.where(running == 0, FLOOR, tl.maximum(tl.minimum(_exponent(running), 300), LEAST))
        for k in tl.static_range(BLOCK):
            top = tl.maximum(top, tl.load(ea + at_a + k * ROWS + i) + tl.load(eb + at_b + k * COLUMNS + j))
        scaled = running * _power_of_two(KEPT - top)
        total = tl.where(_exponent(running) > MOST, running, scaled.to(tl.int32).to(tl.float64))
        lift = KEPT + 2 - top  # the significands were halved, so a product that is not lifted at all cuts to 0
        whole, special = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in tl.static_range(BLOCK):
            product = tl.load(a + at_a + k * ROWS + i) * tl.load(b + at_b + k * COLUMNS + j)
            power = tl.load(ea_again + at_a + k * ROWS + i) + tl.load(eb_again + at_b + k * COLUMNS + j)
            shift = tl.maximum(power + lift, 0)
            whole += (product.to(tl.int32, bitcast=True) + (shift << 23)).to(tl.float32, bitcast=True).to(tl.int32)
            if SPECIALS:
                special += product
            if k % 16 == 15 or k == BLOCK - 1:  # a seventeenth term could overflow int32
                total += whole.to(tl.float64)
                whole = tl.zeros((ROWS, COLUMNS), tl.int32)
        if SPECIALS:
            total += tl.where(tl.abs(special) <= BLOCK, 0, special).to(tl.float64)
        running = _rounded(total * _power_of_two(top - KEPT), SUM_BITS, LEAST, MOST, NEAREST)
        at_a, at_b = at_a + BLOCK * ROWS, at_b + BLOCK * COLUMNS
    tl.store(c, running.to(tl.float32))


def _strips(x: Tensor, fmt: Format, width: int, block: int) -> tuple[Tensor, Tensor]:
    """Halved significands and exponents of (B, rows, K), padded, as strips of `width` rows that run along K."""
    x = F.pad(x, (0, -x.shape[2] % block, 0, -x.shape[1] % width))
    x = x.unflatten(1, (-1, width)).mT.contiguous()
    powers = exponents(x, fmt)
    # 2^(−1 − e) can lie outside float32's normal range, so it is applied in two halves.
    down = -1 - powers.masked_fill(powers == ZERO_EXPONENT, 0)
    for half in (down >> 1, down - (down >> 1)):
        x = x * half.add_(127).bitwise_left_shift_(23).view(torch.float32)
    return x, powers


def block_sums(a: Tensor, b: Tensor, c: Tensor, core: TensorCore) -> Tensor:
    """As `numerics.block_sums.block_sums`, on the current GPU."""
    (batch, m, n), (rows, columns, warps), fmt = c.shape, TILE, core.accumulator
    x, ex = _strips(a, core.inputs[0], rows, core.block)
    y, ey = _strips(b.mT, core.inputs[1], columns, core.block)
    out = c.new_zeros(batch, m + -m % rows, n + -n % columns)
    out[:, :m, :n] = c
    _kernel[(batch * x.shape[1] * y.shape[1],)](
        *(x, ex, ex, y, ey, ey, out, x.shape[2] // core.block, x.shape[1], y.shape[1]),
        BLOCK=core.block,
        KEPT=core.kept_bits,
        FLOOR=max(core.floor, -300),
        SUM_BITS=core.sum_bits,
        LEAST=fmt.min_exponent,
        MOST=fmt.max_exponent,
        NEAREST=core.sum_rounding == "nearest_even",
        SPECIALS=not bool(x.isfinite().all() & y.isfinite().all()),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=warps,
    )
    return out[:, :m, :n]
