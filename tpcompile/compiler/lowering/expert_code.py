"""One rank's code for the ops of a mixture of experts, and for the moves that dispatch its tokens."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile.compat import aten, collectives
from tpcompile.compat.sizes import expect_size
from tpcompile.experts.ops import EXPERTS_FORWARD, SORT_SLOTS, sort_slots
from tpcompile.experts.routing import ALL_TO_ALL_ROWS, add_returned, count_routes, plan_route
from tpcompile.layout import Axis, Layout, coordinates
from tpcompile.rules import Call
from tpcompile.runtime.collectives import Group
from tpcompile.shards import Rank, real_rows, spans_of

from ..ir.mixtures import chance_of_any, expert_layout
from ..ir.node import Routing, info, layout_of, move_of
from ..ir.program import arg, has_data_dependent_size, named_arguments
from ..ir.recorder import traced_size


class Route(NamedTuple):
    """The first result of `count_routes`, and those of `plan_route`."""

    wanted: Tensor
    tokens: Tensor
    outgoing: Tensor
    incoming: Tensor
    arriving_rows: Tensor
    arriving_slots: Tensor


def run_expert_op(node: fx.Node, rank: Rank, args: Any, kwargs: Any) -> Any:
    op: Any = node.target
    if op is SORT_SLOTS:
        (forward,) = {x for pick in node.users for x in pick.users if x.target is EXPERTS_FORWARD}
        first, end = _run_of(expert_layout(forward), rank)
        ids, route = _without_padding(args[0], arg(node, 0), rank), kwargs.get("route")
        return sort_slots(ids, first, end - first, route.arriving_slots.shape[0] if route else ids.numel())
    call, given = Call(op, tuple(args), dict(kwargs)), named_arguments(node)
    if given.get("b_out"):  # where the width is split, one rank adds it
        axes = (axis for split in layout_of(given["w_out"]).splits if split.dim == 2 for axis in split.axes)
        if any(rank.coordinate[axis] for axis in axes):
            return call.run(b_out=None)
    return call.run()


def run_routed_move(
    node: fx.Node, rank: Rank, group: Group, x: Tensor, route: Route | None
) -> Tensor | Route:
    routing = move_of(node).routing
    assert routing is not None
    if route is None:
        return _route(_without_padding(x, arg(node, 0)[0], rank), routing, rank, group)
    if routing.way == "out":
        x = x if x.dtype.is_floating_point else x.to(torch.int32)
        if isinstance(x.shape[0], int) and not x.shape[0]:  # Inductor refuses any index into no rows
            x = x.new_zeros(1, *x.shape[1:])
        sent = aten._unsafe_index(x, [route.tokens])
        start = ALL_TO_ALL_ROWS(
            sent, route.incoming, route.outgoing, route.arriving_rows.shape[0], group.name
        )
        return collectives.wait_tensor(start)
    start = ALL_TO_ALL_ROWS(x, route.outgoing, route.incoming, route.tokens.shape[0], group.name)
    return add_returned(collectives.wait_tensor(start), route.tokens, route.wanted.shape[1])


def _without_padding(ids: Tensor, node: fx.Node, rank: Rank) -> Tensor:
    """A row of padding chooses no expert."""
    real = None if info(node).is_private else real_rows(layout_of(node), 0, rank, ids.device)
    return ids if real is None else torch.where(real.unsqueeze(1), ids.long(), -1)


def _run_of(layout: Layout, rank: Rank) -> tuple[int, int]:
    first, end = spans_of(layout, 0, rank) or (0, 0)
    return first, end


@functools.lru_cache(maxsize=256)
def _owners(layout: Layout, axes: tuple[Axis, ...], place: tuple[tuple[Axis, int], ...]) -> tuple[int, ...]:
    """For each expert that the ranks along `axes` hold, its coordinate on the first. Others get -1."""
    owners = [-1] * layout.shape[0]
    for peer in coordinates(axes):
        first, end = _run_of(layout, Rank(dict(place) | peer))
        owners[first:end] = [peer[axes[0]]] * (end - first)
    return tuple(owners)


def _route(ids: Tensor, routing: Routing, rank: Rank, group: Group) -> Route:
    assert routing.experts is not None
    ranks, choices = len(group.indices), ids.shape[1]
    part, parts = routing.part
    if parts > 1:
        is_in_part = torch.arange(ids.shape[0], device=ids.device) % parts == part
        ids = torch.where(is_in_part.unsqueeze(1), ids.long(), -1)
    owners = _owners(routing.experts, routing.axes, tuple(rank.coordinate.items()))
    wanted, sent = count_routes(ids, [group.ranks[x] if x >= 0 else x for x in owners], ranks)
    received = collectives.wait_tensor(
        collectives.all_to_all_single(sent, [1] * ranks, [1] * ranks, group.name)
    )
    route = Route(wanted, *plan_route(wanted, sent, received))
    # For reports and estimates, the sizes under even routing.
    tokens, share = traced_size(ids.shape[0]) * ranks / parts, 1 - owners.count(-1) / len(owners)
    if has_data_dependent_size(ids):  # an earlier hop chose these
        tokens = tokens / (chance_of_any(len(owners), share, choices) or 1)
    for sized in (route.tokens, route.arriving_rows):
        expect_size(sized.shape[0], math.ceil(tokens * chance_of_any(len(owners), share / ranks, choices)))
    expect_size(route.arriving_slots.shape[0], math.ceil(tokens * choices * share / ranks))
    return route
