"""Decides what carries each mesh axis's collectives, and lowers them to it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from tpcompile import compat
from tpcompile.api.report import Note
from tpcompile.compat import on_fake_tensors
from tpcompile.layout import Axis
from tpcompile.runtime.peer import collectives
from tpcompile.runtime.peer.channel import CODES
from tpcompile.runtime.peer.connection import FallbackReasons, peer_fallback_reasons
from tpcompile.shards import accumulator_type

from ..ir.node import collective_of, info, replace_node
from ..ir.ops import CAST
from ..ir.plan import COLLECTIVE_KINDS, AssumedPeerAccess
from ..ir.program import Half, Program, arg, insert_before, is_wait, named_arguments, value_of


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
            access = AssumedPeerAccess(mesh_axis.group.name, mesh_axis.device_type, *uses)
            program.result.peer_access.append(access)


def _obstacles(program: Program, axis: Axis) -> FallbackReasons:
    mesh_axis = program.mesh.axes[axis]
    return peer_fallback_reasons(mesh_axis.group.name, mesh_axis.device_type)


def _obstacle(program: Program, axis: Axis) -> str | None:
    native = _obstacles(program, axis).native
    if not native and program.options.codegen == "inductor" and not compat.inductor_wrapper_is_python():
        return "peer memory needs Inductor's Python wrapper"
    return native


def lower_transport(half: Half) -> None:
    """Runs last, on a half whose collectives are in their final order."""
    program = half.program
    for start in [
        node for node in half.graph.nodes if info(node).collective and node.target in COLLECTIVE_KINDS
    ]:
        planned, dtype, kind = collective_of(start), value_of(start).dtype, COLLECTIVE_KINDS[start.target]
        axis = planned.axis
        if axis not in program.peer_axes:
            # Where a kernel could have carried it, the process group was the better choice and no fallback.
            if program.options.transport != "process_group" and axis not in program.kernel_axes:
                _note(program, axis, _obstacle(program, axis))
            _widen_sum(program, start, axis)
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


def _widen_sum(program: Program, start: fx.Node, axis: Axis) -> None:
    """Has a process group add 16-bit partial sums in fp32. By itself it rounds after each addition."""
    arguments, result = named_arguments(start), value_of(start)
    if arguments.get("reduce_op") != "sum" or not _needs_fp32(result, axis.size):
        return
    (wait,), sent = filter(is_wait, start.users), arg(start, 0)
    with on_fake_tensors(program.fake_mode):
        widened, start.meta["val"] = value_of(sent).float(), result.float()
    start.update_arg(0, insert_before(start, CAST, (sent, torch.float32), widened))
    total = insert_before(wait.next, CAST, (wait, result.dtype), value_of(wait), like=wait)
    replace_node(wait, total)
    wait.meta["val"] = value_of(start)
    collective_of(start).is_widened = True


def _needs_fp32(x: torch.Tensor, ranks: int) -> bool:
    if accumulator_type(x.dtype) == x.dtype or ranks < 3:  # two values are rounded once anyway
        return False
    if dist.is_initialized() and dist.get_backend() == "fake":  # it stands for GPUs
        return False
    if x.device.type == "cpu":
        return True
    # It doubles the traffic, so it follows the setting that lets one GPU's products reduce in 16 bits.
    name = "bf16" if x.dtype == torch.bfloat16 else "fp16"
    return not getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")
