"""The state that the passes share, and helpers for reading FX nodes."""

import heapq
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.api.options import Options
from tpcompile.api.report import Phase
from tpcompile.compat import FakeTensorMode, OpOverload, collectives, memory_of, schema_of
from tpcompile.experts.routing import ALL_TO_ALL_ROWS
from tpcompile.layout import Axis, Layout
from tpcompile.rules import Call, shape_of
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS
from tpcompile.runtime.mesh import Mesh

from .node import info
from .result import CompileResult


@dataclass(frozen=True)
class DTensorInfo:
    """What is known of the DTensors in Dynamo's graph. AOTAutograd's graph has only their shards."""

    axes: Mapping[str, str] = field(default_factory=dict)  # mesh axis names, by process group name
    ranks_are_alike: bool = False  # all shards are known to be equally large


@dataclass
class Program:
    """AOTAutograd's joint graph, and what the passes have found so far."""

    module: fx.GraphModule
    options: Options
    result: CompileResult
    fake_mode: FakeTensorMode
    dtensors: DTensorInfo = field(default_factory=DTensorInfo)
    # Gives the `cost.Machine` to compile for, if that is not the one that runs the compile.
    machine_override: Callable[[Mesh], Any] | None = None
    is_adopted: bool = False  # the graph was traced as one rank's, with the collectives in it
    mesh: Mesh = field(default_factory=Mesh)
    batch_axes: tuple[Axis, ...] = ()  # whose role is to split the batch, in the order of their mesh
    context_axes: tuple[Axis, ...] = ()  # and the sequence
    sequence_axes: set[Axis] = field(default_factory=set)  # that use sequence parallelism
    data_axes: frozenset[Axis] = frozenset()  # along which weights travel, and activations stay in place
    has_causal_queries: bool = False  # under a causal mask, some attention runs on each rank's own queries
    peer_axes: set[Axis] = field(default_factory=set)  # whose collectives use the CPU's shared memory
    kernel_axes: set[Axis] = field(default_factory=set)  # whose collectives may run inside Triton kernels
    bucket_bytes: int = 0  # of the weights that are gathered together
    is_chunked: bool = False  # the tokens are cut into parts

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def token_axes(self) -> tuple[Axis, ...]:
        """Those along which each rank runs the whole model, on its own tokens."""
        return (*self.batch_axes, *self.context_axes)

    @property
    def has_backward(self) -> bool:
        return any(phase_of(node) == "backward" for node in self.graph.find_nodes(op="placeholder"))

    def tensor_axes(self) -> set[Axis]:
        """Those that split a weight, and no tokens."""
        stored = self.graph.find_nodes(op="call_function", target=FROM_SHARDS)
        weights = (node for node in stored if annotation_of(arg(node, 1)).kind == "weight")
        layouts = (self.annotated_layout(arg(node, 1), value_of(node)) for node in weights)
        return {axis for layout in layouts for axis in layout.axes}.difference(self.token_axes)

    def annotated_layout(self, text: str, full: torch.Tensor) -> Layout:
        annotation = annotation_of(text)
        return annotation.layout(shape_of(full), self.mesh.adopt(annotation.mesh))


class Half(NamedTuple):
    """The forward or the backward graph, after PyTorch's partitioner has cut the joint graph."""

    program: Program
    module: fx.GraphModule
    phase: Phase

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph


