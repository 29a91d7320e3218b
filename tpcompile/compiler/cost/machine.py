"""How fast the ranks compute and communicate. Every rank of a mesh must hold the same figures."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tpcompile.compiler.ir.program import Program
from tpcompile.layout import Axis
from tpcompile.runtime.mesh import MeshAxis

Route = tuple[str, tuple[int, ...]]


class Line(NamedTuple):
    latency: float
    bandwidth: float  # bytes of the whole tensor per second

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth


@dataclass(frozen=True)
class Link:
    """The collectives along one mesh axis."""

    all_reduce: Line
    reduce_scatter: Line
    all_gather: Line
    launch: float  # the seconds of compute that each collective displaces
    load: float  # and the share of its transfer that does so, since it needs cores too

    def seconds(self, kind: str, size: float) -> tuple[float, float]:
        """How long a collective lasts, and how much compute is lost to it."""
        line: Line = getattr(self, kind, self.all_gather)
        return line.seconds(size), self.launch + self.load * size / line.bandwidth


@dataclass(frozen=True)
class Device:
    flops_16: float  # per second, in products of 16-bit operands
    flops_32: float
    bandwidth: float
    launch: float


@dataclass(frozen=True)
class Machine:
    origin: str
    device: Device
    links: Mapping[Axis, Link]


H100 = Device(flops_16=650e12, flops_32=50e12, bandwidth=2.7e12, launch=4e-6)
CPU_CORE = Device(flops_16=80e9, flops_32=80e9, bandwidth=10e9, launch=10e-6)

NCCL_LOAD = 16 / 132  # assumed: NCCL's kernels take 16 of an H100's SMs
# AutoParallel's fit of NCCL on NVSwitch, by the number of GPUs: all-reduce, and gather or scatter.
_NVSWITCH = {
    2: (Line(10e-6, 324e9), Line(8e-6, 537e9)),
    4: (Line(15e-6, 236e9), Line(17e-6, 434e9)),
    8: (Line(31e-6, 267e9), Line(30e-6, 394e9)),
}


def nvswitch(ranks: int) -> Link:
    reduce, gather = _NVSWITCH[min((n for n in _NVSWITCH if n >= ranks), default=8)]
    return Link(reduce, gather, gather, H100.launch, NCCL_LOAD)


def gloo(all_reduce: Line, launch: float, load: float) -> Link:
    """gloo runs a reduce-scatter as an all-reduce."""
    return Link(all_reduce, all_reduce, Line(all_reduce.latency, 2 * all_reduce.bandwidth), launch, load)


LOOPBACK = gloo(Line(410e-6, 1e9), launch=410e-6, load=1.0)
_COPY = Line(5e-6, 8e9)
SHARED_MEMORY = Link(_COPY, _COPY, _COPY, launch=5e-6, load=1.0)


class Figures(NamedTuple):
    """What is known of one mesh."""

    origin: str
    device: Device
    links: Mapping[Route, Link]


_known: dict[frozenset[Route], Figures] = {}
_assumed: list[tuple[str, Device, Callable[[tuple[int, ...]], Link]]] = []


def route_of(axis: MeshAxis) -> Route:
    """Not the process group: DTensor takes meshes of the same ranks for one another."""
    return axis.device_type, axis.ranks


def remember(figures: Figures) -> None:
    _known[frozenset(figures.links)] = figures


@contextlib.contextmanager
def assuming(origin: str, device: Device, link_between: Callable[[tuple[int, ...]], Link]) -> Iterator[None]:
    """Meanwhile every graph is priced for a machine other than this one."""
    _assumed.append((origin, device, link_between))
    try:
        yield
    finally:
        _assumed.pop()


def machine_of(program: Program) -> Machine:
    """Figures count only if they were shared over all of the graph's axes. Otherwise presets do."""
    if _assumed:
        origin, device, link_between = _assumed[-1]
        return Machine(origin, device, {axis: link_between(x.ranks) for axis, x in program.mesh.axes.items()})
    routes = {axis: route_of(line) for axis, line in program.mesh.axes.items()}
    on_cpu = program.mesh.device_type in ("cpu", None)
    if known := next((f for mesh, f in _known.items() if routes and mesh >= {*routes.values()}), None):
        origin, device, links = known.origin, known.device, {a: known.links[r] for a, r in routes.items()}
    elif on_cpu:
        origin, device, links = "the preset for gloo on one host", CPU_CORE, dict.fromkeys(routes, LOOPBACK)
    else:
        origin, device, links = "the preset for H100s", H100, {a: nvswitch(a.size) for a in routes}
    return Machine(origin, device, links | dict.fromkeys(program.peer_axes if on_cpu else (), SHARED_MEMORY))
