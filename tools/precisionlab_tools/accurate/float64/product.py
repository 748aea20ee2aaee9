# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Step 3 on a GPU: one exact int8 matmul for each modulus, of whose int32 sums only a byte, the residue, is stored."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from precisionlab.bench import hardware
from precisionlab_tools.accurate.product import tile_of
from precisionlab_tools.shared import nvrtc
from precisionlab_tools.shared.triton_support import launch

from . import FOLDER
from .arithmetic import BLOCK, RECIPROCAL_BITS, TABLE_WIDTH, TILE, modulus_table, remainder, residue_offsets
from .choice import takes_cuda_kernel

MOST_TERMS = 2**16  # in one matmul. A term is at most 2¹⁴, so the sums stay within the 2³⁰ that `remainder` takes.


class TritonTiling(NamedTuple):
    """How the portable kernel divides its work. A program computes 128 rows."""

    width: int  # columns that a program computes
    warps: int
    stages: int  # blocks of both operands that shared memory holds


class HopperTiling(NamedTuple):
    """How the CUDA kernel divides its work. A thread block computes 128 × 256 outputs."""

    stages: int = 3  # blocks of both operands that shared memory holds, at 48 KiB each; four fit, but are slower
    band: int = 8  # pairs of tile rows that run side by side, so that what they share stays in the cache


PORTABLE_TILING = TritonTiling(128, warps=8, stages=3)  # fits the 99 KiB that every card from Ampere on has
WIDE_TILING = TritonTiling(256, warps=8, stages=4)  # for Hopper without its CUDA kernel
HOPPER_TILING = HopperTiling()
_HOPPER_THREADS = 3 * 128  # two warpgroups that multiply, and one that copies


@triton.jit(do_not_specialize=["batch", "row_tiles", "column_tiles", "blocks"])
def _multiply_residues(a, b, c, table, batch, row_tiles, column_tiles, blocks, WIDTH: tl.constexpr):
    """Compute TILE rows by WIDTH columns of one matmul under one modulus."""
    m = row_tiles * TILE
    n = column_tiles * TILE
    matrix, row, column = tile_of(tl.program_id(0), row_tiles, n // WIDTH)
    rows = row * TILE + tl.arange(0, TILE)
    columns = column * WIDTH + tl.arange(0, WIDTH)
    a += matrix.to(tl.int64) * m * blocks * BLOCK
    b += matrix.to(tl.int64) * n * blocks * BLOCK
    a_offsets = residue_offsets(rows[:, None], tl.arange(0, BLOCK)[None, :], blocks)
    b_offsets = residue_offsets(columns[:, None], tl.arange(0, BLOCK)[None, :], blocks)
    total = tl.zeros((TILE, WIDTH), tl.int32)
    for block in range(blocks):
        a_block = tl.load(a + block * (TILE * BLOCK) + a_offsets)
        b_block = tl.load(b + block * (TILE * BLOCK) + b_offsets)
        total = tl.dot(a_block, b_block.T, total, out_dtype=tl.int32)

    table += matrix // batch * TABLE_WIDTH
    residues = remainder(total, tl.load(table), tl.load(table + 1))
    tl.store(c + (matrix.to(tl.int64) * m + rows[:, None]) * n + columns[None, :], residues.to(tl.uint8))


def multiply_residues(a: Tensor, b_rows: Tensor, tiling: TritonTiling | HopperTiling | None = None) -> Tensor:
    """Return the residues of the product of two results of `to_residues`, as uint8 (count, batch, padded M, padded N).

    They may hold up to MOST_TERMS terms. `tiling` selects a kernel, and by default the card does.
    """
    count, batch, row_tiles, blocks = a.shape[:4]
    column_tiles = b_rows.shape[2]
    c = a.new_empty(count, batch, row_tiles * TILE.value, column_tiles * TILE.value, dtype=torch.uint8)
    tensors = (a, b_rows, c, modulus_table(a.device))
    sizes = (batch, row_tiles, column_tiles, blocks)
    tiles = count * batch * row_tiles * column_tiles
    tiling = tiling or default_tiling(a.device)

    if isinstance(tiling, TritonTiling):
        programs = tiles * TILE.value // tiling.width
        launch(
            _multiply_residues,
            programs,
            tensors,
            *sizes,
            tiling.width,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    else:
        # A pair of thread blocks takes four tiles at a time, and there is at most one block on each multiprocessor.
        thread_blocks = 2 * min(tiles // 4, hardware.gpu(a.device).sm_count // 2)
        shared = tiling.stages * 3 * TILE.value * BLOCK.value + 1024  # the stages, and room to align them
        hopper_program(tiling).launch("product", thread_blocks, _HOPPER_THREADS, *tensors, count, *sizes, shared=shared)
    return c


def default_tiling(device: torch.device) -> TritonTiling | HopperTiling:
    """Return the tiling, and with it the kernel, that a device takes."""
    if takes_cuda_kernel(device):
        return HOPPER_TILING
    return WIDE_TILING if hardware.capability(device) == nvrtc.HOPPER else PORTABLE_TILING


@cache
def hopper_program(tiling: HopperTiling) -> nvrtc.Program:
    """Return the CUDA kernel's source for that tiling."""
    return nvrtc.Program.from_file(
        FOLDER / "product_hopper.cu",
        STAGES=tiling.stages,
        BAND=tiling.band,
        TABLE_WIDTH=TABLE_WIDTH.value,
        RECIPROCAL_BITS=RECIPROCAL_BITS.value,
    )
