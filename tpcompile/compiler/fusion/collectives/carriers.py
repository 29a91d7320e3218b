"""Decides what carries each collective that a kernel could: its `carrier`, or else the process group.

Under "auto" the ranks race the candidates, once for each model and call site. The results are kept for the
job, and a dynamic graph guards on its range of tokens. So a rank that later compiles alone chooses as its
peers did.
"""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from tqdm import tqdm

from tpcompile.api.report import Note
from tpcompile.compat import on_real_tensors, process_group_named
from tpcompile.compat.cuda_graphs import captures
from tpcompile.layout import Axis
from tpcompile.runtime.context import GroupContext, group_context
from tpcompile.runtime.mesh import lacks_its_group
from tpcompile.runtime.peer.agreement import gathered
from tpcompile.runtime.peer.connection import BUFFER_BYTES, connect_group, peer_fallback_reasons
from tpcompile.runtime.peer.contenders import KERNELS, PROCESS_GROUP, RacedCollective
from tpcompile.runtime.peer.race import Result, race
from tpcompile.runtime.votes import unanimous
from tpcompile_kernels import collective as kernels
from tpcompile_kernels.domain import DTYPES
from tpcompile_kernels.norm.tiles import MAX_WIDTH
from tpcompile_kernels.projection.main_loop import MAX_PROJECTIONS

from ...ir.node import collective_of, info
from ...ir.plan import COLLECTIVE_KINDS
from ...ir.program import Program, arg, has_data_dependent_size, is_wait, named_arguments, phase_of, value_of
from ...ir.recorder import traced_size
from ..matching import readers, shape
from ..projections import PRODUCTS, projection_at, terms_of
from ..shared_tuning import shared_name
from .rows import moves_rows, sources_of

NARROWEST_ROW = 16

# By a collective's number: the width that was raced, and the results.
RaceResults = dict[int, tuple[int, list[Result]]]


def choose_carriers(program: Program) -> None:
    # The mesh's order is the same on all ranks.
    for axis in [axis for axis in program.mesh.axes if axis in program.kernel_axes]:
        starts = (x for x in program.graph.nodes if (each := info(x).collective) and each.axis == axis)
        able = sorted(filter(_fits_a_kernel, starts), key=lambda start: collective_of(start).number)
        if program.options.transport == "peer":
            for start in able:
                collective_of(start).carrier = KERNELS
        elif raced := [start for start in able if _may_gain(program, start, axis)]:
            _apply_results(program, axis, raced, _results_for(program, axis, raced))


def _fits_a_kernel(start: fx.Node) -> bool:
    x: torch.Tensor = value_of(arg(start, 0))
    kind, is_sum = COLLECTIVE_KINDS.get(start.target), named_arguments(start).get("reduce_op", "sum") == "sum"
    if kind in (None, "all_to_all") or not is_sum or x.dtype not in DTYPES:
        return False
    if collective_of(start).is_weight:  # it runs beside other work, which a kernel would hold up
        return False
    if kind == "all_reduce":
        return True
    if x.ndim < 3 or not _has_wide_rows(x):
        return False
    row_bytes = kernels.rows_buffer_bytes(collective_of(start).axis.size, 1, x.shape[-1], x.dtype)
    return row_bytes <= BUFFER_BYTES[x.device.type]


def _has_wide_rows(x: torch.Tensor) -> bool:
    return isinstance(x.shape[-1], int) and x.shape[-1] >= NARROWEST_ROW


def _may_gain(program: Program, start: fx.Node, axis: Axis) -> bool:
    """Only activations may gain. In backward, the weights' gradients hide a process group's all-reduce."""
    x = value_of(arg(start, 0))
    if x.ndim < 2 or not _has_wide_rows(x) or has_data_dependent_size(x):
        return False
    if COLLECTIVE_KINDS[start.target] == "all_reduce":
        return phase_of(start) == "forward" or not program.options.overlap
    return axis in program.sequence_axes


def _tokens_of(start: fx.Node) -> Any:
    full = value_of(start if COLLECTIVE_KINDS[start.target] == "all_gather" else arg(start, 0))
    return math.prod(full.shape[:-1])


