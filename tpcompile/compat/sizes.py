"""Symbolic sizes: evaluates their formulas, and fixes them in a graph that Dynamo has finished with."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, _constrain_range_for_size
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


def _rounding(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """A proxy has none of the methods that Python's roundings call."""

    def handler(x: Any, dtype: torch.dtype | None = None) -> Any:
        is_proxy = isinstance(x, fx.Proxy)
        return x.tracer.create_proxy("call_function", function, (x,), {}) if is_proxy else function(x)

    return handler


class _PythonOperators(PythonReferenceAnalysis):
    """The inherited versions of these return sympy expressions, or fail on proxies."""

    trunc_to_int = staticmethod(_rounding(math.trunc))
    floor_to_int = staticmethod(_rounding(math.floor))
    ceil_to_int = staticmethod(_rounding(math.ceil))
    round_to_int = staticmethod(_rounding(round))

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def interpret_size(size: sympy.Expr, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    """Evaluates `size` with Python's operators, on ints, SymInts or proxies."""
    return sympy_interp(_PythonOperators, dict(symbols), size)


def data_dependent_size(like: Any) -> torch.SymInt:
    """For an op's fake kernel. `new_dynamic_size` works only if Dynamo was told to capture such ops."""
    size = like.fake_mode.shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=0)
    return size


_expected: WeakKeyDictionary[ShapeEnv, dict[sympy.Expr, int]] = WeakKeyDictionary()


def expect_size(size: Any, value: int) -> None:
    """Notes what a size that depends on data is likely to be."""
    _expected.setdefault(size.node.shape_env, {})[size.node.expr] = value


def expected_size(size: Any) -> int:
    return _expected.get(size.node.shape_env, {}).get(size.node.expr, 1)


def float_in(traced: Any) -> torch.SymFloat | None:
    """Dynamo passes a float that has changed between calls as a tensor, and traces its item as a symbol."""
    item = getattr(traced, "item_memo", None)
    return item if isinstance(item, torch.SymFloat) and item.node.hint is not None else None


@contextlib.contextmanager
def at_fixed_sizes(
    module: fx.GraphModule, arguments: Sequence[Any]
) -> Iterator[tuple[fx.GraphModule, list[Any]]]:
    """A copy of Dynamo's graph with the sizes and numbers of `arguments`, and inputs to compile it with."""
    graph = copy.deepcopy(module.graph)
    numbers: dict[fx.Node, Any] = {}
    for node, x in zip(graph.find_nodes(op="placeholder"), arguments, strict=True):
        if isinstance(x, int):
            numbers[node] = x
        elif float_in(node.meta.get("example_value")) is not None:
            numbers |= {user: x.item() for user in node.users if user.target == "item"}
    for node in graph.nodes:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda x: numbers.get(x, x))
        node.meta.pop("unbacked_bindings", None)  # they are symbols of the dynamic graph
    for node in (node for node in numbers if node.op != "placeholder"):
        graph.erase_node(node)
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)  # data may still set sizes
    examples = [mode.from_tensor(x, static_shapes=True) if torch.is_tensor(x) else x for x in arguments]
    with compile_lock, tracing(TracingContext(mode)):
        yield fx.GraphModule(module, graph), examples
