"""Ops that work element by element, with broadcasting."""

import math

import torch

from tpcompile.compat import aten, prims

from .call import Call
from .rule import Rule, numbered, rule, trailing

_COPIES = (
    aten.alias.default,
    aten.detach.default,
    aten.clone.default,
    aten.lift_fresh_copy.default,
    aten._to_copy.default,
    aten.neg.default,
    aten._conj.default,
    prims.convert_element_type.default,
)
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


@rule(*_COPIES, aten.copy.default, aten.floor_divide.default, prims.fma.default, prims.device_put.default)
@rule(aten.complex.default, aten.polar.default)
def pointwise(call: Call) -> Rule | None:
    if not all(isinstance(result, torch.Tensor) for result in call.results):
        return None
    labels = numbered(call.results[0])
    divides_ints = call.op.overloadpacket in _DIVISIONS and not call.result.is_floating_point()
    return Rule.of(
        call,
        [trailing(labels, operand) for operand in call.operands],
        [labels] * len(call.results),
        linear=_linear_operands(call),
        guarded={len(call.operands) - 1: 1} if divides_ints else None,
        is_view=call.op in (aten.alias.default, aten.detach.default, aten._conj.default),
    )


def _linear_operands(call: Call) -> list[list[int]]:
    packet, tensors = call.op.overloadpacket, len(call.operands)
    if call.op in _COPIES:
        return [[0]]
    if packet in (aten.add, aten.sub) and tensors == 2:
        return [[0, 1]]
    if packet is aten.mul and tensors == 2:
        return [[0], [1]]
    if packet is aten.where and tensors == 3:
        return [[1, 2]]
    # The number must be finite and not 0: partial sums of mixed sign would give inf - inf, which is NaN.
    if packet in (aten.mul, aten.div) and call.named.get("rounding_mode") is None:
        factor = call.args[1]
        if isinstance(factor, int | float) and factor and math.isfinite(factor):
            return [[0]]
    return []
