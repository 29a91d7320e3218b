"""Times several functions against each other on one device."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Timed = Callable[[], object]

WARM_UP_CALLS = 3
MIN_ROUNDS, MAX_ROUNDS = 5, 50
SECONDS_PER_COMPARISON = 0.5
LEAST_MARGIN = 0.02  # clocks and caches differ this much between a measurement and a model
MAX_FLUSHES = 200  # more could fill the driver's queue, and the host would wait


@dataclass(frozen=True)
class Timing:
    median_us: float
    quartiles_us: tuple[float, float]
    host_us: float  # to issue the work. The best sample, since a busy host only adds noise.
    samples: int

    def cost_us(self, host_counts: bool) -> float:
        return max(self.median_us, self.host_us) if host_counts else self.median_us


Timer = Callable[[Mapping[str, Timed], torch.device], dict[str, Timing]]


def margin_between(a: Timing, b: Timing) -> float:
    """The share by which one must be faster to rule out noise: twice the standard error of the ratio."""
    errors = [(x.quartiles_us[1] - x.quartiles_us[0]) / x.median_us / math.sqrt(x.samples) for x in (a, b)]
    return max(LEAST_MARGIN, 2 * math.hypot(*errors))


class HostClock:
    """CPU ops end before they return, and there is no cache that can be flushed."""

    def sample(self, function: Timed, host_seconds: float) -> tuple[float, float]:
        start = time.perf_counter()
        function()
        seconds = time.perf_counter() - start
        return seconds, seconds


class GpuClock:
    """`align` is queued just before each sample. A collective then starts on all ranks at once."""

    def __init__(self, device: torch.device, align: Timed = lambda: None) -> None:
        self._align: Timed = lambda: None
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        # Four times L2. It is read, since lines that were written would be stored during the timed work.
        self._flush = torch.zeros(l2_bytes, dtype=torch.float32, device=device).sum
        self._flush_seconds = math.inf
        self._flush_seconds = min(self.sample(self._flush, 0)[0] for _ in range(5))
        self._align = align

    def sample(self, function: Timed, host_seconds: float) -> tuple[float, float]:
        """Seconds on the device and on the host, given about how long the host needs."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The flushes last until the host has issued everything, so the events enclose no idle time.
        for _ in range(min(MAX_FLUSHES, 2 + math.ceil(2 * host_seconds / self._flush_seconds))):
            self._flush()
        self._align()
        start.record()
        host_seconds, _ = HostClock().sample(function, 0)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3, host_seconds


def time_interleaved(functions: Mapping[str, Timed], device: torch.device) -> dict[str, Timing]:
    """Every round runs each function once, so that drifting clocks affect them all alike.

    A GPU must be the current device.
    """
    clock = GpuClock(device) if device.type == "cuda" else HostClock()
    return take_turns(functions, clock, MAX_ROUNDS, SECONDS_PER_COMPARISON)


def take_turns(
    functions: Mapping[str, Timed], clock: HostClock | GpuClock, rounds: int, seconds: float = math.inf
) -> dict[str, Timing]:
    """Without a limit in `seconds` the calls are the same in every process, as collectives need."""
    names = list(functions)
    host_seconds = {
        name: min(clock.sample(functions[name], 0)[1] for _ in range(WARM_UP_CALLS)) for name in names
    }
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    deadline = time.monotonic() + seconds
    for round_number in range(rounds):
        if round_number >= MIN_ROUNDS and time.monotonic() > deadline:
            break
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(clock.sample(functions[name], host_seconds[name]))
    return {name: _summarize(samples[name]) for name in names}


def _summarize(samples: list[tuple[float, float]]) -> Timing:
    low, median, high = statistics.quantiles([1e6 * device for device, _ in samples], n=4)
    return Timing(median, (low, high), min(1e6 * host for _, host in samples), len(samples))
