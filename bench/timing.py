"""Times several steps side by side on all ranks."""

import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist


def time_in_turns(
    steps: Mapping[str, Callable[[], object]],
    rounds: int,
    device: str,
    calls: int = 1,
    prepare: Callable[[str], object] = lambda name: None,
) -> dict[str, list[float]]:
    """Seconds per call on the slowest rank, in each round after one of warm-up. `prepare` is not timed.

    Each round starts with another step, so that drift and the order of the steps favour none.
    """
    names, synchronize = list(steps), torch.get_device_module(device).synchronize
    seconds = torch.zeros(len(names), rounds + 1, dtype=torch.float64)
    for number in range(rounds + 1):
        for turn in range(number, number + len(names)):
            index = turn % len(names)
            prepare(names[index])
            step = steps[names[index]]
            dist.barrier()
            synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                step()
            synchronize()
            seconds[index, number] = (time.perf_counter() - began) / calls
    dist.all_reduce(slowest := seconds.to(device), dist.ReduceOp.MAX)
    return dict(zip(names, slowest[:, 1:].tolist(), strict=True))
