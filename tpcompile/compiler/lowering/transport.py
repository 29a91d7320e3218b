"""Decides what carries each mesh axis's collectives, and lowers them to it."""

from typing import Any

from torch import fx

from tpcompile import compat
from tpcompile.api.report import Note
from tpcompile.compiler.ir.node import collective_of, info
from tpcompile.compiler.ir.plan import AssumedPeerAccess
from tpcompile.compiler.ir.program import Half, Program, arg, is_wait, named_arguments, value_of
from tpcompile.layout import Axis
from tpcompile.runtime.peer import collectives
from tpcompile.runtime.peer.channel import CODES
from tpcompile.runtime.peer.connection import Obstacles, obstacles_to_peer_memory

from .precision import widen_sum

_KINDS = {
    compat.collectives.all_reduce.default: "all_reduce",
    compat.collectives.reduce_scatter_tensor.default: "reduce_scatter",
    compat.collectives.all_gather_into_tensor.default: "all_gather",
    compat.collectives.all_to_all_single.default: "all_to_all",
}


def choose_transport(program: Program) -> None:
    options = program.options
    if options.transport == "process_group":
        return
    program.peer_axes |= {axis for axis in program.mesh.axes if _obstacle(program, axis) is None}
    # On a CPU the kernels are interpreted, and the native transport is far quicker.
    is_asked_for = (options.kernels, options.transport) == ("triton", "peer")
    if is_asked_for or (options.kernels != "torch" and program.mesh.device_type != "cpu"):
        program.kernel_axes |= {axis for axis in program.mesh.axes if not _obstacles(program, axis).kernels}


def record_peer_access(program: Program) -> None:
    """Only for the axes that have collectives, since only there are all ranks sure to run the graph."""
    plan = program.result.plan
    for axis, mesh_axis in program.mesh.axes.items():
        uses = axis in program.peer_axes, plan.uses_kernels(axis)
        if any(uses) and any(each.axis == axis for each in plan.collectives):
            program.result.peer_access.append(
                AssumedPeerAccess(mesh_axis.group.name, mesh_axis.device_type, *uses)
            )


def _obstacles(program: Program, axis: Axis) -> Obstacles:
    mesh_axis = program.mesh.axes[axis]
    return obstacles_to_peer_memory(mesh_axis.group.name, mesh_axis.device_type)


def _obstacle(program: Program, axis: Axis) -> str | None:
    native = _obstacles(program, axis).native
    if not native and program.options.codegen == "inductor" and not compat.inductor_wrapper_is_python():
        return "peer memory needs Inductor's Python wrapper"
    return native


def lower_transport(half: Half) -> None:
    """Runs last, on a half whose collectives are in their final order."""
    program = half.program
    for start in [node for node in half.graph.nodes if info(node).collective and node.target in _KINDS]:
        planned, dtype, kind = collective_of(start), value_of(start).dtype, _KINDS[start.target]
        axis = planned.axis
        if axis not in program.peer_axes:
            # Where a kernel could have carried it, the process group was the better choice and no fallback.
            if program.options.transport != "process_group" and axis not in program.kernel_axes:
                _note(program, axis, _obstacle(program, axis))
            widen_sum(program, start, axis)
        elif (kind, named_arguments(start).get("reduce_op"), dtype) not in CODES:
            _note(program, axis, f"peer memory has no {kind} of {dtype}")
        else:
            (wait,) = filter(is_wait, start.users)
            start.target, wait.target = _native_op(program, start), _native_op(program, wait)
            wait.args = (start, arg(start, 0))
            planned.is_native = True


def _native_op(program: Program, node: fx.Node) -> Any:
    name = compat.schema_of(node.target).name.partition("::")[2]  # type: ignore[arg-type]
    if program.options.codegen == "eager":
        return getattr(collectives, name)
    from tpcompile.runtime.peer.ops import OPS  # loads Inductor's lowerings, which is slow

    return OPS[name]


def _note(program: Program, axis: Axis, reason: str | None) -> None:
    note = Note("transport", f"the process group is used over {axis.name}: {reason}")
    if note not in program.result.fallbacks:
        program.result.fallbacks.append(note)
