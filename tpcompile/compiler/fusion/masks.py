"""Turns the masks that a graph applies to attention scores into a band and at most one tensor."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import scaled_dot_product_attention

from tpcompile.compat import aten

from ..ir.program import arg, named_arguments, value_of
from .bands import Condition, WindowBounds, split_off_band
from .matching import FusionDeclined, constant_of, origin, same_sizes, shape

_NEGLIGIBLE = -1e9  # beside a key that is seen, a score this low gets the weight 0 in fp32


class Fill(NamedTuple):
    """Scores become `value` unless `seen`."""

    seen: Condition
    value: float


class ScoreMask(NamedTuple):
    """The sum of `biases` is added to the scores. Those where one of `conditions` fails become `fill`."""

    band: WindowBounds
    conditions: tuple[Condition, ...]
    biases: tuple[fx.Node, ...]
    fill: float

    @property
    def nodes(self) -> list[fx.Node]:
        return [*(condition.node for condition in self.conditions), *self.biases]

    @property
    def kind(self) -> str:
        """As the attention workloads name it."""
        if self.biases:  # the kernels skip hidden blocks only if the bias is negative enough
            fills = map(_as_fill, self.biases)
            return "additive" if all(fill and fill.value <= _NEGLIGIBLE for fill in fills) else "bias"
        by_query = any(not statically_known_true((1, 1, *shape(node))[-2] == 1) for node in self.nodes)
        return "bool" if by_query else "padding" if self.nodes else "none"

    def as_tensor(self, keys: Any, *values: Tensor) -> Tensor:
        """From the values of `nodes`."""
        pairs = zip(self.conditions, values, strict=False)
        seen = [x.bool() if condition.holds else x.logical_not() for condition, x in pairs]
        mask = functools.reduce(torch.logical_and, seen) if seen else None
        # The kernels would take bools for a condition.
        if biases := [x if x.is_floating_point() else x.float() for x in values[len(seen) :]]:
            bias = functools.reduce(torch.add, biases)
            mask = bias if mask is None else torch.where(mask, bias, -math.inf)
        assert mask is not None
        return mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys)


def combine(steps: list[Fill | fx.Node], band: WindowBounds, queries: Any, keys: Any) -> ScoreMask:
    """Each step is a fill, or a tensor that is added."""
    conditions: list[Condition] = []
    biases, finite = [], []
    for step in steps:
        fill = step if isinstance(step, Fill) else _as_fill(step)
        own_band, others = split_off_band(fill.seen, queries) if fill else (WindowBounds(), [])
        # With a finite value, a query that sees no key would take the mean of them all.
        is_alone = (
            len(steps) == 1 and not others and _leaves_every_query_a_key(band & own_band, queries, keys)
        )
        if fill and (fill.value == -math.inf or (fill.value <= _NEGLIGIBLE and is_alone)):
            band &= own_band
            conditions += others
        elif isinstance(step, Fill):
            finite.append(step)
        else:
            biases.append(_unpadded(step))
    if not finite:
        return ScoreMask(band, tuple(dict.fromkeys(conditions)), tuple(biases), -math.inf)
    if len(steps) > 1:
        raise FusionDeclined("it fills scores with a finite value, beside another mask")
    return ScoreMask(band, (finite[0].seen,), (), float(finite[0].value))


def _leaves_every_query_a_key(band: WindowBounds, queries: Any, keys: Any) -> bool:
    left, right = band
    facts = [keys > 0] if right is None else [right >= 0]
    if left is not None:
        facts += [queries - left <= keys, right is None or left + right >= 0]
    return all(map(statically_known_true, facts))


def _unpadded(bias: fx.Node) -> fx.Node:
    """PyTorch expands a bias, and pads its rows, for kernels that need that. Ours do not."""
    bias = origin(bias, lambda node: node.target is aten.expand.default)
    if bias.target is aten.slice.Tensor and (padded := arg(bias, 0)).target is aten.constant_pad_nd.default:
        named, inner, starts = named_arguments(bias), arg(padded, 0), arg(padded, 1)[::2]
        is_prefix = not any([named["start"], *starts]) and named["step"] == 1
        if is_prefix and same_sizes(shape(inner), shape(bias)):
            return _unpadded(inner)
    return bias


def _as_fill(bias: fx.Node) -> Fill | None:
    """A bias of 0 and one other value. Adding that is a fill only where it outweighs any score."""
    bias = _unpadded(bias)
    if bias.target is not aten.where.self or not value_of(bias).is_floating_point():
        return None
    if_true, if_false = constant_of(arg(bias, 1)), constant_of(arg(bias, 2))
    if if_true is None or if_false is None or 0 not in (if_true, if_false):
        return None
    value = -math.inf if _is_made_by_sdpa(bias) else if_true + if_false
    return Fill(Condition(arg(bias, 0), holds=if_true == 0), value)


def _is_made_by_sdpa(bias: fx.Node) -> bool:
    """Whether SDPA made it from a bool mask. For cuDNN, torch 2.11 spells a hidden key as -65504."""
    return any(
        function is scaled_dot_product_attention for _, function in bias.meta.get("source_fn_stack", ())
    )
