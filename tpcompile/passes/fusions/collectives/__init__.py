"""Moves collectives into Triton kernels, with the GEMM or the norm beside them.

Which collectives move depends only on facts that all ranks share. What a rank then fuses into one is its
own affair, since the fused and the plain kernels speak one protocol.
"""

import dataclasses
from contextlib import closing

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile_kernels import collective as kernels
from tpcompile_kernels.domain import DTYPES

from ....layout import Axis
from ....runtime.peer.connection import is_connected
from ....runtime.peer.kernel_group import BUFFER_BYTES, peers_of
from ....torch_internals import collectives, on_real_tensors
from ...program import Program, arg, is_wait, named_arguments, value_of
from ..fuser import Fuser
from . import gather, reduce, scatter
from .chain import Chain

_LOWERINGS = {
    collectives.all_reduce.default: reduce.lower,
    collectives.all_gather_into_tensor.default: gather.lower,
    collectives.reduce_scatter_tensor.default: scatter.lower,
}
# Past this a kernel that holds the GPU loses to a process group's all-reduce under other work. A guess.
LARGEST_ALL_REDUCE = 4 << 20
NARROWEST_ROW = 16


def run_in_kernels(program: Program, half: fx.Graph) -> None:
    axes = {group.name: axis for axis, group in program.mesh.groups.items() if axis in program.kernel_axes}
    report = program.report
    with closing(Fuser(program, half)) as fuser, on_real_tensors():
        chain = Chain(fuser)
        for start in [node for node in half.nodes if "collective" in node.meta]:
            (wait,), number = filter(is_wait, start.users), start.meta["collective"]
            group = named_arguments(start)["group_name"]
            if group not in axes or not _suits_a_kernel(program, start, axes[group]):
                chain.leave(start)
                continue
            chain.catch_up(start)
            if is_connected(group):  # else the graph's first run does this
                peers_of(group)
            _LOWERINGS[start.target](chain, start, wait, (group, axes[group].size))
            fuser.erase(start)
            report.collectives[number] = dataclasses.replace(report.collectives[number], transport="peer")
        chain.finish()
    half.eliminate_dead_code()


def _suits_a_kernel(program: Program, start: fx.Node, axis: Axis) -> bool:
    x: torch.Tensor = value_of(arg(start, 0))
    arguments = named_arguments(start)
    if start.target not in _LOWERINGS or arguments.get("reduce_op", "sum") != "sum" or x.dtype not in DTYPES:
        return False
    is_forced = program.options.transport == "peer"
    if start.target is collectives.all_reduce.default:
        is_small = statically_known_true(x.numel() * x.element_size() <= LARGEST_ALL_REDUCE)
        return is_forced or is_small or all(each.phase == "forward" for each in program.report.collectives)
    width = x.shape[-1]
    if x.ndim < 3 or not isinstance(width, int) or width < NARROWEST_ROW:
        return False
    fits = kernels.rows_buffer_bytes(axis.size, 1, width, x.dtype) <= BUFFER_BYTES[x.device.type]
    return fits and (is_forced or axis in program.sequence_axes)
