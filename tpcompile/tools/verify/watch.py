"""Keeps the graph of full tensors, and this rank's shard of each of its values as the final graphs run."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.api.report import Phase
from tpcompile.backend import compile_graph
from tpcompile.compat import aten, memory_of, write_count
from tpcompile.compiler.ir.node import info, set_info
from tpcompile.compiler.ir.ops import add_parts, join_parts
from tpcompile.compiler.ir.parts import TokenChunks
from tpcompile.compiler.ir.program import arg, is_tensor, value_of
from tpcompile.compiler.runner import PipelineRunner
from tpcompile.compiler.stage import StageEnd
from tpcompile.layout import Axis
from tpcompile.runtime.boundary import TO_SHARDS

UNINITIALIZED = (aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)


class Label(NamedTuple):
    """What a node of a rank's graph holds. It travels in `NodeInfo.labels`."""

    value: int  # its place in the graph of full tensors
    part: int | None = None  # of the tokens


def position_of(node: fx.Node) -> int:
    """In the graph of full tensors."""
    return cast(int, info(node).position)


class Sighting(NamedTuple):
    shard: torch.Tensor
    kernels: tuple[str, ...]  # that made it from the labelled values before it
    phase: Phase
    time: int  # counts the halves that have run


@dataclass
class WatchedCall:
    """One rank's call of one graph, forward and backward. A recomputed value is seen twice."""

    graph: int
    coordinate: dict[Axis, int]
    sizes: dict[Any, int] = field(default_factory=dict)  # of the symbols
    scalars: dict[int, Any] = field(default_factory=dict)  # the inputs that are not tensors, by place
    seen: dict[Label, list[Sighting]] = field(default_factory=dict)


