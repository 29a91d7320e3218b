"""A rule says, as data, how an op's dimensions relate; the registry finds the rule for a call."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch

from tpcompile.compat import OpOverload
from tpcompile.layout import Reduction, Shape, Size
from tpcompile.layout.sizes import product

from .call import Call, shape_of

if TYPE_CHECKING:
    from .local import Local


class Window(NamedTuple):
    """A dimension that is the range `[start, stop)` of a factor."""

    label: Hashable
    start: int
    stop: int


class Dim(NamedTuple):
    """A dimension as a product of factors, outermost first. With none it cannot be split."""

    factors: tuple[int, ...] = ()
    window: tuple[int, int] | None = None

    def strides(self, sizes: Shape) -> list[tuple[int, Size]]:
        """Each factor, with the product of the sizes of those inside it."""
        return [(f, product(sizes[g] for g in self.factors[i + 1 :])) for i, f in enumerate(self.factors)]


class Port(NamedTuple):
    """An operand or a result. Without `dims` it is a rank's private state, and never moves."""

    shape: Shape
    dims: tuple[Dim, ...] | None

    @property
    def factors(self) -> frozenset[int]:
        return frozenset(factor for dim in self.dims or () for factor in dim.factors)


# A label per dimension: a name, a list of names for a product, a `Window`, or None for "needed whole".
Labels: TypeAlias = Sequence[Any] | None


@dataclass(frozen=True)
class Rule:
    """An op as in einsum: a factor that a result lacks is combined into it by `reduction`."""

    sizes: Shape
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    whole: frozenset[int]
    reduction: Reduction
    linear: tuple[tuple[int, ...], ...]
    addend: int | None
    guarded: tuple[tuple[int, float], ...]
    local: Callable[["Local"], Any] | None
    is_view: bool
    is_contraction: bool

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the cached hash, as `Layout` does."""
        return Rule, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _hash(self) -> int:
        return hash((self.sizes, self.operands, self.results, self.linear))

    @cached_property
    def reduced(self) -> frozenset[int]:
        """The factors whose splitting leaves a partial result."""
        factors = frozenset(range(len(self.sizes))) - self.whole
        return frozenset().union(*(factors - port.factors for port in self.results if port.dims is not None))

    @staticmethod
    def of(
        call: Call,
        operands: Sequence[Labels],
        results: Sequence[Labels],
        *,
        sizes: Mapping[Any, Size] | None = None,
        whole: Iterable[Hashable] = (),
        reduction: Reduction = "sum",
        linear: Iterable[Iterable[int]] = (),
        addend: int | None = None,
        guarded: Mapping[int, float] | None = None,
        local: Callable[["Local"], Any] | None = None,
        is_view: bool = False,
        is_contraction: bool = False,
    ) -> "Rule":
        """`operands` and `results` have a label for each dimension of each tensor.

        sizes: of the labels that never stand alone for a dimension.
        whole: labels that cannot be split.
        linear: sets of operands such that, if all in a set are partial sums, so is the result.
        addend: the operand that is added to the reduction, and must count once.
        guarded: a harmless value for the padding of each operand where garbage could fault.
        local: computes a rank's share, where calling the op on the shards would not.
        """
        tensors = [*call.operands, *call.results]
        shapes = [shape_of(t) if isinstance(t, torch.Tensor) else () for t in tensors]
        specs = [*operands, *results]
        known = dict(sizes or {})
        for shape, labels in zip(shapes, specs, strict=True):
            for size, label in zip(shape, labels, strict=True) if labels is not None else ():
                if label is not None and not isinstance(label, list | Window) and known.get(label, 1) == 1:
                    known[label] = size
        number = {label: i for i, label in enumerate(known)}

        def dim(size: Size, label: Any) -> Dim:
            if isinstance(label, Window):
                return Dim((number[label.label],), (label.start, label.stop))
            names = [] if label is None else label if isinstance(label, list) else [label]
            broadcast = size == 1 and any(known[name] != 1 for name in names)
            return Dim() if broadcast else Dim(tuple(number[name] for name in names))

        ports = [
            Port(shape, None if labels is None else tuple(map(dim, shape, labels)))
            for shape, labels in zip(shapes, specs, strict=True)
        ]
        fixed = {number[label] for label in whole if label in number}
        if any(0 in port.shape for port in ports if port.dims is not None):
            fixed = set(number.values())
        groups = [tuple(group) for group in linear]
        return Rule(
            sizes=tuple(known.values()),
            operands=tuple(ports[: len(operands)]),
            results=tuple(ports[len(operands) :]),
            whole=frozenset(fixed),
            reduction=reduction,
            linear=tuple(g for g in groups if all(_keeps_sums(tensors[i], call.results[0]) for i in g)),
            addend=addend,
            guarded=tuple((guarded or {}).items()),
            local=local,
            is_view=is_view,
            is_contraction=is_contraction,
        )


def _keeps_sums(operand: torch.Tensor, result: torch.Tensor) -> bool:
    """Partial sums may be widened, but must not be rounded or truncated one by one."""
    if operand.dtype == result.dtype:
        return operand.dtype != torch.bool
    floats = operand.is_floating_point() and result.is_floating_point()
    return floats and result.element_size() > operand.element_size()


RuleMaker: TypeAlias = Callable[[Call], Rule | None]
RULES: dict[OpOverload | str, RuleMaker] = {}


def rule(*ops: OpOverload | str) -> Callable[[RuleMaker], RuleMaker]:
    """Registers a function from a call to its rule, or to None for a form that it does not cover.

    An op of a library that may not be imported goes by its name, as in "library::op".
    """

    def register(maker: RuleMaker) -> RuleMaker:
        RULES.update(dict.fromkeys(ops, maker))
        return maker

    return register


def numbered(tensor: torch.Tensor) -> list[Any]:
    """Labels 0, 1, ... for the dimensions of `tensor`."""
    return list(range(tensor.ndim))


def relabel(labels: Sequence[Any], dim: int, label: Any) -> list[Any]:
    return [label if i == dim else old for i, old in enumerate(labels)]


def trailing(labels: Sequence[Any], tensor: torch.Tensor) -> list[Any]:
    """The labels of `tensor`, which broadcasts against `labels`."""
    return list(labels[len(labels) - tensor.ndim :])
