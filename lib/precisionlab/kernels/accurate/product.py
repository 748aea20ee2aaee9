"""Multiplying split operands: three fp16 products, of which the largest is summed outside the tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from precisionlab.kernels import nvrtc

from . import FOLDER
from .parts import DEPTH, LOW_SCALE, OFFSET, TILE, Parts, places, scaled

HOPPER_PROGRAM = nvrtc.Program.from_file(FOLDER / "product_hopper.cu", OFFSET=OFFSET.value)
_HOPPER_SHARED = 3 * 65536 + 1024  # three stages, and room to align them
_BAND = tl.constexpr(16)  # row tiles that run side by side, so that what they share stays in the cache


@triton.jit
def block_of(parts, tile, block, blocks, rows):
    """Pointers to high parts. The low parts lie TILE × DEPTH further on."""
    return parts + (tile.to(tl.int64) * blocks + block) * (2 * TILE * DEPTH) + places(rows)


@triton.jit
def tile_of(program, row_tiles, column_tiles):
    """The batch, row and column of a program's tile."""
    batch, index = program // (row_tiles * column_tiles), program % (row_tiles * column_tiles)
    top, index = index // (_BAND * column_tiles) * _BAND, index % (_BAND * column_tiles)
    height = tl.minimum(row_tiles - top, _BAND)
    return batch, top + index % height, index // height


@triton.jit(do_not_specialize=["m", "blocks"])
def _product(a, b, a_exponents, b_exponents, c, m, n, blocks, WIDTH: tl.constexpr):
    row_tiles, column_tiles = tl.cdiv(m, TILE), tl.cdiv(n, TILE)
    batch, row, strip = tile_of(tl.program_id(0), row_tiles, tl.cdiv(n, WIDTH))
    a_tile, b_tile = batch * row_tiles + row, batch * column_tiles + strip * WIDTH // TILE
    down, across = tl.arange(0, TILE), strip * WIDTH % TILE + tl.arange(0, WIDTH)
    total, correction = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for block in range(blocks):
        x, y = block_of(a, a_tile, block, blocks, down), block_of(b, b_tile, block, blocks, across)
        x_high, y_high = tl.load(x), tl.load(y).T
        correction = tl.dot(tl.load(x + TILE * DEPTH), y_high, correction)
        correction = tl.dot(x_high, tl.load(y + TILE * DEPTH).T, correction)
        total = tl.fma(tl.dot(x_high, y_high), 1.0, total)  # the compiler would move a plain + into the tensor core
    exponents = tl.load(a_exponents + a_tile * TILE + down)[:, None] + tl.load(b_exponents + b_tile * TILE + across)
    rows, columns = (row * TILE + down)[:, None], (strip * WIDTH + tl.arange(0, WIDTH))[None, :]
    result = scaled(total + correction * (1 / LOW_SCALE), exponents - 2 * OFFSET)
    tl.store(c + (batch.to(tl.int64) * m + rows) * n + columns, result, (rows < m) & (columns < n))


def with_triton(a: Parts, b: Parts, c: Tensor) -> None:
    """Fill the contiguous (batch, M, N) tensor `c`, on any card that Triton supports."""
    (batch, m, n), (_, row_tiles, blocks) = c.shape, a.values.shape[:3]
    roomy = c.is_cuda and torch.cuda.get_device_capability(c.device) == nvrtc.HOPPER
    width, stages = (128, 3) if roomy else (64, 2)  # 192 or 96 KiB of shared memory
    launch = _product[(batch * row_tiles * -(-n // width),)]
    launch(a.values, b.values, a.exponents, b.exponents, c, m, n, blocks, width, num_warps=8, num_stages=stages)


def on_hopper(a: Parts, b: Parts, c: Tensor) -> None:
    """The same sums in the same order, scheduled by hand."""
    (batch, m, n), (_, row_tiles, blocks) = c.shape, a.values.shape[:3]
    pairs = batch * -(-row_tiles // 2) * b.values.shape[1]
    grid = 2 * min(pairs, torch.cuda.get_device_properties(c.device).multi_processor_count // 2)
    arguments = (a.values, b.values, a.exponents, b.exponents, c, batch, m, n, blocks)
    HOPPER_PROGRAM.launch("product", grid, 384, *arguments, shared=_HOPPER_SHARED)
