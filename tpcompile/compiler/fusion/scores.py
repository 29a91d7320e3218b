"""Reads what happens to a product on its way into a softmax: a scale, a soft cap, then masks."""

from typing import Any, NamedTuple

from torch import fx

from tpcompile.compat import aten

from ..ir.program import arg, is_tensor
from .bands import Condition
from .masks import Fill
from .matching import DIVIDES, MULTIPLIES, FusionDeclined, constant_of, origin, same_sizes, shape

_DEPTH = 12


class Scores(NamedTuple):
    """`softcap * tanh(scale * product / softcap)`, or `scale * product` if `softcap` is 0, then `masks`."""

    product: fx.Node
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[Fill | fx.Node, ...] = ()
    sizes: tuple[Any, ...] = ()  # that the masks broadcast to

    def times(self, factor: float) -> "Scores":
        if factor <= 0 or self.masks:
            raise FusionDeclined("its scores are scaled after a mask, or by a number that is not positive")
        return self._replace(scale=self.scale * factor, softcap=self.softcap * factor)

    def capped(self) -> "Scores":
        if self.masks or self.softcap:
            raise FusionDeclined("its scores are capped after a mask, or twice")
        return self._replace(softcap=1.0)

    def masked(self, mask: Fill | fx.Node, node: fx.Node) -> "Scores":
        if self.masks and not same_sizes(self.sizes, shape(node)):
            raise FusionDeclined("its scores are reshaped between two masks")
        return self._replace(masks=(*self.masks, mask), sizes=tuple(shape(node)))


def read_scores(logits: fx.Node, products: tuple[object, ...], depth: int = _DEPTH) -> Scores | None:
    """None if `logits` do not come from one of the ops `products` by those steps."""
    node = origin(logits)
    if node.target in products:
        return Scores(node)
    if not depth or node.kwargs:
        return None

    def before(side: int) -> Scores | None:
        x = arg(node, side)
        is_full = is_tensor(x) and same_sizes(shape(x), shape(node))
        return read_scores(x, products, depth - 1) if is_full else None

    if node.target is aten.tanh.default:
        return (scores := before(0)) and scores.capped()
    if node.target in DIVIDES and (divisor := constant_of(arg(node, 1))):
        return (scores := before(0)) and scores.times(1 / divisor)
    sides = (1, 2) if node.target is aten.where.self else (0, 1)
    if node.target in (*MULTIPLIES, aten.add.Tensor, aten.where.self):
        for side, opposite in (sides, sides[::-1]):
            if (scores := before(side)) is None:
                continue
            other, number = arg(node, opposite), constant_of(arg(node, opposite))
            if node.target in MULTIPLIES:
                return None if number is None else scores.times(number)
            if node.target is aten.add.Tensor:
                return scores.masked(other, node) if is_tensor(other) else None
            seen = Condition(arg(node, 0), holds=side == 1)
            return None if number is None else scores.masked(Fill(seen, number), node)
    return None