class Watcher:
    def __init__(self) -> None:
        self.time = 0
        self.graphs: list[WatchedGraph] = []
        self.runs: list[WatchedCall] = []

    def backend(self, module: fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
        """The real backend, op by op, with a tap on every labelled node of its final graphs."""
        return compile_graph(module, inputs, options=options | {"codegen": "eager"}, watch=self._watch)

    def _watch(self, runner: PipelineRunner) -> None:
        self.graphs.append(WatchedGraph(self, runner))


class WatchedGraph:
    """`nodes` are the graph after `reshard`: one device's program, in which every value has one layout."""

    def __init__(self, watcher: Watcher, runner: PipelineRunner) -> None:
        runner.observers.append(self._observe)
        self.runner = runner
        self.nodes: list[fx.Node] = []
        self.chunks: dict[int, TokenChunks] = {}  # of the values that are computed in parts
        self._watcher, self._number = watcher, len(watcher.graphs)
        self._awaiting_backward: list[tuple[WatchedCall, set[StorageWeakRef]]] = []
        self._copies: dict[tuple[StorageWeakRef, torch.dtype, int], torch.UntypedStorage] = {}

    def _observe(self, end: StageEnd) -> None:
        if end.has_failed:
            return
        stage, graph = end.name, end.graph
        is_unsharded = stage == "deduplicate" and not self.runner.program.mesh.axes
        if stage == "reshard" or is_unsharded:
            self._keep_nodes(graph)
        if stage == "verify_layouts" or is_unsharded:
            self._label(graph)
        if end.phase and stage == f"transport_{end.phase}":
            self._tap(graph, end.phase)

    def _keep_nodes(self, graph: fx.Graph) -> None:
        self.constants, copies = graph.owning_module, dict[fx.Node, fx.Node]()
        kept = fx.Graph(self.constants)
        for place, node in enumerate(graph.nodes):
            set_info(node, position=place)
            copies[node] = kept.node_copy(node, copies.__getitem__)
        self.nodes = list(copies.values())

    def _label(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            known = info(node)
            is_joinable = known.part is None or known.chunks
            if node.target in (join_parts, add_parts):
                set_info(node, labels=frozenset([Label(position_of(arg(node, 0)[0]))]))
            elif known.position is not None and is_joinable and _is_part_of_a_full_tensor(node):
                set_info(node, labels=frozenset([Label(known.position, known.part)]))
                if known.chunks:
                    self.chunks[known.position] = known.chunks

    def _tap(self, half: fx.Graph, phase: Phase) -> None:
        inputs, output = half.find_nodes(op="placeholder"), half.output_node()
        start = next(node for node in half.nodes if node.op != "placeholder")
        with half.inserting_before(start):
            begin = self._resume if phase == "backward" else self._begin
            run = half.call_function(_as_function(begin, inputs), (inputs,))
        for node in [node for node in half.nodes if info(node).labels]:
            with half.inserting_before(start if node.op == "placeholder" else node.next):
                see = _as_function(self._see, node, tuple(_kernels_behind(node)), phase)
                half.call_function(see, (run, node))
        with half.inserting_before(output):
            half.call_function(_as_function(self._end, phase), (run, output.all_input_nodes))

    def _begin(self, nodes: list[fx.Node], values: list[Any]) -> WatchedCall:
        self._watcher.runs.append(run := WatchedCall(self._number, self.runner.program.mesh.coordinate))
        for node, value in zip(nodes, values, strict=True):
            traced = value_of(node)
            sizes = zip(traced.shape, value.shape, strict=True) if is_tensor(node) else [(traced, value)]
            run.sizes |= {x.node.expr: n for x, n in sizes if isinstance(x, torch.SymInt)}
            if isinstance(value, int | float):
                run.scalars[position_of(node)] = value
        return run

    def _resume(self, nodes: list[fx.Node], values: list[Any]) -> WatchedCall:
        """A graph may be called many times. Backward belongs to the last call that saved its inputs."""
        given = _storages(values)
        return max(reversed(self._awaiting_backward), key=lambda call: len(call[1] & given))[0]

    def _see(
        self, node: fx.Node, kernels: tuple[str, ...], phase: Phase, run: WatchedCall, shard: torch.Tensor
    ) -> None:
        labels = [cast(Label, x) for x in info(node).labels if node.op != "placeholder" or x not in run.seen]
        if node.target in UNINITIALIZED:
            shard.zero_()  # so that ranks can be compared
        if labels:
            sighting = Sighting(self._copy(shard), kernels, phase, self._watcher.time)
            for label in labels:
                run.seen.setdefault(label, []).append(sighting)

    def _end(self, phase: Phase, run: WatchedCall, results: list[Any]) -> None:
        self._copies.clear()
        self._watcher.time += 1
        if phase == "forward":
            self._awaiting_backward.append((run, _storages(results)))

    def _copy(self, x: torch.Tensor) -> torch.Tensor:
        """It may be written to later. Views, such as those of a weight, share one copy."""
        x = x.detach().resolve_conj().resolve_neg()
        key = (StorageWeakRef(x.untyped_storage()), x.dtype, write_count(x))
        if key not in self._copies:
            self._copies[key] = x.untyped_storage().clone()
        return x.new_empty(0).set_(self._copies[key], x.storage_offset(), x.shape, x.stride())


def _as_function(method: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    """FX calls only what has a name of its own."""

    def tap(*values: Any) -> Any:
        return method(*fixed, *values)

    return tap


def _is_part_of_a_full_tensor(node: fx.Node) -> bool:
    """Not a stored shard, nor a result that only its own rank can read, such as attention's seeds."""
    if not is_tensor(node) or value_of(node).layout != torch.strided or node.target is TO_SHARDS:
        return False
    rule = info(arg(node, 0)).rule if node.target is operator.getitem else None
    return rule is None or rule.results[arg(node, 1)].dims is not None


def _kernels_behind(node: fx.Node) -> Iterator[str]:
    stack, visited = [node], {node}
    while stack:
        if kernel := info(node := stack.pop()).kernel:
            yield kernel.name
        else:
            stack += (new := [x for x in node.all_input_nodes if x not in visited and not info(x).labels])
            visited.update(new)


def _storages(values: list[Any]) -> set[StorageWeakRef]:
    return set(filter(None, map(memory_of, values)))
