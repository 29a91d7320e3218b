"""Turns the graph of whole tensors into this rank's graph of shards and functional collectives."""

import functools
import math
import operator
from typing import Any

import torch
from torch import fx

from tpcompile.api.report import Collective
from tpcompile.compat import OpOverload, select_decomp_table
from tpcompile.compiler.ir.program import (
    Program,
    arg,
    constrain,
    is_tensor,
    is_wait,
    mutates,
    phase_of,
    provenance,
    starts_collective,
    storage_of,
    value_of,
)
from tpcompile.compiler.ir.recorder import (
    Recorder,
    copied_like,
    laid_out_like,
    same_place,
    same_strides,
    traced_size,
)
from tpcompile.compiler.ir.stored_layouts import stored_layouts
from tpcompile.compiler.overlap.chunking.rewrite import add_parts, join_parts, take_part
from tpcompile.compiler.sharding.dataflow import reads_only_a_size
from tpcompile.errors import CompilerError
from tpcompile.rules import Call, run_local, shape_of
from tpcompile.rules.random import KEYED_UNIFORM
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS
from tpcompile.runtime.collectives import run_together
from tpcompile.runtime.exchange import run_step
from tpcompile.shards import Rank

from .reshard import move

_GLOBAL_FACTS = ("strategy", "rule", "layout", "reshard_cost", "pinned", "shares_memory", "tensor_meta")


