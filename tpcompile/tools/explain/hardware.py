"""The machines that `--hardware` names. None was measured: each is the H100 preset, scaled by data sheets."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tpcompile.compiler.cost.machine import CPU_CORE, H100, LOOPBACK, Device, Line, Link, assuming, nvswitch

HOP_SECONDS = 5e-6  # assumed, for each level of a tree over the hosts
NETWORK_EFFICIENCY = 0.9  # assumed


@dataclass(frozen=True)
class Hardware:
    name: str
    device: Device
    memory: int | None = None  # in bytes, and None for CPU ranks, which are all on one host
    nvlink: float = 1.0  # its bandwidth, over an H100's
    network: float = 0.0  # bytes per second, for each GPU
    per_host: int = 8

    @property
    def is_gpu(self) -> bool:
        return self.memory is not None

    def assumed(self) -> AbstractContextManager[None]:
        return assuming(f"the {self.name} preset", self.device, self.link)

    def hosts(self, ranks: Sequence[int]) -> int:
        return len({rank // self.per_host for rank in ranks}) if self.is_gpu else 1

    def link(self, ranks: Sequence[int]) -> Link:
        """Between hosts, a ring whose pace is set by the network cards of the ranks on one host."""
        if not self.is_gpu:
            return LOOPBACK
        hosts = self.hosts(ranks)
        neighbours, inside = len(ranks) // hosts, nvswitch(len(ranks) // hosts)

        def line(within: Line, passes: int) -> Line:
            bandwidth = within.bandwidth * self.nvlink
            if hosts > 1:
                cards = neighbours * self.network * NETWORK_EFFICIENCY
                bandwidth = min(bandwidth, cards / passes * len(ranks) / (len(ranks) - 1))
            return Line(within.latency + passes * HOP_SECONDS * math.log2(hosts), bandwidth)

        gather = line(inside.all_gather, 1)
        return replace(
            inside, all_reduce=line(inside.all_reduce, 2), reduce_scatter=gather, all_gather=gather
        )


def _gpu(name: str, flops_16: float, flops_32: float, bandwidth: float, *rest: float) -> Hardware:
    """By its data sheet: dense TFLOP/s, TB/s and GB of memory, GB/s of NVLink, and Gbit/s of network."""
    memory, nvlink, network = rest
    device = Device(
        H100.flops_16 * flops_16 / 989,
        H100.flops_32 * flops_32 / 67,
        H100.bandwidth * bandwidth / 3.35,
        H100.launch,
    )
    return Hardware(name, device, round(memory * 1e9), nvlink / 900, network * 1e9 / 8)


HARDWARE = {
    "h100": _gpu("H100", 989, 67, 3.35, 80, 900, 400),
    "h200": _gpu("H200", 989, 67, 4.8, 141, 900, 400),
    "a100": _gpu("A100", 312, 19.5, 2.04, 80, 600, 200),
    "b200": _gpu("B200", 2250, 75, 8.0, 180, 1800, 400),
    "cpu": Hardware("CPU", CPU_CORE),
}
