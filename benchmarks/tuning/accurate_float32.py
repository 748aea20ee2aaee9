"""Check and refit `accurate_matmul`'s timing model for float32, on a Hopper GPU.

    python benchmarks/tuning/accurate_float32.py          # the host's time, every route on every shape, and a fit
    python benchmarks/tuning/accurate_float32.py kernels  # one pass against two, and the direct path's tiles

The fitted values belong in SECONDS, in accurate/choice.py, and the best tile in `direct_tile`.
"""

import sys
import time
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch

from precisionlab.bench.timing import race
from precisionlab.numerics.errors import relative_error
from precisionlab_support.precompile import Precompilation
from precisionlab_support.split_in_practice import LARGE_SHAPES, TimedShape, multiply_once
from precisionlab_tools.accurate import choice, parts, split_path
from precisionlab_tools.accurate.choice import Route
from precisionlab_tools.accurate.direct import DirectTile
from precisionlab_tools.accurate.matmul import accurate_matmul, split_missing
from precisionlab_tools.shared import terminal

SHAPES = [*LARGE_SHAPES, TimedShape(1024, 1024, 1024), TimedShape(1536, 1536, 1536), TimedShape(64, 8192, 8192)]
GPU_UNITS = [unit for unit in choice.SECONDS if not unit.startswith("host")]
TILES = [  # for 128 rows of the smaller operand, with which the timing model counts
    DirectTile(128, 128, 64, warps=8, stages=3),
    DirectTile(128, 128, 64, warps=8, stages=2),
    DirectTile(128, 128, 32, warps=8, stages=4),
    DirectTile(128, 64, 32, warps=4, stages=3),
    DirectTile(64, 128, 32, warps=4, stages=3),
]
HELPERS = 14
DEVICE = torch.device("cuda", 0)


@dataclass
class ShapeTimes:
    """The GPU's seconds for one shape, in plain float32 and by each route, and the routes' largest error."""

    shape: TimedShape
    plain: float
    routes: dict[Route, float]
    error: float


def routes_to_time(shape: TimedShape) -> list[Route]:
    """Return the two routes of each path that the model thinks fastest."""
    multiprocessors = choice.hopper_multiprocessors(DEVICE)
    predicted = partial(choice.predicted_seconds, shape.sizes, multiprocessors=multiprocessors)
    routes = []
    for path in choice.accurate_paths(shape.sizes):
        routes += sorted(choice.candidate_routes(shape.sizes, path, multiprocessors), key=predicted)[:2]
    return routes


def compile_in_parallel() -> None:
    """Fill Triton's cache, by running each path on each shape in helper processes."""
    jobs = [(shape, path) for shape in SHAPES for path in choice.accurate_paths(shape.sizes)]
    Precompilation([partial(multiply_once, jobs[first::HELPERS], DEVICE) for first in range(HELPERS)], DEVICE).wait()


def time_routes(shape: TimedShape) -> ShapeTimes:
    """Time a shape's routes in turns with plain float32, without launches."""
    a, b = shape.operands(DEVICE)
    calls = {route: partial(split_path.routed_product, a, b, None, route) for route in routes_to_time(shape)}
    timings = race({"plain": partial(torch.matmul, a, b), **calls}, device=DEVICE, max_seconds=0.02).timings
    exact = a[..., -64:, :].double() @ b.double()
    error = max((relative_error(call()[..., -64:, :], exact) for call in calls.values()), default=0.0)
    return ShapeTimes(shape, timings["plain"].median, {route: timings[route].median for route in calls}, error)


