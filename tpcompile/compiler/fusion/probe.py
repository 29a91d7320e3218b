"""Recognises row-wise formulas by their values, so that it does not matter how a model writes them.

To find SiLU after a node `gate`, `Probe(gate)` gives that node a few random rows in fp64, `probe.x`.
`explore` runs the ops that follow it on those, and `equals(node, silu(probe.x))` tests each. That matches
`x * sigmoid(x)` and `x / (1 + exp(-x))` alike. On reaching `silu(gate) * up`, it gives `up` random rows too,
as an *unknown*. `gradients` finds backward in the same way, by comparing its nodes with autograd's result.

Only analytic ops are run, and two analytic functions that agree at random points are the same function.
A clamp, say, ends the match. With a tolerance, agreement says little about points far away, so the rows
have magnitudes from all over a float's range.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile.api.report import Phase
from tpcompile.compat import aten, prims
from tpcompile_kernels.domain import DTYPES

from ..ir.program import arg, is_tensor, named_arguments, phase_of, value_of
from .matching import (
    constant_of,
    downstream,
    keeps_rows,
    only_reader,
    origin,
    packet_of,
    reduces_columns,
    reduces_rows,
    row_count,
    same,
    shape,
)

ELEMENTWISE = frozenset(
    [aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg, aten.pow, aten.reciprocal, prims.fma]
    + [aten.exp, aten.erf, aten.tanh, aten.sigmoid, aten.sqrt, aten.rsqrt]
)
ROW_WISE = ELEMENTWISE | {aten.sum, aten.mean, aten.var, aten.var_mean, aten.expand}
# `where` and `amax` are not analytic. But the masks are free variables, and a softmax cancels its maximum.
SOFTMAX = ELEMENTWISE | {aten.sum, aten.expand, aten.amax, aten.where}
_REDUCTIONS = (aten.sum, aten.mean, aten.var, aten.var_mean, aten.amax)

_ROW_SCALES = (1e-30, 1e-3, 1.0, 8.0, 1e2, 1e4, 1e6)
TOLERANCE = 1e-7  # a constant may be written with only the digits that fp32 keeps
_GUESSES = 4  # how many of the matrices that backward reads are tried as the incoming gradient
_MAX_NODES = 96  # nodes; a residual stream would lead a search through the whole model


class Gradient(NamedTuple):
    node: fx.Node
    addends: list[fx.Node]  # the other gradients that `node` also sums


class Probe:
    """Holds small test values for nodes that have the shape of `x`, or one of its rows or columns."""

    def __init__(self, x: fx.Node, ops: frozenset[Any] = ELEMENTWISE, columns: int = 16) -> None:
        self._x, self._ops, self._columns = x, ops, columns
        self._generator = torch.Generator().manual_seed(0)
        self._values: dict[fx.Node, Any] = {}
        self._unknowns: dict[fx.Node, frozenset[fx.Node]] = {}
        self.x = self._values[x] = (self._random(len(_ROW_SCALES)) * _column(_ROW_SCALES)).requires_grad_()

    def assume(self, node: fx.Node, rows: int = len(_ROW_SCALES)) -> Tensor:
        """Makes `node` a free variable."""
        value = self._random(rows)
        self._values[node] = value > -0.5 if value_of(node).dtype == torch.bool else value.requires_grad_()
        return self._values[node]

    def value(self, node: fx.Node, depth: int = 24) -> Any:
        """None unless `node` is a formula of what was assumed."""
        if node not in self._values:
            if (constant := constant_of(node)) is not None:
                return _column([constant])
            if not depth or not self._admits(node):
                return None
            takes_sizes = keeps_rows(node) or node.target is aten.expand.default
            operands = node.all_input_nodes[:1] if takes_sizes else node.all_input_nodes
            if any(self.value(operand, depth - 1) is None for operand in operands):
                return None
            self._values[node] = self._run(node)
            self._unknowns[node] = frozenset().union(*map(self.unknowns, node.all_input_nodes))
        return self._values[node]

    def depends_on_x(self, node: fx.Node) -> bool:
        """Such a node cannot be assumed, since that would hide its dependence from the formulas after it."""
        return getattr(self.value(node), "requires_grad", False)

    def equals(self, node: fx.Node, expected: Tensor) -> bool:
        value = self.value(node)
        if not isinstance(value, Tensor) or value.shape != expected.shape:
            return False
        known = expected.isfinite()  # autograd gives NaN where an exponential overflowed
        error, size = (x.detach().where(known, 0).abs().amax(1) for x in (value - expected, expected))
        return bool((error <= TOLERANCE * size + 1e-13).all())

    def unknowns(self, node: fx.Node) -> frozenset[fx.Node]:
        """The variables that `explore` had to assume, to give `node` a value."""
        return self._unknowns.get(node, frozenset())

    def explore(self, seeds: Iterable[fx.Node], phase: Phase) -> Iterator[fx.Node]:
        """The nodes after `seeds` that get a value, in order. Other matrices they read become unknowns."""

        def evaluate(node: fx.Node) -> bool:
            if phase_of(node) != phase or not self._admits(node):
                return False
            for operand in node.all_input_nodes:
                root = origin(operand, lambda x: x not in self._values and keeps_rows(x))
                if self.value(root, depth=0) is None and self._is_matrix(root):
                    self._assume_unknown(root)
            return self.value(node, depth=4) is not None

        return downstream(seeds, evaluate, _MAX_NODES)

    def gradients(
        self, result: fx.Node, inputs: Sequence[fx.Node], incoming: fx.Node | None = None
    ) -> tuple[fx.Node | None, dict[fx.Node, Gradient]]:
        """The node that holds `result`'s gradient, and those that hold the gradients of `inputs`."""
        value = self.value(result)
        forward, self._unknowns = dict(self._values), {}
        read = (x for node in self.explore(forward, "backward") for x in sorted(self.unknowns(node)))
        for grad in [incoming] if incoming else list(dict.fromkeys(read))[:_GUESSES]:
            self._values, self._unknowns = dict(forward), {}
            self._assume_unknown(grad)
            exact = torch.autograd.grad(
                value, [forward[x] for x in inputs], self.value(grad), retain_graph=True
            )
            formulas = list(self.explore([*forward, grad], "backward"))
            if found := self._find(formulas, grad, dict(zip(inputs, exact, strict=True))):
                return grad, found
        return None, {}

    def _find(
        self, formulas: list[fx.Node], incoming: fx.Node, wanted: dict[fx.Node, Tensor]
    ) -> dict[fx.Node, Gradient]:
        """For each input, the last of `formulas` that is its `wanted` gradient, perhaps plus other ones."""

        def addends(node: fx.Node) -> list[fx.Node]:
            return sorted(self.unknowns(node) - {incoming})

        def holds(node: fx.Node, exact: Tensor) -> bool:
            return self.equals(node, sum(map(self.value, addends(node)), exact))

        found = {}
        for x, exact in wanted.items():
            if node := next((n for n in formulas if incoming in self.unknowns(n) and holds(n, exact)), None):
                while (user := only_reader(node)) and user in formulas and holds(user, exact):
                    if len(addends(user)) > 1 or any(addend > node for addend in addends(user)):
                        break
                    node = user
                found[x] = Gradient(node, addends(node))
        return found

    def _assume_unknown(self, node: fx.Node) -> None:
        self.assume(node)
        self._unknowns[node] = frozenset([node])

    def _is_matrix(self, node: fx.Node) -> bool:
        return self._fits(node) and all(map(same, _sides(node), _sides(self._x)))

    def _fits(self, node: fx.Node) -> bool:
        if not is_tensor(node) or value_of(node).dtype not in DTYPES:
            return False
        return all(same(a, 1) or same(a, b) for a, b in zip(_sides(node), _sides(self._x), strict=True))

    def _admits(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return arg(node, 0).target is aten.var_mean.correction
        packet = packet_of(node)
        if packet not in self._ops or node.kwargs.get("rounding_mode"):
            return keeps_rows(node) and self._fits(node)
        if packet in _REDUCTIONS:
            by_row = reduces_columns(node) and named_arguments(node).get("keepdim", False)
            return self._is_matrix(arg(node, 0)) and (by_row or (packet is aten.sum and reduces_rows(node)))
        return self._fits(node)

    def _run(self, node: fx.Node) -> Any:
        op: Any = node.target
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: self.value(x, depth=0))
        if keeps_rows(node):
            return args[0]
        if op is aten.expand.default:
            sides = zip(_sides(node), (len(_ROW_SCALES), self._columns), strict=True)
            return args[0].expand([-1 if same(size, 1) else stand_in for size, stand_in in sides])
        if packet_of(node) in _REDUCTIONS:
            settings = {"correction": kwargs["correction"]} if "correction" in kwargs else {}
            return op(args[0], [int(reduces_columns(node))], keepdim=True, **settings)
        return op(*args, **kwargs)

    def _random(self, rows: int) -> Tensor:
        return torch.randn(rows, self._columns, dtype=torch.float64, device="cpu", generator=self._generator)


def _column(numbers: Sequence[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")[:, None]


def _sides(node: fx.Node) -> tuple[Any, Any]:
    return row_count(node), (shape(node) or [1])[-1]
