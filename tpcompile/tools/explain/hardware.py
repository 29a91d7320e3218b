"""The machines that `--hardware` names. None was measured: each is the H100 preset, scaled by data sheets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tpcompile.compiler.cost.machine import (
    CPU_CORE,
    H100,
    AxisLink,
    Device,
    Fit,
    Machine,
    loopback,
    nvswitch,
    received_share,
)
from tpcompile.runtime.mesh import Mesh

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

    def machine(self, mesh: Mesh) -> Machine:
        links = {axis: self.link(group.ranks) for axis, group in mesh.axes.items()}
        return Machine(f"the {self.name} preset", self.device, links)

    def hosts(self, ranks: Sequence[int]) -> int:
        return len({rank // self.per_host for rank in ranks}) if self.is_gpu else 1

    def link(self, ranks: Sequence[int]) -> AxisLink:
        """NVSwitch within a host. Between hosts, the network cards set the pace."""
        count, hosts = len(ranks), self.hosts(ranks)
        if not self.is_gpu:
            return loopback(count)
        neighbours, card = count // hosts, self.network * NETWORK_EFFICIENCY
        inside = nvswitch(neighbours)

        def fit(kind: str, hops: float, network: float) -> Fit:
            """`network` is the bytes per second that a rank can receive in this kind of collective."""
            latency, bandwidth = getattr(inside, kind)
            limit = network / received_share(kind, count) if hosts > 1 else math.inf
            return Fit(latency + hops * HOP_SECONDS, min(bandwidth * self.nvlink, limit))

        # A ring enters each host once, through the cards of all its ranks together. In an all-to-all, what
        # a rank gets from other hosts comes through its own card.
        levels, remote = math.log2(hosts), max(count - neighbours, 1) / max(count - 1, 1)
        gather = fit("all_gather", levels, neighbours * card)
        all_reduce = fit("all_reduce", 2 * levels, neighbours * card)
        all_to_all = fit("all_to_all", min(levels, 1), card / remote)
        return AxisLink(all_reduce, gather, gather, all_to_all, inside.launch, inside.load)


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
