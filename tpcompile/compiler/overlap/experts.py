"""Decides whether a mixture of experts takes its tokens in parts, so that one travels while another runs."""

import math
from collections.abc import Sequence

from torch import fx

from tpcompile.layout import Axis

from ..cost.machine import machine_of, op_seconds
from ..cost.products import is_matmul
from ..ir.mixtures import WEIGHTS, Mixture, chance_of_any
from ..ir.node import info, layout_of
from ..ir.ops import CAST
from ..ir.program import Program, arg, is_view, named_arguments, phase_of, value_of

PARTS = 2
LEAST_GAIN = 0.05


def count_parts(program: Program, mixture: Mixture, axes: Sequence[Axis]) -> int:
    """Only from what all ranks share: full shapes, layouts and the machine."""
    if program.options.overlap in (False, "always"):
        return PARTS if program.options.overlap else 1
    given, machine = named_arguments(mixture.forward), machine_of(program)
    if _has_a_shared_expert(given["x"]):  # which the scheduler runs meanwhile
        return 1
    experts, choices = value_of(given["w_out"]).shape[0], value_of(given["scores"]).shape[1]
    tokens, weights = _shard_bytes(given["x"]), sum(_shard_bytes(given[x]) for x in WEIGHTS if given[x])
    ranks, itemsize = math.prod(axis.size for axis in axes), value_of(given["x"]).element_size()
    slots = tokens / itemsize / value_of(given["x"]).shape[1] * choices
    compute = op_seconds(machine.device, weights, 2 * slots * weights / itemsize * ranks / experts, itemsize)
    one_way = lost = 0.0
    for axis in axes:
        sent = tokens * (axis.size - 1) * chance_of_any(experts, 1 / axis.size, choices)
        seconds, busy = machine.links[axis].seconds("all_to_all", sent)
        one_way, lost = one_way + seconds, lost + busy
    # Half of the way out and half of the way back are hidden, and in backward half of the way out.
    hidden = min(max(0.0, one_way - lost), compute) * (1.5 if program.has_backward else 1)
    # Each part reads the weights, writes their gradients for a sum, and starts its own collectives.
    passes, collectives = (6, 9) if program.has_backward else (1, 5)
    launches = collectives * sum(machine.links[axis].launch for axis in axes)
    total = (compute + 2 * one_way) * (2.5 if program.has_backward else 1)
    return (
        PARTS if hidden - op_seconds(machine.device, passes * weights) - launches > LEAST_GAIN * total else 1
    )


def _shard_bytes(node: fx.Node) -> float:
    layout = layout_of(node)
    return layout.nominal_elements * layout.largest_share * value_of(node).element_size()


def _has_a_shared_expert(tokens: fx.Node) -> bool:
    """Whether other products than the router's read the tokens."""
    while is_view(tokens) or tokens.target is CAST:
        tokens = arg(tokens, 0)
    products, stack = 0, [tokens]
    while stack:
        for user in (user for user in stack.pop().users if phase_of(user) == "forward"):
            products += not info(user).is_expert_op and is_matmul(user)
            stack += [user] if is_view(user) or user.target is CAST else []
    return products > 1