def arg(node: fx.Node, number: int) -> Any:
    """`node.args[number]`, without FX's union of every type that an argument can have."""
    return node.args[number]


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def nodes_in(*arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def tensor_operands(node: fx.Node) -> list[fx.Node]:
    """In the order of `Call.operands`, repeats included."""
    return [operand for operand in nodes_in(node.args, node.kwargs) if is_tensor(operand)]


def call_of(node: fx.Node) -> Call:
    assert isinstance(node.target, OpOverload)
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    return Call(node.target, tuple(args), dict(kwargs), value_of(node))


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The nodes and constants that an op is called with, by their names in its schema."""
    assert isinstance(node.target, OpOverload)
    return Call(node.target, node.args, dict(node.kwargs)).named


def results_of(node: fx.Node) -> dict[int, fx.Node]:
    """The nodes that pick out the results of an op with several."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}  # type: ignore[misc]


def phase_of(node: fx.Node) -> Phase:
    is_backward = node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
    return "backward" if is_backward else "forward"


def region_of(node: fx.Node) -> tuple[Phase, int | None]:
    """Nodes of different phases or checkpoints must not be merged."""
    return phase_of(node), node.meta.get("ac_graph_id")


def storage_of(node: Any) -> StorageWeakRef | None:
    return memory_of(value_of(node))


def has_data_dependent_size(tensor: Any) -> bool:
    sizes = tensor.shape if isinstance(tensor, torch.Tensor) else ()
    return any(not isinstance(size, int) and free_unbacked_symbols(size) for size in sizes)


def name_of(op: object) -> str:
    """`mm` for `aten.mm.default`, and empty for what is no op or function."""
    return getattr(op, "__name__", "").partition(".")[0]


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def draws_randomly(node: fx.Node) -> bool:
    seeded = isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags
    return seeded and bool(named_arguments(node).get("dropout_p", True))


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def is_wait(node: fx.Node) -> bool:
    return node.target is collectives.wait_tensor.default


def starts_collective(node: fx.Node) -> bool:
    is_start = getattr(node.target, "namespace", None) == collectives.name or node.target is ALL_TO_ALL_ROWS
    return is_start and any(map(is_wait, node.users))


def nodes_inside(node: fx.Node) -> Iterator[fx.Node]:
    """Those in the bodies of a higher-order op, such as the branches of `cond`, at any depth."""
    if getattr(node.target, "namespace", None) == "higher_order":
        for attribute in (x for x in node.all_input_nodes if x.op == "get_attr"):
            body = operator.attrgetter(str(attribute.target))(node.graph.owning_module)
            for inner in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
                yield inner
                yield from nodes_inside(inner)


def is_foreign_collective(node: fx.Node) -> bool:
    """One that the model calls itself and that no pass has taken over, or an op whose body has one."""
    return is_foreign_call(node) or any(map(is_foreign_call, nodes_inside(node)))


def is_foreign_call(node: fx.Node) -> bool:
    if getattr(node.target, "namespace", None) not in _COMMUNICATING or info(node).collective:
        return False
    return bool(tensor_operands(node)) and "group_name" in named_arguments(node)


_COMMUNICATING = (collectives.name, "_c10d_functional_autograd", "_dtensor", "symm_mem")

# What describes where a node came from, as opposed to what it computes.
_PROVENANCE = (
    "stack_trace", "nn_module_stack", "source_fn_stack", "fwd_nn_module_stack", "fwd_source_fn_stack",
    "original_aten", "from_node", "seq_nr", "custom", "partitioner_tag",
)  # fmt: skip
_CHECKPOINTING = ("recompute", "ac_graph_id")


def provenance(node: fx.Node, recomputable: bool = True) -> dict[str, Any]:
    keys = _PROVENANCE + _CHECKPOINTING if recomputable else _PROVENANCE
    return {key: node.meta[key] for key in keys if key in node.meta}


def insert_before(
    anchor: fx.Node, target: Any, args: tuple[Any, ...], value: Any, like: fx.Node | None = None
) -> fx.Node:
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(target, args)
    node.meta.update(provenance(like or anchor), val=value)
    return node


def erase_with_users(node: fx.Node) -> None:
    """For ops that count as side effects, such as waits, which dead-code elimination keeps."""
    while node.users:
        erase_with_users(next(iter(node.users)))
    node.graph.erase_node(node)


def restore_order(graph: fx.Graph) -> None:
    """A stable topological sort: a node moves down only until all its operands precede it."""
    nodes = list(graph.nodes)
    position = {node: i for i, node in enumerate(nodes)}
    missing = {node: len(node.all_input_nodes) for node in nodes}
    ready = [i for i, node in enumerate(nodes) if not missing[node]]
    output = nodes[-1]
    while ready:
        node = nodes[heapq.heappop(ready)]
        if node is not output:
            output.prepend(node)
        for user in node.users:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, position[user])