def _site_of(program: Program, start: fx.Node) -> RacedCollective:
    kind, x = COLLECTIVE_KINDS[start.target], value_of(arg(start, 0))
    is_forward = phase_of(start) == "forward"
    site = RacedCollective(kind, x.dtype, x.shape[-1], 0)
    if kind == "all_reduce":
        return site._replace(has_norm=is_forward and site.width <= MAX_WIDTH)
    if kind == "all_gather":
        (wait,) = filter(is_wait, start.users)
        found = filter(None, map(projection_at, readers(wait, *PRODUCTS, through=moves_rows)))
        sizes = [each.features for each in found if sources_of(each.x) == {wait}]
    else:
        terms = [term for source in sources_of(arg(start, 0)) for term in terms_of(source)]
        sizes = [traced_size(shape(each.x)[-1]) for each in filter(None, map(projection_at, terms))]
    has_shadow = kind == "reduce_scatter" and not is_forward and bool(program.options.overlap and sizes)
    return site._replace(features=sum(sizes[:MAX_PROJECTIONS]), has_shadow=has_shadow)


def _results_for(program: Program, axis: Axis, starts: list[fx.Node]) -> RaceResults | None:
    mesh_axis = program.mesh.axes[axis]
    group = process_group_named(mesh_axis.group.name)
    if dist.get_backend(group) == "fake" or lacks_its_group(mesh_axis):
        return None
    context, graph = group_context(mesh_axis.group.name), f"{shared_name(program)}, captured: {captures()}"
    if graph not in context.races_by_graph:
        # Collectives may run only if all ranks are compiling this graph now.
        are_together = unanimous(group, f"race for {graph}", True)
        context.races_by_graph[graph] = _race_all(program, group, starts, context) if are_together else None
    return context.races_by_graph[graph]


def _race_all(
    program: Program, group: dist.ProcessGroup, starts: list[fx.Node], context: GroupContext
) -> RaceResults:
    own = {collective_of(start).number: _site_of(program, start) for start in starts}
    tokens = {collective_of(start).number: traced_size(_tokens_of(start)) for start in starts}
    with on_real_tensors(), torch.no_grad():
        connect_group(group, "cuda")
        if peer_fallback_reasons(group.group_name, "cuda").kernels:
            return {}
        everyones = gathered(group, own)  # shards, and so products, may differ
        common = [i for i in own if all(i in sites for sites in everyones)]
        keys = {i: (*(sites[i] for sites in everyones), captures()) for i in common}
        new = {key: i for i, key in keys.items() if key not in context.races_by_sites}
        is_quiet = dist.get_rank() != 0 or not new
        for key, i in tqdm(new.items(), "tpcompile: timing collectives", disable=is_quiet):
            context.races_by_sites[key] = race(group, own[i], tokens[i], captures())
    return {i: (own[i].width, context.races_by_sites[key]) for i, key in keys.items()}


def _apply_results(program: Program, axis: Axis, starts: list[fx.Node], raced: RaceResults | None) -> None:
    mesh_axis = program.mesh.axes[axis]
    for start in starts:
        width, results = (raced or {}).get(collective_of(start).number, (None, []))
        if width == shape(start)[-1]:
            winner, reason = _result_for(_tokens_of(start), results)
        else:
            obstacle = peer_fallback_reasons(mesh_axis.group.name, mesh_axis.device_type).kernels
            winner, reason = PROCESS_GROUP, obstacle or "the ranks have not timed it together"
        if winner != PROCESS_GROUP:
            collective_of(start).carrier = winner
        note = Note(f"{COLLECTIVE_KINDS[start.target]} in a kernel", reason, collective_of(start).source)
        if winner != KERNELS and note not in program.result.declined:
            program.result.declined.append(note)


def _result_for(tokens: Any, results: list[Result]) -> tuple[str, str]:
    """Comparing a dynamic count adds a guard, so it is compared only where the winner changes."""
    beyond = Result(0, PROCESS_GROUP, f"it was timed up to {results[-1].limit} tokens")
    own = next((result for result in results if traced_size(tokens) <= result.limit), beyond)
    for result, following in itertools.pairwise([*results, beyond]):
        if result.winner != following.winner and tokens <= result.limit:
            break
    return own.winner, own.reason
