"""Takes DTensor's and `torch.distributed`'s bookkeeping out from around the collectives."""

import operator

import torch
from torch import fx

from tpcompile.compat import aten
from tpcompile.rules import shape_of

from ...ir.node import info, replace_node, set_info
from ...ir.program import Program, arg, call_of, is_wait, mutates, phase_of, starts_collective, value_of
from ...ir.recorder import Recorder, same_place
from ..canonicalize import deduplicate
from .groups import adopted, replace_collective


def tidy(program: Program) -> None:
    for node in program.graph.nodes:
        if (same := _same_tensor(node)) is not None:
            replace_node(node, same, (user for user in node.users if _only_reads(node, user)))
    deduplicate(program)
    if _drop_repeats(program):
        deduplicate(program)
    graph = program.graph
    recorder = Recorder(graph, program.fake_mode)
    for node in list(graph.nodes):
        if is_wait(node):
            _drop_second_wait(node)
        elif node.target is aten.cat.default:
            _as_permutation(recorder, node)
    graph.eliminate_dead_code()


def _same_tensor(node: fx.Node) -> fx.Node | None:
    if node.target not in (aten.view.default, aten.alias.default, aten.copy.default):
        return None
    operand = arg(node, node.target is aten.copy.default)
    new, old = value_of(node), value_of(operand)
    if node.target is aten.copy.default and not (isinstance(operand, fx.Node) and is_wait(operand)):
        return None  # only an in-place collective's copy can go, since nothing else holds its source
    is_alike = (shape_of(new), new.dtype, new.device) == (shape_of(old), old.dtype, old.device)
    return operand if is_alike and same_place(new, old) else None


def _only_reads(node: fx.Node, user: fx.Node) -> bool:
    return user.op != "output" and not (mutates(user) and arg(user, 0) is node)


def _drop_repeats(program: Program) -> bool:
    """Merges equal collectives, as where q, k and v each gather the same input.

    Those of constants stay apart: two that send equal constants from this rank may not from another.
    """
    variables: set[fx.Node] = set()
    for node in program.graph.nodes:
        if node.op == "placeholder" or not variables.isdisjoint(node.all_input_nodes):
            variables.update([node] if isinstance(value_of(node), torch.Tensor | list | tuple) else [])
    firsts: dict[object, fx.Node] = {}
    starts = [start for start in adopted(program) if start in variables]
    for start in starts:
        first = firsts.setdefault((start.target, start.args, phase_of(start)), start)
        if first is not start:
            set_info(first, merged_count=info(first).merged_count + 1)
            replace_collective(start, min(first.users))
    return len(firsts) < len(starts)


def _drop_second_wait(wait: fx.Node) -> None:
    awaited = arg(wait, 0)
    first = awaited if is_wait(awaited) else min(filter(is_wait, awaited.users))
    if first is not wait and phase_of(first) in ("forward", phase_of(wait)):
        replace_node(wait, first)
        wait.graph.erase_node(wait)


def _as_permutation(recorder: Recorder, cat: fx.Node) -> None:
    """`cat(x.chunk(n, a), b)` is how a collective gets at a dimension other than the first.

    As views and one copy, it lets sums, token parts and fusions see through it.
    """
    pieces = arg(cat, 0)
    if any(piece.target is not operator.getitem for piece in pieces):
        return
    split, count = arg(pieces[0], 0), len(pieces)
    if split.target not in (aten.split.Tensor, aten.split_with_sizes.default):
        return
    if [piece.args for piece in pieces] != [(split, i) for i in range(len(value_of(split)))]:
        return
    split_dim, cat_dim, piece = call_of(split).dim(), call_of(cat).dim(), value_of(pieces[0])

    def permuted(x: torch.Tensor) -> torch.Tensor:
        stacked = x.unflatten(split_dim, (count, piece.shape[split_dim])).movedim(split_dim, cat_dim)
        return stacked.reshape(value_of(cat).shape)

    if split_dim != cat_dim and len(set(map(shape_of, value_of(split)))) == 1 and _is_internal(cat):
        recorder.rewrite(cat, permuted, arg(split, 0))


def _is_internal(cat: fx.Node) -> bool:
    """The views may share memory with their operand, where `cat` did not."""
    source = arg(arg(arg(cat, 0)[0], 0), 0)
    return is_wait(source) or all(map(starts_collective, cat.users))
