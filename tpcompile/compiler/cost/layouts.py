"""The costs by which layouts and plans are chosen: nanoseconds on a reference machine.

Ranks that chose differently would hang, and one rank may recompile alone. So these costs depend on no rank,
no calibration and no dynamic length, and they are integers, so that a tie does not depend on the order of a
sum. They also grow in proportion to the tensors, so that a small model is sharded as its full-size version.
"""

from functools import lru_cache
from typing import NamedTuple

from tpcompile.layout import Axis, Layout, Step, plan_reshard
from tpcompile.layout.sizes import nominal
from tpcompile.rules import Rule, Strategy

from .machine import Device, Fit, buffer_share, op_seconds, received_share, ring
from .products import matmul_flops

# An H100 on NVLink, by its data sheet. Each figure is rounded to a power of two per nanosecond, so that
# costs come out as whole nanoseconds.
DEVICE = Device(flops_16=2**20 * 1e9, flops_32=2**20 * 1e9, bandwidth=2**12 * 1e9, launch=0.0)
LINK_BANDWIDTH = 2**9 * 1e9  # the bytes that a rank receives per second
LINK_LATENCY = 2**15  # in nanoseconds

# Every tensor counts as this many times its size. Otherwise latency would decide for a small model.
SCALE = 2**18
# The least FLOPs per byte at which a product counts. Those of a full-size model have about this many.
PRODUCT_INTENSITY = 4096
# The share of an op's memory traffic that counts, since fusion removes most of it.
UNFUSED_SHARE = 1 / 64
# A real batch is far larger than an example, so along a data axis a weight counts as this much smaller.
# Weights are then gathered and activations stay in place, as in FSDP.
BATCH_SCALE = 32
# Along any other axis, a weight or a cache is split to save memory, which gathering it would undo.
RESIDENT_PENALTY = 1000

# These only break ties: do without a local step, and reduce a partial sum early.
_LOCAL_STEP, _PARTIAL_OPERAND = 2, 1


def collective_nanoseconds(kind: str, ranks: int, size: float) -> float:
    """`size` is the bytes of a rank's buffer."""
    all_reduce = Fit(LINK_LATENCY * 1e-9, LINK_BANDWIDTH / received_share("all_reduce", ranks))
    return ring(ranks, all_reduce, launch=0.0, load=0.0).seconds(kind, SCALE * size)[0] * 1e9


def _op_nanoseconds(traffic: float, flops: float = 0.0) -> float:
    return op_seconds(DEVICE, SCALE * traffic, SCALE * flops) * 1e9


class ReshardCost(NamedTuple):
    """What it costs to change the layout of one tensor."""

    itemsize: int
    resident_axes: frozenset[Axis] = frozenset()  # along which it is a split weight, gradient or cache
    data_axes: frozenset[Axis] = frozenset()  # of such a tensor only
    sequence_axes: frozenset[Axis] = frozenset()  # which should split its tokens once it is summed
    starts_scatter: bool = False  # it is a projection, where sequence parallelism begins

    def move(self, source: Layout, target: Layout) -> int:
        return 0 if source is target else _move_cost(self, source, target)


@lru_cache(maxsize=65536)
def _move_cost(tensor: ReshardCost, source: Layout, target: Layout) -> int:
    return sum(_step_cost(tensor, step) for step in plan_reshard(source, target))


@lru_cache(maxsize=65536)
def _step_cost(tensor: ReshardCost, step: Step) -> int:
    size = step.source.nominal_elements * tensor.itemsize
    if not step.communicates:
        masked = size * step.source.largest_share if step.kind == "keep_once" else 0
        return _LOCAL_STEP + round(_op_nanoseconds(UNFUSED_SHARE * masked))
    assert step.axis is not None
    # Nothing fuses with a collective, so its tensor is also written to memory and read back. That makes one
    # all-reduce cheaper than a reduce-scatter and an all-gather.
    copying = _op_nanoseconds(2 * size * step.source.gathered(step.axis).largest_share)
    cost = round(collective_nanoseconds(step.kind, step.axis.size, size * buffer_share(step)) + copying)
    if step.axis in tensor.data_axes:
        return cost // BATCH_SCALE
    if step.axis in tensor.resident_axes:
        return cost * RESIDENT_PENALTY
    if step.kind == "all_reduce" and step.axis in tensor.sequence_axes:
        # The user asked for a reduce-scatter and an all-gather. They must win even for a single token, where
        # each is padded to `axis.size` times the tensor.
        return cost * (step.axis.size + 1)
    return cost


@lru_cache(maxsize=65536)
def cheapest_routes(
    tensor: ReshardCost, start: Layout, wanted: tuple[Layout, ...]
) -> tuple[int, dict[Layout, Step]]:
    """The cost of having a tensor in all the `wanted` layouts, and the last step to each.

    Each is tried as the first stop, from which the rest are reached greedily. A partial sum that is wanted
    both replicated and split is thus all-reduced once, and then sliced.
    """
    goals = [layout for layout in wanted if layout != start]
    routes: list[tuple[int, dict[Layout, Step]]] = []
    for first in goals:
        total, steps = 0, dict[Layout, Step]()
        edges = [(start, first)]
        while edges:
            for step in plan_reshard(*min(edges, key=lambda edge: tensor.move(*edge))):
                if step.target != start and step.target not in steps:
                    steps[step.target] = step
                    total += _step_cost(tensor, step)
            edges = [(have, goal) for goal in goals if goal not in steps for have in (start, *steps)]
        routes.append((total, steps))
    return min(routes, key=lambda route: route[0], default=(0, {}))


@lru_cache(maxsize=65536)
def compute_cost(rule: Rule, strategy: Strategy, itemsizes: tuple[int, ...]) -> int:
    """Of an op on the rank with the most work. `itemsizes` are those of the operands, then the results."""
    tie_break = _PARTIAL_OPERAND * sum(len(layout.partial) for layout in strategy.operands)
    if rule.is_view:
        return tie_break
    layouts = (*strategy.operands, *strategy.results)
    sizes = [layout.nominal_elements * itemsize for layout, itemsize in zip(layouts, itemsizes, strict=True)]
    traffic = sum(size * layout.largest_share for size, layout in zip(sizes, layouts, strict=True))
    flops = 0.0
    if rule.is_contraction:
        flops = matmul_flops(rule, [[*map(nominal, port.shape)] for port in rule.operands])
        flops = max(flops, PRODUCT_INTENSITY * sum(sizes)) * strategy.factors.largest_share
    return round(_op_nanoseconds(UNFUSED_SHARE * traffic, flops)) + tie_break