def fit(measured: list[ShapeTimes]) -> tuple[dict[str, float], float]:
    """Return the non-negative seconds per unit with the least squared relative error, and the worst such error."""
    multiprocessors = choice.hopper_multiprocessors(DEVICE)
    rows = []
    for times in measured:
        for route, seconds in times.routes.items():
            counts = choice.work(times.shape.sizes, route, multiprocessors, contiguous=times.shape.layout == "x @ w.T")
            rows.append([counts[unit] * choice.SECONDS[unit] / seconds for unit in GPU_UNITS])
    shares = np.array(rows)
    factors = np.ones(len(GPU_UNITS))
    for _ in range(20_000):  # multiplicative updates, which keep every factor positive
        factors *= shares.sum(0) / (shares.T @ (shares @ factors))
    fitted = {unit: choice.SECONDS[unit] * factor for unit, factor in zip(GPU_UNITS, factors, strict=True)}
    return fitted, float(np.abs(shares @ factors - 1).max())


def host_microseconds(shape: TimedShape) -> float:
    """Return how long the host takes to queue one call, as the median of batches too short to fill the GPU's queue."""
    operands = shape.operands(DEVICE)
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(40):
            accurate_matmul(*operands)
        samples.append((time.perf_counter() - start) / 40)
    return 1e6 * float(np.median(samples))


def described(route: Route, seconds: float) -> str:
    return f"{route.path}/{route.slices} {1e6 * seconds:.0f}"


def tune_model() -> None:
    """Print the times of each shape, the host's times, and refitted constants."""
    compile_in_parallel()
    measured = [time_routes(shape) for shape in SHAPES]
    rows = []
    for times in measured:
        seconds = {choice.PLAIN: times.plain, **times.routes}
        chosen = choice.chosen_route(*times.shape.sizes, DEVICE, "auto")
        best = min(seconds, key=seconds.get)
        cells = [described(chosen, seconds[chosen]), described(best, seconds[best]), f"{times.error:.1e}"]
        rows.append([str(times.shape), f"{1e6 * times.plain:.0f}", *cells])
    print(terminal.table([["M × N × K", "plain, µs", "chosen", "fastest", "worst error"], *rows]))

    for shape in (TimedShape(2048, 2048, 2048), TimedShape(2048, 2048, 2048, "x @ w"), TimedShape(128, 8192, 8192)):
        print(f"The host takes {host_microseconds(shape):.0f} µs for {shape}.")
    fitted, worst = fit(measured)
    print(f"These values predict every route within {worst:.0%}:")
    for unit, seconds in fitted.items():
        print(f'    "{unit}": {seconds:.3g},')


def variant(shape: TimedShape, route: Route, module: object, name: str, answer: object) -> partial:
    """Return a call of a route whose kernels were listed while `module.name` gave `answer`."""
    a, b = shape.operands(DEVICE)
    with mock.patch.object(module, name, return_value=answer):
        split_path._cached_sequence.cache_clear()
        result, sequence, _ = split_path._run(a, b, None, route, only_triton=False)
    return partial(sequence.run, a, b, result, result)


def tune_kernels() -> None:
    """Print the time of whole matmuls with one splitting pass and with two, and with each tile of the direct path."""
    rows = []
    for shape in (TimedShape(8192, 8192, 8192), TimedShape(512, 4096, 4096), TimedShape(512, 4096, 11008)):
        calls = {
            name: variant(shape, Route("split"), parts, "fits_one_pass", name == "one pass")
            for name in ("one pass", "two passes")
        }
        timings = race(calls, device=DEVICE, max_seconds=0.1).timings
        rows += [[str(shape), name, f"{1e6 * timing.median:.0f}"] for name, timing in timings.items()]
    shape = TimedShape(128, 8192, 8192)
    calls = {str(tile): variant(shape, Route("direct", 2), split_path, "direct_tile", tile) for tile in TILES}
    timings = race(calls, device=DEVICE, max_seconds=0.05).timings
    rows += [[str(shape), name, f"{1e6 * timing.median:.0f}"] for name, timing in timings.items()]
    print(terminal.table([["M × N × K", "variant", "µs"], *rows], left=(0, 1)))


if __name__ == "__main__":
    if not torch.cuda.is_available() or split_missing(DEVICE) or not choice.hopper_multiprocessors(DEVICE):
        sys.exit("This needs a Hopper GPU and Triton.")
    if sys.argv[1:] == ["kernels"]:
        tune_kernels()
    else:
        tune_model()
