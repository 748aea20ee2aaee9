"""Taking one sample of a function's time, on the clock that suits it."""

import time
import warnings
from collections.abc import Callable
from functools import cache

import torch

Function = Callable[[], object]

_GRAPH_BELOW = 100e-6  # the gap between queued kernels, a microsecond or two, stops mattering at this length
_MOST_QUEUED = 64  # calls; the driver blocks the host at about a thousand waiting launches
_LONGEST_REST = 0.1


class HostStopwatch:
    """Wall-clock time of a function that gives the GPU nothing to do."""

    clock, launch, device = "host clock", "included", torch.device("cpu")

    def __init__(self, fn: Function, seconds: float, *, cold: bool) -> None:
        self.fn, self.calls = fn, 1
        self._evict = _evictor(self.device) if cold else None
        # Two steps, because one call of a very short function is mostly the clock's own time.
        for _ in range(0 if cold else 2):
            if (each := self.sample()) < seconds:
                self.calls = round(seconds / each)

    def sample(self) -> float:
        if self._evict:
            self._evict()
        fn, calls, start = self.fn, range(self.calls), time.perf_counter()
        for _ in calls:
            fn()
        return max(time.perf_counter() - start, 1e-9) / self.calls


class GpuStopwatch:
    """Time between two CUDA events on the current stream.

    Launch overhead is removed by queueing the calls behind a kernel that only spins, so that the GPU finds them all
    waiting, and for short calls by replaying a CUDA graph. In a burst the spinning also rests the card.
    """

    def __init__(self, fn: Function, seconds: float, *, cold: bool, remove_launch: bool, rest: bool) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.fn, self.calls, self.clock = fn, 1, "CUDA events"
        self._evict = _evictor(self.device) if cold else None
        self._graph: torch.cuda.CUDAGraph | None = None
        host, each = min(self._run(0)[:2] for _ in range(2))
        queued = [gpu for _, gpu, waited in (self._run(2 * host + 2e-4) for _ in range(2)) if waited]
        # A function that waits for the GPU cannot be queued, so its launches stay in.
        self.launch = "removed" if remove_launch and queued else "included"
        self.idle = bool(queued) and self._launches_nothing(host)
        if self.launch == "removed":
            each = min(queued)
        self.calls = 1 if cold else max(1, min(round(seconds / each), 1000))
        self._lead = 0.0
        if self.launch == "removed" and not self.idle:
            host_bound = host > each / 2
            if not cold and (each < _GRAPH_BELOW or (host_bound and not rest)):
                self.calls = max(1, min(self.calls, round(0.05 / host)))
                self._capture()
            if self._graph is None and (rest or host_bound or cold):
                self.calls = max(1, min(self.calls, _MOST_QUEUED, round(0.003 / host)))
                self._lead = 2 * host * self.calls + 2e-4
        self._rest = min(2 * each * self.calls + 1e-3, _LONGEST_REST) if rest else 0.0

    def sample(self) -> float:
        if self.launch == "included":
            _spin(self._rest)
            return self._run(0)[1]
        for attempt in range(4):
            _, each, waited = self._run(max(self._rest, self._lead * 2**attempt))
            if waited or not self._lead:
                return each
        self.launch = "included"
        return each

    def _run(self, spin: float) -> tuple[float, float, bool]:
        """The host's and the GPU's seconds per call, and whether all calls were queued before the first began."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if self._evict:
            self._evict()
        torch.cuda.synchronize()
        _spin(spin)
        start.record()
        began = time.perf_counter()
        if self._graph is not None:
            self._graph.replay()
        else:
            for _ in range(self.calls):
                self.fn()
        host = time.perf_counter() - began
        end.record()
        waited = not start.query()
        end.synchronize()
        return max(host / self.calls, 1e-7), max(start.elapsed_time(end) / 1e3 / self.calls, 1e-9), waited

    def _launches_nothing(self, host: float) -> bool:
        """Whether the events lie as close together around the calls as around nothing. No kernel takes under 0.5 µs."""
        fn, self.calls = self.fn, max(1, min(16, round(1e-3 / host)))
        if (busy := self._run(2 * host * self.calls + 1e-3)[1]) > 20e-6:
            return False
        self.fn = lambda: None
        empty, self.fn = min(self._run(2e-4)[1] for _ in range(3)), fn
        return busy - empty < 0.5e-6

    def _capture(self) -> None:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self.device)
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
                self.fn()  # libraries set up their workspace once for each stream
                stream.synchronize()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    for _ in range(self.calls):
                        self.fn()
                finally:
                    graph.capture_end()
        except RuntimeError:
            return  # queueing works for functions that refuse capture
        self._graph, self.clock = graph, "CUDA events around a graph"


Stopwatch = HostStopwatch | GpuStopwatch


def _spin(seconds: float) -> None:
    if seconds:
        torch.cuda._sleep(int(seconds * _cycles_per_second(torch.cuda.current_device())))


@cache
def _cycles_per_second(index: int) -> float:
    start, end, cycles = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), 20_000_000
    torch.cuda._sleep(cycles)  # brings an idle card up to its clock
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return float(cycles / start.elapsed_time(end) * 1e3)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _evictor(device: torch.device) -> Function:
    """Reading evicts the cache and leaves it clean. Writing would make the timed call pay for the write-back."""
    size = 4 * torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 256 << 20
    return torch.ones(size // 4, device=device).sum
