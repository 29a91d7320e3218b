"""Which inputs of Dynamo's graph are alike on the ranks, and how a call's dynamic sizes are read off them."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor

from tpcompile.compat import FloorDiv, Max, interpret_size
from tpcompile.compat.checks import is_python_number, source_of
from tpcompile.compat.sizes import float_in
from tpcompile.layout import Size
from tpcompile.layout.sizes import SlotRows
from tpcompile.model.consistency.tensors import placements_of
from tpcompile.rules import shape_of
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS
from tpcompile.runtime.consistency.facts import Fact, tensor_text

from ...ir.dynamo_graph import all_nodes, example_of
from ...ir.plan import CollectiveSchedule
from ...ir.source import module_path
from .operations import FloatCode, behind, float_code, is_number, upstream

Ranks = frozenset[int]
_OF_THIS_PROCESS = re.compile(r"_\d{6,}(_c\d+)?")  # Dynamo names some globals by their address


class GraphInput(NamedTuple):
    position: int
    node: fx.Node
    value: Any  # as it was traced, before the backend changed the graph
    name: str
    is_python_number: bool


def inputs_of(module: fx.GraphModule) -> list[GraphInput]:
    """The tensor inputs, in the order of their first uses."""
    positions = {node: i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    users = (node for node in module.graph.nodes if not is_number(node) or node.target == "item")
    used = dict.fromkeys(x for node in users for x in node.all_input_nodes if x in positions)
    return [
        GraphInput(positions[x], x, example_of(x), _name(source_of(x)), is_python_number(x))
        for x in used
        if isinstance(example_of(x), torch.Tensor)
    ]


def _name(source: str) -> str:
    path = re.sub(r"^args\.(\d+)", r"args[\1]", module_path(_OF_THIS_PROCESS.sub("", source)))
    return ".".join(part for part in path.split(".") if part not in ("_parameters", "_buffers"))


def replicated_inputs(module: fx.GraphModule, schedule: CollectiveSchedule, ranks: Ranks) -> set[fx.Node]:
    """Nodes that include all the plain inputs which are meant to be equal on these ranks."""
    if schedule.is_adopted:
        return _behind_replicas(module, ranks)
    replicated = behind(module, schedule.origins)
    if schedule.has_own_collectives:
        return replicated

    def reads_shards(node: fx.Node) -> bool:  # as the ops inside a KV cache do
        takes_shard = node.op != "output" and any(x.target is TO_SHARDS for x in node.all_input_nodes)
        return takes_shard or node.target is FROM_SHARDS or isinstance(example_of(node), DTensor)

    shards = upstream(module.graph, reads_shards, lambda node: node.target is not TO_SHARDS)
    return replicated | set(module.graph.find_nodes(op="placeholder")) - shards


def rank_local_nodes(module: fx.GraphModule) -> set[fx.Node]:
    """The nodes that are computed from a plain shard, as a KV cache's are, and so differ between ranks."""
    found: set[fx.Node] = set()
    for node in module.graph.nodes:
        passes = node.target is not FROM_SHARDS and not is_number(node)
        if node.target is TO_SHARDS or (passes and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _behind_replicas(module: fx.GraphModule, ranks: Ranks) -> set[fx.Node]:
    """In one rank's code a plain tensor may be a shard, unless the model goes on to call it replicated."""
    homes = (str(getattr(node.target, "__module__", "")) for node in all_nodes(module))
    if any("c10d" in home or "functional_collectives" in home for home in homes):
        return set()

    def is_replica(node: fx.Node) -> bool:
        if not isinstance(x := example_of(node), DTensor) or not node.all_input_nodes:
            return False
        is_made = not any(isinstance(example_of(operand), DTensor) for operand in node.all_input_nodes)
        return is_made and ranks in placements_of(x) and all(p.is_replicate() for p in x.placements)

    return upstream(
        module.graph, is_replica, lambda node: is_replica(node) or not isinstance(example_of(node), DTensor)
    )


def input_facts(inputs: Iterable[GraphInput], has_backward: bool) -> dict[fx.Node, Fact]:
    """Ranks may hold their data under different names, and must use the same parameters."""
    facts, count = {}, 0
    for _, node, x, name, _ in (each for each in inputs if not each.is_python_number):
        traits = [str(list(x.placements))] if isinstance(x, DTensor) else []
        if has_backward and x.requires_grad != isinstance(x, nn.Parameter):  # only the unusual is named
            traits.append("with a gradient" if x.requires_grad else "with no gradient")
        text = " ".join([tensor_text(x.dtype, x.ndim), *traits])
        if isinstance(x, nn.Parameter):
            facts[node] = Fact("the parameters", name, text, shape_of(x))
        else:
            count += 1
            facts[node] = Fact("the inputs", f"input {count}", text, shape_of(x), name)
    return facts


def size_reader(values: Sequence[Any], sizes: Sequence[Size]) -> Callable[[Sequence[Any]], Sequence[int]]:
    """Computes `sizes` from a call's arguments, traced as `values`. A size that depends on data is -1."""
    if not sizes:
        return lambda arguments: ()
    graph = fx.Graph()
    arguments: Any = fx.Proxy(graph.placeholder("arguments"), fx.proxy.GraphAppendingTracer(graph))
    symbols: dict[sympy.Expr, Any] = {}
    formulas = list(map(sympy.sympify, sizes))
    for i, x in sorted(enumerate(values), key=lambda pair: isinstance(pair[1], torch.Tensor)):
        if isinstance(x, torch.SymInt):
            symbols.setdefault(x.node.expr, arguments[i])
        if (number := float_in(x)) is not None and any(number.node.expr in n.free_symbols for n in formulas):
            symbols[number.node.expr] = arguments[i].item()
        for dim, size in enumerate(shape_of(x) if isinstance(x, torch.Tensor) else ()):
            if not isinstance(size, int) and size not in symbols:
                symbols[size] = arguments[i].shape[dim]

    def computed(size: Any) -> Any:
        if not size.free_symbols <= symbols.keys():
            return -1
        if isinstance(size, FloatCode):
            free = list(size.free_symbols)
            return graph.call_function(_float_reader(size, free), tuple(symbols[x].node for x in free))
        size = size.replace(SlotRows, lambda rows, slots: Max(2, FloorDiv(rows + slots - 1, slots)))
        return interpret_size(size, symbols).node

    graph.output(tuple(map(computed, sizes)))
    return fx.GraphModule(nn.Module(), graph).forward


def _float_reader(code: FloatCode, symbols: Sequence[sympy.Symbol]) -> Callable[..., int]:
    """By sympy, since torch's interpreter of sizes lacks functions such as `log`."""

    @functools.lru_cache(maxsize=1024)
    def read(*values: float) -> int:
        known = dict(zip(symbols, map(sympy.sympify, values), strict=True))
        return float_code(float(code.args[0].xreplace(known)))

    return lambda *values: read(*values)  # FX takes only a plain function
