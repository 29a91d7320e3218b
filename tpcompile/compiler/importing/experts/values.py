"""Reads a forward graph backwards as ATen ops that write nothing in place.

The graph may be Dynamo's, with any spelling of an op, or one of ATen ops. A node is run on fake tensors only
when it is asked for, and the ops that reach the dispatcher say what it does.
"""

import contextlib
import functools
import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import fx

from tpcompile.compat import TorchDispatchMode, is_fake, memory_of, on_fake_tensors, schema_of
from tpcompile.rules import Call

from ...ir.program import arg, name_of

_WRITING = {
    operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv,
    operator.imod, operator.ipow, operator.iand, operator.ior, operator.ixor,
}  # fmt: skip


class Value:
    """A tensor at one point of the graph. Where no op is known to make it, `name` is empty."""

    def __init__(self, fake: Any, reader: "Reader", node: fx.Node | None = None) -> None:
        self.fake, self.reader = fake, reader
        self.node = node  # from which the graph can read it, until something overwrites it
        self.maker = node  # whose ops compute it. For a write in place, that is a later node.
        self.made_by: tuple[Call, dict[str, Any], int] | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.fake.shape)

    @property
    def op(self) -> Any:
        return self._made[0].op if self._made else None

    @property
    def name(self) -> str:
        """`add` for both `add.Tensor` and `add_.Tensor`."""
        return name_of(self.op).strip("_")

    @property
    def number(self) -> int:
        """Among the op's results."""
        return self._made[2] if self._made else 0

    @property
    def arguments(self) -> dict[str, Any]:
        """By their names in the op's schema, with a `Value` for each tensor."""
        return self._made[1] if self._made else {}

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    @functools.cached_property
    def _made(self) -> tuple[Call, dict[str, Any], int] | None:
        if self.made_by is None and self.maker and (made := self.reader.run(self.maker, self.node)):
            return made._made
        return self.made_by

    @property
    def is_only_another(self) -> "Value | None":
        """The value that its node just handed on, as `x.to(x.dtype)` does."""
        made = self.maker and self.reader.run(self.maker, self.node)
        return made if made and made.node is not None else None


class _Tracker(TorchDispatchMode):
    def __init__(self, reader: "Reader", values: dict[int, Value]) -> None:
        super().__init__()
        self.reader, self.values, self.kept = reader, values, list(values.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, tuple(args), dict(kwargs or {}))
        if func.namespace == "prim":
            return call.run()
        named = Call(func, *call.map(lambda x: self.values.get(id(x)) or Value(x, self.reader))).named
        result = call.run()
        if schema_of(func).is_mutable:  # the other views of that memory are no longer what they were
            self.values = {i: x for i, x in self.values.items() if memory_of(x.fake) != memory_of(result)}
        for number, x in enumerate(result if isinstance(result, list | tuple) else [result]):
            if isinstance(x, torch.Tensor):
                self.values[id(x)] = value = Value(x, self.reader)
                value.made_by = call, named, number
                self.kept.append(value)
        return result


def fake_of(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else node


def _is_plain(x: Any) -> bool:
    return is_fake(x) and hasattr(x, "fake_mode") and not hasattr(x, "placements")


def spelling_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else name_of(node.target)


def _written_by(node: fx.Node) -> Any:
    name = spelling_of(node) if node.op in ("call_function", "call_method") else ""
    is_in_place = name.endswith("_") and name not in ("and_", "or_", "not_") and not name.endswith("__")
    is_in_place |= name == "__setitem__" or node.kwargs.get("inplace") is True
    return node.args[0] if node.args and (is_in_place or node.target in _WRITING) else node.kwargs.get("out")


def grad_modes(graph: fx.Graph) -> dict[fx.Node, bool]:
    """For each node, whether autograd is on or off as it was when the graph began."""
    modes, first, is_as_at_first = {}, None, True
    for node in graph.nodes:
        if node.op == "call_function" and spelling_of(node) == "_set_grad_enabled":
            first = not node.args[0] if first is None else first
            is_as_at_first = node.args[0] == first
        modes[node] = is_as_at_first
    return modes


class Reader:
    """Does not look into the `hidden` nodes."""

    def __init__(self, graph: fx.Graph, hidden: Container[fx.Node] = ()) -> None:
        self._hidden = hidden
        self._writes: dict[Any, list[fx.Node]] = {}  # by the memory that they write
        for node in graph.nodes:
            if memory := memory_of(fake_of(_written_by(node))):
                self._writes.setdefault(memory, []).append(node)
        self._value = functools.cache(self._new_value)
        self._results = functools.cache(self._track)

    def read(self, node: fx.Node, at: fx.Node) -> Value:
        """What `node` holds when `at` runs."""
        writes = self._writes.get(memory_of(fake_of(node)), ())
        return self._value(node, max((x for x in writes if node < x < at), default=node))

    def is_intact(self, value: Value, at: fx.Node) -> bool:
        return value.node is not None and self.read(value.node, at) is value

    def _new_value(self, node: fx.Node, maker: fx.Node) -> Value:
        value = Value(fake_of(node), self, node)
        value.maker = maker
        return value

    def run(self, maker: fx.Node, node: fx.Node | None) -> Value | None:
        """What `maker` returns or, if it is not `node` itself, what it leaves in `node`."""
        picks = maker.target is operator.getitem and isinstance(fake_of(maker.args[0]), list | tuple)
        results, operands = self._results(arg(maker, 0) if picks else maker)
        if maker is not node:
            written = _written_by(maker)
            return operands.get(written) if _behind_writes(written) is _behind_writes(node) else None
        return results[arg(maker, 1) if picks else 0] if results else None

    def _track(self, node: fx.Node) -> tuple[list[Value | None], dict[fx.Node, Value | None]]:
        """The results of a node, and its operands as it leaves them."""
        tensors = [x for x in node.all_input_nodes if isinstance(fake_of(x), torch.Tensor)]
        is_call = node.op in ("call_function", "call_method")
        if not is_call or node in self._hidden or getattr(node.target, "namespace", None) == "higher_order":
            return [], {}
        results = fake_of(node) if isinstance(fake_of(node), list | tuple) else [fake_of(node)]
        known = [x for x in (*map(fake_of, tensors), *results) if isinstance(x, torch.Tensor)]
        if not known or not all(map(_is_plain, known)):
            return [], {}
        mode: Any = known[0].fake_mode  # type: ignore[attr-defined]
        with on_fake_tensors(mode), _leaving_no_trace(mode.shape_env), contextlib.suppress(Exception):
            copies = {x: fake_of(x).detach() for x in tensors}
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, fake_of(x)))
            with _Tracker(self, {id(copies[x]): self.read(x, node) for x in tensors}) as tracker:
                target: Any = node.target
                is_method = node.op == "call_method"
                result = (
                    getattr(args[0], target)(*args[1:], **kwargs) if is_method else target(*args, **kwargs)
                )
            results = result if isinstance(result, list | tuple) else [result]
            values = tracker.values
            return [values.get(id(x)) for x in results], {x: values.get(id(copies[x])) for x in tensors}
        return [], {}


def _behind_writes(node: Any) -> Any:
    """An op that writes in place returns the tensor that it wrote."""
    while isinstance(written := _written_by(node), fx.Node):
        node = written
    return node


@contextlib.contextmanager
def _leaving_no_trace(shapes: Any) -> Iterator[None]:
    """No guard or new size of a second run may reach the compile."""
    with contextlib.ExitStack() as stack:
        if shapes is not None:
            stack.enter_context(shapes.suppress_guards())
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        yield