def localize(program: Program) -> None:
    localizer = _Localizer(program)
    for node in program.graph.nodes:
        if node.op != "placeholder":
            localizer.local[node] = localizer.emit(node)
            localizer.check_shape(node)
            localizer.note_layout(node)
        elif "layout" in node.meta:
            localizer.local[node].meta["shard_of"] = localizer.stored.get(node, node.meta["layout"])
    localizer.number_collectives()
    program.module.graph = localizer.graph
    localizer.graph.eliminate_dead_code()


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
            self.local[node] = self._copy(node, self.local.__getitem__)
        self.recorder = Recorder(self.graph, program.fake_mode, select_decomp_table())
        self.rank = Rank(program.mesh.coordinate, self.recorder.sizes.value)
        self.stored = stored_layouts(program.graph)
        self.as_traced: dict[fx.Node, fx.Node] = {}
        self.starts: list[tuple[fx.Node, fx.Node]] = []  # each with its move

    def emit(self, node: fx.Node) -> Any:
        if node.op == "output":
            return self._output(node)
        if node.target is move:
            return self._move(node)
        if node.target in (take_part, join_parts, add_parts):
            return self._rearrange(node)
        if _converts_nothing(node):
            shard, shape = self.local[arg(node, 0)], value_of(node).shape
            return self.recorder.call(lambda x: x.new_zeros(shape), shard, meta=provenance(node))
        if node.target in (FROM_SHARDS, constrain):
            return self.local[arg(node, 0)]
        if node.target is TO_SHARDS:
            return self._stored_shard(node)
        if node.target is operator.getitem and isinstance(parts := self.local[arg(node, 0)], list | tuple):
            return parts[arg(node, 1)]
        if reads_only_a_size(node) and not self._is_unchanged(arg(node, 0)):
            size = value_of(node)
            return size if isinstance(size, int) else self.recorder.sizes.node(size.node.expr)
        if node.meta.get("rule") is None:
            return self._run_whole(node)
        # Random values are always written out, so that Inductor can fuse them.
        needs_rule = node.meta["strategy"].factors.splits or node.target is KEYED_UNIFORM
        if needs_rule or "part" in node.meta or not all(map(self._is_unchanged, node.all_input_nodes)):
            return self._run_by_rule(node)
        return self._copy(node, self.local.__getitem__)

    def check_shape(self, node: fx.Node) -> None:
        if "layout" in node.meta and not self._is_unchanged(node) and node.target is not TO_SHARDS:
            got, want = value_of(self.local[node]).shape, self.rank.shape(node.meta["layout"])
            if list(map(traced_size, got)) != list(map(traced_size, want)) and not self._is_private(node):
                raise CompilerError(f"{node.format_node()} has the local shape {list(got)}, not {want}.")

    def note_layout(self, node: fx.Node) -> None:
        """For those who read the rank's graph. No pass does."""
        if "layout" in node.meta and isinstance(local := self.local[node], fx.Node):
            local.meta.setdefault("shard_of", self.stored.get(node, node.meta["layout"]))
            if "holds" in node.meta:
                local.meta["holds"] = local.meta.get("holds", frozenset()) | node.meta["holds"]

    @staticmethod
    def _is_private(node: fx.Node) -> bool:
        rule = arg(node, 0).meta.get("rule") if node.target is operator.getitem else None
        return rule is not None and rule.results[arg(node, 1)].dims is None

    def _is_unchanged(self, node: fx.Node) -> bool:
        return not is_tensor(node) or value_of(self.local[node]) is value_of(node)

    def _copy(self, node: fx.Node, operand: Any) -> fx.Node:
        copy = self.graph.node_copy(node, operand)
        copy.meta = {key: value for key, value in node.meta.items() if key not in _GLOBAL_FACTS}
        return copy

    def _run_by_rule(self, node: fx.Node) -> Any:
        op: Any = node.target

        def run(args: Any, kwargs: Any) -> Any:
            call = Call(op, tuple(args), dict(kwargs), value_of(node))
            return run_local(call, node.meta["rule"], node.meta["strategy"], self.rank)

        return self.recorder.call(
            run, *fx.map_arg((node.args, node.kwargs), self.local.get), meta=provenance(node)
        )

    def _run_whole(self, node: fx.Node) -> Any:
        """Such an op may depend on its operands' strides, and later ops on its result's."""
        operands = {operand: self._whole_as_traced(operand) for operand in node.all_input_nodes}
        tensors = [operand for operand in operands if is_tensor(operand)]
        as_traced = all(same_strides(value_of(operands[x]), value_of(x)) for x in tensors)
        op: Any = node.target
        can_rerun = isinstance(op, OpOverload) and is_tensor(node) and not mutates(node)
        if as_traced or not can_rerun or "unbacked_bindings" in node.meta:
            return self._copy(node, operands.get)
        arguments = fx.map_arg((node.args, node.kwargs), operands.get)
        return self.recorder.call(lambda args, kwargs: op(*args, **kwargs), *arguments, meta=provenance(node))

    def _whole_as_traced(self, node: fx.Node) -> Any:
        if self._is_unchanged(node):
            return self.local[node]
        if node not in self.as_traced:
            like = value_of(node)
            self.as_traced[node] = self.recorder.call(
                lambda x: laid_out_like(x, like, same_offset=True), self.local[node], meta=provenance(node)
            )
        return self.as_traced[node]

    def _stored_shard(self, node: fx.Node) -> fx.Node:
        """A shard cut from a larger tensor is copied, so that it does not keep all of that alive."""
        operand = arg(node, 0)
        is_cut = operand.target is operator.getitem and arg(operand, 0).target is move
        store = copied_like if is_cut else laid_out_like
        return self.recorder.call(
            lambda x: store(x, value_of(node)), self.local[operand], meta=provenance(node)
        )

    def _rearrange(self, node: fx.Node) -> fx.Node:
        def run(x: Any) -> torch.Tensor:
            if node.target is take_part:
                return node.meta["cut"].take(x, arg(node, 0).meta["layout"], node.meta["part"], self.rank)
            if node.target is join_parts:
                return node.meta["cut"].join(x, node.meta["layout"], self.rank)
            return functools.reduce(torch.add, x)

        return self.recorder.call(run, fx.map_arg(arg(node, 0), self.local.get), meta=provenance(node))

    def _move(self, node: fx.Node) -> Any:
        moves, phase = node.meta["moves"], phase_of(node)

        def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            steps = [run_step(x, each.step, self.rank) for x, each in zip(tensors, moves, strict=True)]
            return run_together(steps, self.program.mesh.groups)

        results = self.recorder.call(run, [self.local[x] for x in arg(node, 0)], meta=provenance(node))
        for new in self.recorder.created:
            # Left to the partitioner, a collective would be cut differently where shards differ in size.
            if starts_collective(new) or is_wait(new):
                new.meta["partitioner_tag"] = f"must_be_in_{phase}"
            if starts_collective(new):
                self.starts.append((new, node))
        for result, each, whole in zip(results, moves, value_of(node), strict=True):
            # With the traced value back in place, the replicated ops after it are simply copied.
            is_whole = each.step.communicates and each.step.target.is_replicated and "part" not in node.meta
            if is_whole and len(moves) == 1 and same_place(value_of(result), whole):
                result.meta["val"] = whole
        return results

    def number_collectives(self) -> None:
        for start, node in sorted(self.starts, key=lambda pair: pair[1].meta["turn"]):
            self._report(start, node)

    def _report(self, start: fx.Node, node: fx.Node) -> None:
        first, *others = node.meta["moves"]
        size = max(
            math.prod(map(traced_size, x.shape)) * x.element_size()
            for x in map(value_of, (start, arg(start, 0)))
        )
        cause = first.cause + (f", in a bucket with {len(others)} more" if others else "")
        collectives = self.program.report.collectives
        start.meta.update(collective=len(collectives), axis=first.step.axis, parts=node.meta.get("parts", 1))
        collectives.append(
            Collective(first.step.kind, phase_of(node), size, first.step.axis.name, first.source, cause)
        )

    def _output(self, node: fx.Node) -> fx.Node:
        """Outputs keep their strides, and share memory only where they did on one device."""
        owners = {
            storage_of(self.local[x]): storage_of(x) for x in self.program.graph.find_nodes(op="placeholder")
        }
        outputs = {}
        for result in node.all_input_nodes:
            local = self._whole_as_traced(result) if result.target is not TO_SHARDS else self.local[result]
            memory, traced = storage_of(local), storage_of(result)
            if memory and owners.setdefault(memory, traced) != traced:
                local = self.recorder.call(lambda x: copied_like(x, x), local, meta=provenance(result))
            outputs[result] = local
        return self._copy(node, outputs.get)
