"""`measure` and `race`: how long does it take, and how sure are we?"""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from . import hardware, nvml
from .estimates import Estimate, median_of, ratio_of_medians
from .stopwatches import Function, GpuStopwatch, HostStopwatch, Stopwatch

_SAMPLE_SECONDS = {"burst": 0.002, "sustained": 0.04}
_ENOUGH_SAMPLES, _MOST_SAMPLES = 15, 1000


@dataclass(frozen=True)
class Within:
    """A function with the context that it needs, such as a mode's switches. Entering the context is not timed."""

    context: Callable[[], AbstractContextManager[Any]]
    fn: Callable[[], Any]

    @staticmethod
    def of(fn: Function) -> "Within":
        return fn if isinstance(fn, Within) else Within(nullcontext, fn)

    def __call__(self) -> Any:
        with self.context():
            return self.fn()


@dataclass(frozen=True)
class Timing:
    """Seconds per call, with the 95% interval of the median, and how they were taken."""

    median: float
    low: float
    high: float
    samples: tuple[float, ...] = field(repr=False)
    calls_per_sample: int
    clock: str
    cache: str
    launch: str  # what happened, which is "included" for a function that waits for the GPU
    load: str
    converged: bool  # whether the interval got within the tolerance
    clock_mhz: float | None = None
    watts: float | None = None  # in a burst, the average over the rests too
    joules: float | None = None  # per call, for the whole card; under a sustained load with a warm cache only
    throttled: tuple[str, ...] = ()

    def rate(self, work: float) -> Estimate:
        """Work per second, given the work of one call."""
        return Estimate(work / self.median, work / self.high, work / self.low)


@dataclass(frozen=True)
class Race:
    timings: dict[str, Timing]

    def speedup(self, name: str, *, over: str) -> Estimate:
        """How many times faster `name` ran than `over`."""
        for rival in (name, over):
            if rival not in self.timings:
                raise ValueError(f"{rival!r} was not in the race. The rivals were {', '.join(map(str, self.timings))}.")
        return ratio_of_medians(self.timings[over].samples, self.timings[name].samples)


def measure(fn: Function, **options: Any) -> Timing:
    """Time a function of no arguments. It is called many times. The options are those of `race`."""
    return race({"fn": fn}, **options).timings["fn"]


