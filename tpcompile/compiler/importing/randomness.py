"""Makes random values the same on every rank, however the ranks were seeded.

Every rank draws, so that generators which agree stay in step, and all use the first rank's draw.
"""

import functools
import math

import torch
from torch import fx

from tpcompile.api.report import Note
from tpcompile.compat import ATTENTION_OPS, OpOverload, aten
from tpcompile.rules.random import KEY_WORDS, WORD, keyed_uniform
from tpcompile.runtime.annotation import Annotation, AxisShard, text_of
from tpcompile.runtime.boundary import from_shards

from ..ir.node import replace_node
from ..ir.program import (
    Program,
    arg,
    has_data_dependent_size,
    is_tensor,
    nodes_inside,
    phase_of,
    provenance,
    results_of,
    value_of,
)
from ..ir.recorder import Recorder, laid_out_like
from ..ir.source import source_line


def note_randomness(program: Program) -> None:
    program.result.is_random = any(map(is_random, program.graph.nodes))


def share_randomness(program: Program) -> None:
    graph = program.graph
    recorder = Recorder(graph, program.fake_mode)
    uniform: dict[str, list[fx.Node]] = {}
    for node in [node for node in graph.nodes if is_random(node)]:
        if node.target is aten.rand.default and _can_share(program, node):
            uniform.setdefault(phase_of(node), []).append(node)
        else:
            for result in [node] if is_tensor(node) else results_of(node).values():
                _broadcast(program, recorder, node, result)
    for nodes in uniform.values():
        _draw_from_shared_keys(program, recorder, nodes)


def is_random(node: fx.Node) -> bool:
    """Also a higher-order op with a draw in its body."""
    return any(map(_is_draw, (node, *nodes_inside(node))))


def _is_draw(node: fx.Node) -> bool:
    seeded = isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags
    return seeded and node.target not in ATTENTION_OPS and node.target not in ATTENTION_OPS.values()


def _can_share(program: Program, node: fx.Node) -> bool:
    value = value_of(node)
    return value.device.type == program.mesh.device_type and not has_data_dependent_size(value)


def _from_first_rank(program: Program, x: torch.Tensor) -> torch.Tensor:
    axes = tuple(program.mesh.axes.values())
    ranks = math.prod(len(each.ranks) for each in axes)
    stacked = Annotation(axes, tuple(AxisShard(axis, 0) for axis in range(len(axes))), ((0, ranks),))
    return from_shards(x.unsqueeze(0), text_of(stacked))[0]


def _draw_from_shared_keys(program: Program, recorder: Recorder, nodes: list[fx.Node]) -> None:
    """Each `rand` becomes a hash of a key and the global index. One all-gather shares all the keys."""
    device = value_of(nodes[0]).device

    def draw_keys() -> torch.Tensor:
        return _from_first_rank(program, torch.randint(0, WORD, (len(nodes), KEY_WORDS), device=device))

    def draw(number: int, dtype: torch.dtype, keys: torch.Tensor, size: list[int]) -> torch.Tensor:
        return keyed_uniform(keys[number], size, dtype)

    with program.graph.inserting_before(nodes[0]):
        keys = recorder.call(draw_keys, meta=provenance(nodes[0], recomputable=False))
    for number, node in enumerate(nodes):
        emit = functools.partial(draw, number, value_of(node).dtype)
        replace_node(node, recorder.insert(node, emit, keys, arg(node, 0)))
        program.graph.erase_node(node)


def _broadcast(program: Program, recorder: Recorder, op: fx.Node, result: fx.Node) -> None:
    """A draw that cannot be sent, as on the host, is equal, as each call syncs the generators."""
    if not is_tensor(result) or not _can_share(program, result):
        return
    users, meta = list(result.users), provenance(op, recomputable=False)
    with program.graph.inserting_before(result.next):
        shared = recorder.call(lambda x: laid_out_like(_from_first_rank(program, x), x), result, meta=meta)
    for user in users:
        user.replace_input_with(result, shared)
    reason = "drawn in full, and sent from the first rank"
    program.result.fallbacks.append(Note(str(op.target), reason, source_line(op)))
