"""How long an op or a collective takes on a machine. All ranks of a mesh must hold the same figures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from tpcompile.layout import Axis, Step
from tpcompile.runtime.calibration import Device, MeasuredLink, measurements_of, route_of
from tpcompile.runtime.mesh import Mesh

from ..ir.program import Program


class Fit(NamedTuple):
    """One kind of collective takes `latency + size / bandwidth` seconds."""

    latency: float
    bandwidth: float


@dataclass(frozen=True)
class AxisLink:
    """The collectives along one mesh axis."""

    all_reduce: Fit
    reduce_scatter: Fit
    all_gather: Fit
    all_to_all: Fit
    launch: float  # the seconds of compute that are lost to starting a collective
    load: float  # the share of the transfer time that is lost too, because the transfer needs cores

    def seconds(self, kind: str, size: float) -> tuple[float, float]:
        """How long a collective lasts, and how much compute is lost to it.

        `size` is the bytes of a rank's input or output buffer, whichever is larger. The buffers of an
        all-to-all hold only what goes to other ranks or comes from them.
        """
        latency, bandwidth = getattr(self, kind)
        return latency + size / bandwidth, self.launch + self.load * size / bandwidth


@dataclass(frozen=True)
class Machine:
    origin: str  # where the figures come from, for messages
    device: Device
    links: Mapping[Axis, AxisLink]


MachineFor: TypeAlias = Callable[[Mesh], Machine]


def op_seconds(device: Device, traffic: float, flops: float = 0.0, itemsize: int = 4) -> float:
    """Of one kernel that reads and writes `traffic` bytes, and multiplies operands of `itemsize` bytes."""
    rate = device.flops_16 if itemsize <= 2 else device.flops_32
    return flops / rate + traffic / device.bandwidth + device.launch


def received_share(kind: str, ranks: int) -> float:
    """The bytes that a rank receives in a collective, for each byte of its buffer."""
    others = 1 - 1 / max(ranks, 2)
    return {"all_reduce": 2 * others, "all_to_all": 1.0}.get(kind, others)


def buffer_share(step: Step) -> float:
    """The size of the buffer of a step's collective, as a share of the full tensor. Padding counts."""
    assert step.axis is not None
    return step.traffic / received_share(step.kind, step.axis.size)


def ring(ranks: int, all_reduce: Fit, launch: float, load: float) -> AxisLink:
    """A link on which every kind of collective receives bytes as fast as the all-reduce does."""
    latency, bandwidth = all_reduce
    gather = Fit(latency, 2 * bandwidth)
    all_to_all = Fit(latency, bandwidth * received_share("all_reduce", ranks))
    return AxisLink(all_reduce, gather, gather, all_to_all, launch, load)


def gloo(ranks: int, all_reduce: Fit, launch: float, load: float) -> AxisLink:
    """gloo runs a reduce-scatter as an all-reduce."""
    return replace(ring(ranks, all_reduce, launch, load), reduce_scatter=all_reduce)


H100 = Device(flops_16=650e12, flops_32=50e12, bandwidth=2.7e12, launch=4e-6)
CPU_CORE = Device(flops_16=80e9, flops_32=80e9, bandwidth=10e9, launch=10e-6)

NCCL_LOAD = 16 / 132  # assumed: NCCL's kernels take 16 of an H100's SMs
# AutoParallel's fits of NCCL on NVSwitch, by the number of GPUs: all-reduce, and gather or scatter.
_NVSWITCH = {
    2: (Fit(10e-6, 324e9), Fit(8e-6, 537e9)),
    4: (Fit(15e-6, 236e9), Fit(17e-6, 434e9)),
    8: (Fit(31e-6, 267e9), Fit(30e-6, 394e9)),
}
_NVSWITCH_ALL_TO_ALL = Fit(50e-6, 380e9 * 7 / 8)  # its fit for 8 GPUs counts the eighth that a rank keeps
_COPY = Fit(5e-6, 8e9)
SHARED_MEMORY = AxisLink(_COPY, _COPY, _COPY, _COPY, launch=5e-6, load=1.0)


def nvswitch(ranks: int) -> AxisLink:
    reduce, gather = _NVSWITCH[min((n for n in _NVSWITCH if n >= ranks), default=8)]
    return AxisLink(reduce, gather, gather, _NVSWITCH_ALL_TO_ALL, H100.launch, NCCL_LOAD)


def loopback(ranks: int) -> AxisLink:
    """gloo on one host, where the cores do all the work of a transfer."""
    return gloo(ranks, Fit(410e-6, 1e9), launch=410e-6, load=1.0)


def machine_of(program: Program) -> Machine:
    """The calibration, if one covers all of the graph's axes, since then all of its ranks have the same."""
    if program.machine_override:
        return program.machine_override(program.mesh)
    axes, on_cpu = program.mesh.axes, program.mesh.device_type in ("cpu", None)
    peer = dict.fromkeys(program.peer_axes if on_cpu else (), SHARED_MEMORY)
    if measured := measurements_of(axes.values()):
        links = {a: _fitted(measured.links[route_of(axes[a])], a.size, measured.device, on_cpu) for a in axes}
        return Machine("the calibration", measured.device, links | peer)
    if on_cpu:
        links = {a: loopback(a.size) for a in axes}
        return Machine("the preset for gloo on one host", CPU_CORE, links | peer)
    return Machine("the preset for H100s", H100, {a: nvswitch(a.size) for a in axes})


def _fitted(link: MeasuredLink, ranks: int, device: Device, on_cpu: bool) -> AxisLink:
    all_reduce = Fit(link.latency, link.bandwidth)
    if on_cpu:
        return gloo(ranks, all_reduce, link.launch, link.load)
    return ring(ranks, all_reduce, device.launch, NCCL_LOAD)
