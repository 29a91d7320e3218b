"""Turns the graph of full tensors into this rank's graph of shards and functional collectives."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tpcompile.compat import OpOverload, aten
from tpcompile.errors import CompilerError
from tpcompile.rules import Call, run_local, shape_of
from tpcompile.rules.random import KEYED_UNIFORM
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS
from tpcompile.runtime.collectives import run_together
from tpcompile.runtime.exchange import run_step
from tpcompile.shards import Rank

from ..ir.node import carry_info, copy_as_local, info, layout_of, set_info, strategy_of
from ..ir.ops import add_parts, constrain, join_parts, move, own_tokens, take_part
from ..ir.plan import PlannedCollective
from ..ir.program import (
    Program,
    arg,
    is_tensor,
    is_view,
    is_wait,
    mutates,
    phase_of,
    provenance,
    starts_collective,
    storage_of,
    value_of,
)
from ..ir.recorder import (
    Recorder,
    copied_like,
    laid_out_like,
    same_place,
    same_strides,
    traced_bytes,
    traced_size,
)
from ..ir.stored_layouts import stored_layouts
from ..ir.turns import turns_of
from ..sharding.dataflow import reads_only_a_size
from .expert_code import run_expert_op, run_routed_move
from .partitioning import kept_copy


def localize(program: Program) -> None:
    localizer = _Localizer(program)
    for node in program.graph.nodes:
        if node.op != "placeholder":
            localizer.local[node] = localizer.emit(node)
            localizer.check_shape(node)
        localizer.note_layout(node)
    localizer.plan_collectives()
    _fold_padded_zeros(localizer.recorder)
    program.module.graph = localizer.graph
    localizer.graph.eliminate_dead_code()


def _fold_padded_zeros(recorder: Recorder) -> None:
    """A sharded `scatter` pads its operand. Inductor fuses the loss's one-hot only if that stays a `full`."""
    for pad in recorder.graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        is_of_zeros = arg(pad, 0).target is aten.full.default and arg(arg(pad, 0), 1) == 0
        if is_of_zeros and not any(pad.args[2:]) and any(x.target is aten.scatter.value for x in pad.users):
            like = value_of(pad)
            recorder.rewrite(
                pad, functools.partial(torch.full, like.shape, 0, dtype=like.dtype, device=like.device)
            )


def _converts_nothing(node: fx.Node) -> bool:
    """No layout splits a tensor without elements, but its shards still differ from it in shape."""
    if node.target not in (FROM_SHARDS, TO_SHARDS):
        return False
    return 0 in shape_of(value_of(node if node.target is FROM_SHARDS else arg(node, 0)))


