"""Choosing how to run a float32 matmul, by predicting the time of each way. Nothing is timed at run time.

benchmarks/tuning/accurate_float32.py checks the predictions on a GPU, and prints refitted values for SECONDS.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from precisionlab.bench import hardware
from precisionlab_tools.shared import nvrtc
from precisionlab_tools.shared.triton_support import triton_missing

from .geometry import BLOCK_TERMS, TILE_ROWS, ceil_div, direct_width, filled_slices, slice_blocks, tile_count

LEAST_K = 256  # with fewer terms, float32's own rounding errors add up to less than the split's
_LEAST_DIRECT_K = 512  # the same for the direct path, whose tensor core truncates twice as often
_LEAST_SLICE_TERMS = 512
_MOST_SLICED_WAVES = 4  # beyond this, too little of the GPU idles for slices to pay
_LEAST_SPEEDUP = 1.15

# The seconds that each unit of work takes on an H100. In one *wave*, every multiprocessor computes one tile.
SECONDS = {
    "split call": 8.4e-6,
    "split wave": 8.6e-6,
    "split wave and term": 15.4e-9,
    "byte": 1 / 2.3e12,
    "direct wave": 2.5e-6,
    "direct wave and term": 15.3e-9,
    "direct wave, term and column": 0.24e-9,
    "adding slices": 3.2e-6,
    # On a host that launches slowly
    "host call": 22e-6,
    "host launch": 9e-6,
}
_PLAIN_FLOPS_PER_MULTIPROCESSOR = 0.39e12  # cuBLAS at its best, which is 51 TFLOP/s on an H100
_PLAIN_BYTES_PER_SECOND = 2.7e12
_BYTES_PER_NUMBER = 12  # splitting reads each float32 number twice, and writes its two fp16 parts
_BYTES_PER_CONTIGUOUS_NUMBER = 8  # in a linear layer's layout it reads each only once
_BYTES_PER_COPIED_NUMBER = 24  # the direct path may transpose its smaller operand, at a third of a plain copy's speed


class Route(NamedTuple):
    """One way to run a matmul: its path, which is "plain", "split" or "direct", and the slices that K is cut into."""

    path: str
    slices: int = 1


PLAIN = Route("plain")


@cache
def hopper_multiprocessors(device: torch.device) -> int:
    """Return the number of multiprocessors (SMs) of a Hopper GPU, or 0 for any other device."""
    if hardware.capability(device) != nvrtc.HOPPER:
        return 0
    return hardware.gpu(device).sm_count


def chosen_path(batch: int, m: int, n: int, k: int, device: torch.device) -> str:
    """Return the path that "auto" takes for a batch of M×K by K×N matmuls."""
    return chosen_route(batch, m, n, k, device, "auto").path


@lru_cache(maxsize=4096)
def chosen_route(batch: int, m: int, n: int, k: int, device: torch.device, path: str) -> Route:
    """Return the fastest route of a path, or for "auto" of any path. Only a Hopper GPU has a timing model."""
    if path == "plain" or 0 in (batch, m, n, k):
        return PLAIN
    multiprocessors = hopper_multiprocessors(device)
    if multiprocessors == 0 or triton_missing(device):
        return PLAIN if path == "auto" else Route(path)
    shape = (batch, m, n, k)
    paths = accurate_paths(shape) if path == "auto" else [path]
    routes = [route for each in paths for route in candidate_routes(shape, each, multiprocessors)]
    seconds = {route: predicted_seconds(shape, route, multiprocessors) for route in routes}
    if path == "auto":
        seconds = {PLAIN: plain_seconds(shape, multiprocessors) / _LEAST_SPEEDUP, **seconds}
    return min(seconds, key=seconds.__getitem__)


def accurate_paths(shape: tuple[int, int, int, int]) -> Iterator[str]:
    """Yield the paths on tensor cores that "auto" may take."""
    _, m, n, k = shape
    if k >= LEAST_K:
        yield "split"
    if k >= _LEAST_DIRECT_K and k % 16 == max(m, n) % 16 == 0:  # at other sizes, Triton loads one number at a time
        yield "direct"


def candidate_routes(shape: tuple[int, int, int, int], path: str, multiprocessors: int) -> list[Route]:
    """Return a path with K whole, and with as many slices as fill one wave, two waves, and so on."""
    k = shape[3]
    tiles = _tiles(shape, path)
    counts = {1}
    for waves in range(1, _MOST_SLICED_WAVES + 1):
        wanted = min(waves * multiprocessors // tiles, k // _LEAST_SLICE_TERMS)
        counts.add(filled_slices(k, max(wanted, 1)))
    return [Route(path, slices) for slices in sorted(counts)]


def _tiles(shape: tuple[int, int, int, int], path: str) -> int:
    """Count the tiles that a path computes for each slice."""
    batch, m, n, _ = shape
    row_tiles = tile_count(m)
    if path == "split":
        row_tiles += row_tiles % 2  # the kernel takes tiles in pairs, one above the other
    return batch * row_tiles * tile_count(n)


def work(
    shape: tuple[int, int, int, int], route: Route, multiprocessors: int, *, contiguous: bool = False
) -> dict[str, int]:
    """Count the units of work in a (batch, M, N, K) matmul on tensor cores, under the names that SECONDS has.

    The count is for the worst layout, unless both operands are known to be `contiguous` along K.
    """
    batch, m, n, k = shape
    terms = slice_blocks(k, route.slices) * BLOCK_TERMS
    waves = ceil_div(_tiles(shape, route.path) * route.slices, multiprocessors)
    counts = dict.fromkeys(SECONDS, 0)
    counts["host call"] = 1
    if route.path == "split":
        counts["host launch"] = 5
        counts["split call"] = 1
        counts["split wave"] = waves
        counts["split wave and term"] = waves * terms
        numbers = batch * (tile_count(m) + tile_count(n)) * TILE_ROWS * route.slices * terms
        counts["byte"] = numbers * (_BYTES_PER_CONTIGUOUS_NUMBER if contiguous else _BYTES_PER_NUMBER)
    else:
        counts["host launch"] = 2
        counts["byte"] = 0 if contiguous else _BYTES_PER_COPIED_NUMBER * batch * min(m, n) * k
        counts["direct wave"] = waves
        counts["direct wave and term"] = waves * terms
        counts["direct wave, term and column"] = waves * terms * direct_width(m, n)
    if route.slices > 1:
        counts["host launch"] += 1
        counts["adding slices"] = 1
        counts["byte"] += 4 * batch * m * n * (route.slices + 1)
    return counts


def predicted_seconds(shape: tuple[int, int, int, int], route: Route, multiprocessors: int) -> float:
    """Predict the time of a route on tensor cores, as if the GPU could not start until the host had finished."""
    return sum(SECONDS[unit] * count for unit, count in work(shape, route, multiprocessors).items())


def plain_seconds(shape: tuple[int, int, int, int], multiprocessors: int) -> float:
    """Predict the time of cuBLAS's float32 matmul, erring on the short side."""
    batch, m, n, k = shape
    computing = 2 * batch * m * n * k / (multiprocessors * _PLAIN_FLOPS_PER_MULTIPROCESSOR)
    moving = 4 * batch * (m * k + k * n + m * n) / _PLAIN_BYTES_PER_SECOND
    return math.hypot(computing, moving)  # the two overlap, but not fully