def race(
    rivals: Mapping[str, Function],
    *,
    cache: Literal["warm", "cold"] = "warm",
    launch: Literal["removed", "included"] = "removed",
    load: Literal["burst", "sustained"] = "burst",
    device: str | torch.device | None = None,
    tolerance: float = 0.01,
    max_seconds: float | None = None,
    min_samples: int = 6,
) -> Race:
    """Time functions in turns, so that a drifting clock or temperature falls on all alike.

    A burst takes short samples with rests between them, until each median is known within `tolerance` or
    `max_seconds` (1) for each rival are spent. A sustained load spends `max_seconds` (2.4) on each, in two turns
    without rest, and discards the first half of each turn.

    Work that torch queues on the current GPU, or on `device`, is timed by CUDA events, and anything else by the host's
    clock. A JAX or CuPy function has to wait for its own result.
    """
    choices = {"cache": ("warm", "cold"), "launch": ("removed", "included"), "load": ("burst", "sustained")}
    for (option, allowed), value in zip(choices.items(), (cache, launch, load), strict=True):
        if value not in allowed:
            raise ValueError(f"{option} must be {allowed[0]!r} or {allowed[1]!r}, not {value!r}")
    if not isinstance(rivals, Mapping) or not rivals or not all(map(callable, rivals.values())):
        raise TypeError("Give functions of no arguments, as in measure(lambda: a @ b) or race({'a': f, 'b': g}).")
    seconds = {"burst": 1.0, "sustained": 2.4}[load] if max_seconds is None else max_seconds
    if not (tolerance > 0 and seconds > 0 and min_samples >= 1):
        raise ValueError("tolerance, max_seconds and min_samples must be positive")

    named = hardware.checked_device(str(device or "auto"))
    where = None if named == "auto" else torch.device(named)
    if where is not None and where.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"Cannot time on {where}: torch sees no GPU.")
    with torch.cuda.device(where) if where is not None and where.type == "cuda" else nullcontext():
        lanes = {name: _Lane(fn, where, cache, launch, load) for name, fn in rivals.items()}
        if load == "burst":
            _in_rounds(list(lanes.values()), seconds, tolerance, min_samples)
        else:
            for lane in [*lanes.values(), *reversed(lanes.values())]:
                lane.sustain(seconds / 4, (min_samples + 1) // 2)
    return Race({name: lane.timing(cache, load, tolerance) for name, lane in lanes.items()})


class _Lane:
    """One rival's stopwatch, and what has been read from it."""

    def __init__(self, fn: Function, device: torch.device | None, cache: str, launch: str, load: str) -> None:
        work = Within.of(fn)
        self.context, fn = work.context, work.fn
        self.samples: list[float] = []
        self.readings: list[nvml.Reading] = []
        self.metered_watts: list[float] = []
        seconds, cold = _SAMPLE_SECONDS[load], cache == "cold"
        with self.context():
            fn()  # compiles, allocates and starts CUDA, if it is going to
            gpu = None
            if torch.cuda.is_initialized() and (device is None or device.type == "cuda"):
                gpu = GpuStopwatch(fn, seconds, cold=cold, remove_launch=launch == "removed", rest=load == "burst")
            self.watch: Stopwatch = HostStopwatch(fn, seconds, cold=cold) if gpu is None or gpu.idle else gpu
        self.card = hardware.card(self.watch.device)

    def sample(self) -> float:
        with self.context():
            return self.watch.sample()

    def warm_up(self, seconds: float) -> None:
        """Sample until three in a row are no faster than the three before them."""
        deadline, seen = time.perf_counter() + seconds, [self.sample()]
        while time.perf_counter() < deadline:
            if len(seen) >= 6 and statistics.median(seen[-3:]) > 0.99 * statistics.median(seen[-6:-3]):
                return
            seen.append(self.sample())

    def sustain(self, seconds: float, least: int) -> None:
        settled, enough = time.perf_counter() + seconds, len(self.samples) + least
        while time.perf_counter() < settled:
            self.sample()
        with self.card.watching() as readings:
            while time.perf_counter() < settled + seconds or len(self.samples) < enough:
                self.samples.append(self.sample())
        self.readings += readings
        if (watts := nvml.mean_watts(readings)) is not None:
            self.metered_watts.append(watts)

    def within(self, tolerance: float) -> bool:
        median = median_of(self.samples)
        return len(self.samples) >= 6 and median.high - median.low <= 2 * tolerance * median.value

    def timing(self, cache: str, load: str, tolerance: float) -> Timing:
        median, watch = median_of(self.samples), self.watch
        clocks = [reading.clock_mhz for reading in self.readings if reading.clock_mhz]
        watts = self.metered_watts or [reading.watts for reading in self.readings if reading.watts]
        metered = self.metered_watts and cache == "warm"
        return Timing(
            *(median.value, median.low, median.high, tuple(self.samples)),
            calls_per_sample=watch.calls,
            clock=watch.clock,
            cache=cache,
            launch=watch.launch,
            load=load,
            converged=self.within(tolerance),
            clock_mhz=statistics.median(clocks) if clocks else None,
            watts=statistics.fmean(watts) if watts else None,
            joules=statistics.fmean(watts) * statistics.fmean(self.samples) if metered else None,
            throttled=tuple(sorted({reason for reading in self.readings for reason in reading.throttled})),
        )


def _in_rounds(lanes: list[_Lane], seconds_each: float, tolerance: float, min_samples: int) -> None:
    for lane in lanes:
        lane.warm_up(seconds_each / 4)
    deadline = time.perf_counter() + seconds_each * len(lanes)
    for done in range(1, max(_MOST_SAMPLES, min_samples) + 1):
        for lane in lanes if done % 2 else reversed(lanes):
            lane.samples.append(lane.sample())
            if done % 5 == 1:
                lane.readings.append(lane.card.read())
        precise = done >= _ENOUGH_SAMPLES and done % 5 == 0 and all(lane.within(tolerance) for lane in lanes)
        if done >= min_samples and (precise or time.perf_counter() > deadline):
            return