class _Localizer:
    def __init__(self, program: Program) -> None:
        self.program, self.graph = program, fx.Graph()
        self.local: dict[fx.Node, Any] = {}
        for node in program.graph.find_nodes(op="placeholder"):
            self.local[node] = copy_as_local(self.graph, node, self.local.__getitem__)
        self.recorder = Recorder(self.graph, program.fake_mode)
        self.rank = Rank(program.mesh.coordinate, self.recorder.sizes.value)
        self.stored = stored_layouts(program.graph)
        self.as_traced: dict[fx.Node, fx.Node] = {}
        self.starts: dict[fx.Node, fx.Node] = {}  # by their moves

    def emit(self, node: fx.Node) -> Any:
        if node.op == "output":
            return self._output(node)
        if node.target is move:
            return self._move(node)
        if node.target in (take_part, join_parts, add_parts):
            return self._rearrange(node)
        if _converts_nothing(node):
            shard, shape = self.local[arg(node, 0)], value_of(node).shape
            return self._record(node, lambda x: x.new_zeros(shape), shard)
        if node.target in (FROM_SHARDS, constrain):
            return self.local[arg(node, 0)]
        if node.target is own_tokens:
            copy = self._record(node, lambda x: kept_copy(x.contiguous()), self.local[arg(node, 0)])
            copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            return copy
        if node.target is TO_SHARDS:
            return self._stored_shard(node)
        if node.target is operator.getitem and isinstance(parts := self.local[arg(node, 0)], list | tuple):
            return parts[arg(node, 1)]
        if reads_only_a_size(node) and not self._is_unchanged(arg(node, 0)):
            size = value_of(node)
            return size if isinstance(size, int) else self.recorder.sizes.node(size.node.expr)
        if info(node).is_expert_op:
            run = functools.partial(run_expert_op, node, self.rank)
            return self._record(node, run, *fx.map_arg((node.args, node.kwargs), self.local.get))
        if info(node).rule is None:
            return self._run_on_full_tensors(node)
        # Random values are always written out, so that Inductor can fuse them.
        needs_rule = strategy_of(node).factors.splits or node.target is KEYED_UNIFORM
        reads_shards = not all(map(self._is_unchanged, node.all_input_nodes))
        if needs_rule or reads_shards or info(node).part is not None:
            return self._run_by_rule(node)
        return copy_as_local(self.graph, node, self.local.__getitem__)

    def _record(self, node: fx.Node, function: Callable[..., Any], *args: Any) -> Any:
        return self.recorder.call(function, *args, meta=provenance(node))

    def check_shape(self, node: fx.Node) -> None:
        is_laid_out = info(node).layout is not None and not info(node).is_private
        if is_laid_out and not self._is_unchanged(node) and node.target is not TO_SHARDS:
            got, want = value_of(self.local[node]).shape, self.rank.shape(layout_of(node))
            if list(map(traced_size, got)) != list(map(traced_size, want)) and not self._is_rank_local(node):
                raise CompilerError(f"{node.format_node()} has the local shape {list(got)}, not {want}.")

    def note_layout(self, node: fx.Node) -> None:
        layout, local = None if info(node).is_private else info(node).layout, self.local[node]
        if layout is not None and isinstance(local, fx.Node):
            carry_info(node, local)
            set_info(local, shard_of=info(local).shard_of or self.stored.get(node, layout))

    @staticmethod
    def _is_rank_local(node: fx.Node) -> bool:
        rule = info(arg(node, 0)).rule if node.target is operator.getitem else None
        return rule is not None and rule.results[arg(node, 1)].dims is None

    def _is_unchanged(self, node: fx.Node) -> bool:
        return not is_tensor(node) or value_of(self.local[node]) is value_of(node)

    def _run_by_rule(self, node: fx.Node) -> Any:
        op: Any = node.target
        rule = info(node).rule
        assert rule is not None

        def run(args: Any, kwargs: Any) -> Any:
            call = Call(op, tuple(args), dict(kwargs), value_of(node))
            return run_local(call, rule, strategy_of(node), self.rank)

        return self._record(node, run, *fx.map_arg((node.args, node.kwargs), self.local.get))

    def _run_on_full_tensors(self, node: fx.Node) -> Any:
        """An op with no rule may depend on its operands' strides, and later ops on its result's."""
        operands = {operand: self._with_traced_strides(operand) for operand in node.all_input_nodes}
        tensors = [operand for operand in operands if is_tensor(operand)]
        as_traced = all(same_strides(value_of(operands[x]), value_of(x)) for x in tensors)
        op: Any = node.target
        can_rerun = isinstance(op, OpOverload) and is_tensor(node) and not mutates(node)
        if as_traced or not can_rerun or "unbacked_bindings" in node.meta:
            return copy_as_local(self.graph, node, operands.get)
        arguments = fx.map_arg((node.args, node.kwargs), operands.get)
        return self._record(node, lambda args, kwargs: op(*args, **kwargs), *arguments)

    def _with_traced_strides(self, node: fx.Node) -> Any:
        if self._is_unchanged(node):
            return self.local[node]
        if node not in self.as_traced:
            as_traced = functools.partial(laid_out_like, like=value_of(node), same_offset=True)
            self.as_traced[node] = self._record(node, as_traced, self.local[node])
        return self.as_traced[node]

    def _stored_shard(self, node: fx.Node) -> fx.Node:
        """A shard sliced from a larger tensor is copied, so that it does not keep all of that alive."""
        operand = base = arg(node, 0)
        while is_view(base):
            base = arg(base, 0)
        is_sliced = base.target is operator.getitem and arg(base, 0).target is move
        store = copied_like if is_sliced else laid_out_like
        return self._record(node, lambda x: store(x, value_of(node)), self.local[operand])

    def _rearrange(self, node: fx.Node) -> fx.Node:
        chunks, part = info(node).chunks, info(node).part

        def run(x: Any) -> torch.Tensor:
            if node.target is add_parts:
                return functools.reduce(torch.add, x)
            assert chunks is not None
            if node.target is join_parts:
                return chunks.join(x, layout_of(node), self.rank)
            assert part is not None
            return chunks.take(x, layout_of(arg(node, 0)), part, self.rank)

        return self._record(node, run, fx.map_arg(arg(node, 0), self.local.get))

    def _move(self, node: fx.Node) -> Any:
        moves, phase = info(node).moves, phase_of(node)
        route: Any = node.kwargs.get("route")

        def run(tensors: list[torch.Tensor], route: Any) -> list[Any]:
            if moves[0].routing:
                group = self.program.mesh.groups[moves[0].axis]
                return [run_routed_move(node, self.rank, group, tensors[0], route)]
            steps = [run_step(x, each.step, self.rank) for x, each in zip(tensors, moves, strict=True)]
            return run_together(steps, self.program.mesh.groups)

        results = self._record(node, run, [self.local[x] for x in arg(node, 0)], self.local.get(route))
        for new in self.recorder.created:
            # Left to the partitioner, a collective could land in different halves on different ranks.
            if starts_collective(new) or is_wait(new):
                new.meta["partitioner_tag"] = f"must_be_in_{phase}"
                new.meta.pop("recompute", None)
            if starts_collective(new):
                self.starts[node] = new
        for result, each, full in zip(results, moves, value_of(node), strict=True):
            # With the traced value back in place, the replicated ops after it are simply copied.
            is_full = each.step.communicates and each.step.target.is_replicated and info(node).part is None
            if is_full and len(moves) == 1 and same_place(value_of(result), full):
                result.meta["val"] = full
        return results

    def plan_collectives(self) -> None:
        for number, turn in enumerate(x for x in turns_of(self.program.graph) if x.node in self.starts):
            node, start = turn.node, self.starts[turn.node]
            first, *others = info(node).moves
            cause = first.cause + (f", in a bucket with {len(others)} more" if others else "")
            planned = PlannedCollective(
                number=number,
                kind=first.step.kind,
                phase=turn.phase,
                axis=first.axis,
                group=self.program.mesh.groups[first.axis].name,
                bytes=max(traced_bytes(value_of(x)) for x in (start, arg(start, 0))),
                source=first.source,
                cause=cause + (", again, so that it need not be kept" if turn.is_repeat else ""),
                parts=info(node).parts,
                is_weight=first.cargo == "weight",
                is_routed=first.routing is not None,
            )
            self.program.result.plan.collectives.append(planned)
            if turn.is_repeat:
                set_info(start, repeat=planned)
            else:
                set_info(start, collective=planned)

    def _output(self, node: fx.Node) -> fx.Node:
        """Outputs keep their strides, and share memory only where they did on one device."""
        inputs = self.program.graph.find_nodes(op="placeholder")
        owners = {storage_of(self.local[x]): storage_of(x) for x in inputs}
        outputs = {}
        for result in node.all_input_nodes:
            local = self.local[result] if result.target is TO_SHARDS else self._with_traced_strides(result)
            memory, traced = storage_of(local), storage_of(result)
            if memory and owners.setdefault(memory, traced) != traced:
                local = self._record(result, lambda x: copied_like(x, x), local)
            outputs[result] = local
        return copy_as_local(self.graph, node, outputs.get)
