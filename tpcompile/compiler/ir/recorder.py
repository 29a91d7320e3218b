"""Records plain torch code as graph nodes, so that a pass is written as the code that it emits."""

import math
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings, statically_known_true
from torch.fx.node import map_aggregate

from tpcompile import compat
from tpcompile.compat import FakeTensorMode, FloorDiv, Max, TorchDispatchMode, interpret_size, schema_of
from tpcompile.compat.sizes import expected_size
from tpcompile.errors import CompilerError
from tpcompile.layout import Size
from tpcompile.layout.sizes import SlotRows

from .node import replace_node
from .program import has_data_dependent_size, provenance, value_of

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Recorder(TorchDispatchMode):
    """Adds nodes at `graph`'s insertion point. Far quicker than `make_fx` for many small pieces."""

    def __init__(self, graph: fx.Graph, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.graph, self.fake_mode, self.sizes = graph, fake_mode, Sizes(graph)
        self.decompositions = compat.select_decomp_table()
        self.created: list[fx.Node] = []
        self._nodes: dict[int, fx.Node] = {}
        self._meta: Mapping[str, Any] = {}

    def call(self, function: Callable[..., Any], *args: Any, meta: Mapping[str, Any]) -> Any:
        """Runs `function` on the values of the nodes in `args`, and returns its tensors as nodes."""
        self._nodes, self._meta, self.created = {}, meta, []
        values = fx.map_arg(args, self._bind)
        with compat.on_fake_tensors(self.fake_mode), self:
            result = function(*values)
        return map_aggregate(result, self._argument)

    def insert(
        self, before: fx.Node, function: Callable[..., Any], *args: Any, like: fx.Node | None = None
    ) -> Any:
        """`call`, just before `before`. The new nodes have the provenance of `like`, or else of `before`."""
        with self.graph.inserting_before(before):
            return self.call(function, *args, meta=provenance(like or before))

    def rewrite(self, node: fx.Node, function: Callable[..., torch.Tensor], *args: Any) -> None:
        """Replaces `node` with `function` of `args`, in the same memory order."""
        like = value_of(node)
        replace_node(node, self.insert(node, lambda *values: laid_out_like(function(*values), like), *args))

    def _bind(self, node: fx.Node) -> Any:
        self._nodes[id(value := value_of(node))] = node
        return value

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, _TRACED):
            return value
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if isinstance(value, torch.Tensor):
            raise CompilerError("A pass used a tensor that is not in the graph.")
        scalars = (node for node in self._nodes.values() if type(value_of(node)) is type(value))
        same = (node for node in scalars if value_of(node).node.expr == value.node.expr)
        return next(same, None) or self.sizes.node(value.node.expr)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func in self.decompositions or compat.is_only_composite(func):
            with self:
                result = self.decompositions.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if schema_of(func).is_mutable:
            raise CompilerError(f"A pass used {func}, which writes in place, in a functional graph.")
        result = func(*args, **kwargs)
        if any(isinstance(part, torch.Tensor) for part in compat.tree_leaves(result)):
            node = self._add(func, *map_aggregate((args, kwargs), self._argument), result)
            is_sized_by_data = any(map(has_data_dependent_size, compat.tree_leaves(result)))
            if is_sized_by_data and (bindings := compute_unbacked_bindings(self.fake_mode.shape_env, result)):
                node.meta["unbacked_bindings"] = bindings
                self._read_new_sizes(result, bindings)
        return result

    def _read_new_sizes(self, result: Any, symbols: Container[sympy.Symbol]) -> None:
        """Sizes that depend on data cannot be computed from the graph's inputs."""
        for x in compat.tree_leaves(result):
            for dim, size in enumerate(x.shape):
                if isinstance(size, torch.SymInt) and size.node.expr in symbols:
                    read = self._add(torch.ops.aten.sym_size.int, (self._nodes[id(x)], dim), {}, size)
                    self.sizes.know(size.node.expr, read)

    def _add(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update(self._meta, val=value)
        self._nodes[id(value)] = node
        self.created.append(node)
        for i, part in enumerate(value if isinstance(value, list | tuple) else ()):
            if isinstance(part, torch.Tensor | list):
                self._add(operator.getitem, (node, i), {}, part)
        return node


class Sizes:
    """Symbolic sizes as values and as nodes. The nodes follow the inputs, so they precede every use."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._inputs = graph.find_nodes(op="placeholder")
        self._last = self._inputs[-1] if self._inputs else None
        self._nodes: dict[sympy.Expr, fx.Node] = {}
        self._values: dict[Size, Any] = {}
        self._symbols: dict[sympy.Expr, tuple[fx.Node, int | None]] = {}
        for node in self._inputs:
            if isinstance(value := value_of(node), torch.SymInt):
                self._symbols.setdefault(value.node.expr, (node, None))
        for node in self._inputs:
            for dim, size in enumerate(getattr(value_of(node), "shape", ())):
                if isinstance(size, torch.SymInt):
                    self._symbols.setdefault(size.node.expr, (node, dim))

    def know(self, symbol: sympy.Symbol, node: fx.Node) -> None:
        self._nodes[symbol] = node

    def value(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._values:
            expression = size.replace(SlotRows, lambda rows, slots: Max(2, FloorDiv(rows + slots - 1, slots)))
            symbols = {symbol: self._symbol_value(symbol) for symbol in size.free_symbols}
            self._values[size] = interpret_size(expression, symbols)
        return self._values[size]

    def _symbol_value(self, symbol: sympy.Symbol) -> torch.SymInt:
        node, dim = self._symbols[symbol]
        return value_of(node) if dim is None else value_of(node).shape[dim]

    def node(self, size: sympy.Expr) -> fx.Node | float:
        if size.is_number:
            return int(size) if size.is_Integer else float(size)
        if size not in self._nodes:
            assert self._last is not None
            end = self._last.next
            with self.graph.inserting_before(end):
                self._nodes[size] = self._build(size)
            while self._last.next is not end:
                self._last = new = self._last.next
                new.meta["val"] = new.target(*fx.map_arg(new.args, value_of))
        return self._nodes[size]

    def _build(self, size: sympy.Expr) -> fx.Node:
        tracer, proxies = fx.proxy.GraphAppendingTracer(self.graph), {}
        for symbol in sorted(size.free_symbols, key=str):
            node, dim = self._symbols[symbol]
            if dim is not None:
                node = self.graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
                self._symbols[symbol] = (node, None)
            proxies[symbol] = fx.Proxy(node, tracer)
        return interpret_size(size, proxies).node


def _equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(_equal(size, 1) or _equal(x, y) for size, x, y in steps)


def same_place(a: torch.Tensor, b: torch.Tensor) -> bool:
    return same_strides(a, b) and _equal(a.storage_offset(), b.storage_offset())


def laid_out_like(x: torch.Tensor, like: torch.Tensor, same_offset: bool = False) -> torch.Tensor:
    """`x` with its dimensions in the memory order of `like`, which later views may rely on."""
    return x if (same_place if same_offset else same_strides)(x, like) else copied_like(x, like)


def copied_like(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    strides = [traced_size(stride) for stride in like.stride()]
    order = sorted(range(like.ndim), key=lambda dim: -strides[dim] if all(strides) else dim)
    if order == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    dense = x.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(like.ndim)])


def traced_size(size: int | torch.SymInt) -> int:
    """The value that a size had while tracing, read without a guard. If data decides it, the expected one."""
    return size if isinstance(size, int) else int(size.node.hint or expected_size(size))


def traced_bytes(value: object) -> int:
    """Of all the tensors in `value`."""
    tensors = (x for x in compat.tree_leaves(value) if isinstance(x, torch.Tensor))
    return sum(math.prod(map(traced_size, x.shape)) * x.element_size() for x in tensors)
