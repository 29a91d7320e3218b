"""Sends each token once to every rank that holds one of its experts, and nowhere else.

The ranks first tell each other how many rows will come. The host then reads those counts, so that every
buffer is as large as the routing needs, however skewed that is. The counts stay in tensors: as symbolic
sizes, two for each rank and layer, they would slow the compile.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat import collectives
from tpcompile.compat.sizes import data_dependent_size

from .groups import add_by_token


@functools.lru_cache(maxsize=256)
def _table(owners: tuple[int, ...], ranks: int, device: torch.device) -> Tensor:
    """With a last entry for every id that names no expert."""
    return torch.tensor([ranks if owner < 0 else owner for owner in (*owners, -1)], device=device)


@torch.library.custom_op("tpcompile::count_routes", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def count_routes(ids: Tensor, owners: Sequence[int], ranks: int) -> tuple[Tensor, Tensor]:
    """Which rank wants which token, and for each rank the number of its tokens and of its slots.

    `owners` has the rank to which each expert's tokens go, or -1 if they take another way.
    """
    peers = _table(tuple(owners), ranks, ids.device)[ids.long().clamp(-1, len(owners))].T
    slots = peers.new_zeros(ranks + 1, len(ids)).scatter_add_(0, peers, torch.ones_like(peers))[:ranks]
    wanted = slots > 0
    return wanted, torch.stack([wanted.sum(1), slots.sum(1)], 1)


@count_routes.register_fake
def _(ids: Tensor, owners: Sequence[int], ranks: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ranks, ids.shape[0], dtype=torch.bool), ids.new_empty(ranks, 2, dtype=torch.int64)


@torch.library.custom_op("tpcompile::plan_route", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def plan_route(
    wanted: Tensor, sent: Tensor, received: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From what `count_routes` gave here and on the other ranks.

    The results: the token of each row that leaves. On the host, the number of rows to and from each rank.
    Last, two tensors whose lengths are the rows and the slots that arrive.
    """
    outgoing, incoming, slots = torch.stack([sent[:, 0], *received.T]).cpu()
    tokens = wanted.nonzero_static(size=int(outgoing.sum()))[:, 1].clone(
        memory_format=torch.contiguous_format
    )
    sizes = wanted.new_empty(int(incoming.sum())), wanted.new_empty(int(slots.sum()))
    return tokens, outgoing.clone(), incoming.clone(), *sizes


@plan_route.register_fake
def _(wanted: Tensor, sent: Tensor, received: Tensor) -> Any:
    leaving, arriving, slots = (data_dependent_size(wanted) for _ in range(3))
    counts = (sent.new_empty(sent.shape[0], device="cpu") for _ in range(2))
    return sent.new_empty(leaving), *counts, wanted.new_empty(arriving), wanted.new_empty(slots)


@torch.library.custom_op("tpcompile::add_returned", mutates_args=())
def add_returned(rows: Tensor, tokens: Tensor, count: int) -> Tensor:
    """For each of `count` tokens, the sum of the rows that came back for it."""
    return add_by_token(rows, tokens, count)


add_returned.register_fake(lambda rows, tokens, count: rows.new_empty(count, rows.shape[1]))


def all_to_all_rows(x: Tensor, incoming: Tensor, outgoing: Tensor, rows: int, group_name: str) -> Tensor:
    """Starts an all-to-all, as the functional op does. `rows` is the sum of `incoming`."""
    return collectives.all_to_all_single(x.contiguous(), incoming.tolist(), outgoing.tolist(), group_name)


def fake_rows(x: Tensor, incoming: Tensor, outgoing: Tensor, rows: int, group_name: str) -> Tensor:
    return x.new_empty(rows, *x.shape[1:])


ROWS_ARGUMENTS = "Tensor x, Tensor incoming, Tensor outgoing, SymInt rows, str group_name"
_library = torch.library.Library("tpcompile", "FRAGMENT")
_library.define(f"all_to_all_rows({ROWS_ARGUMENTS}) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
_library.impl("all_to_all_rows", all_to_all_rows, "CompositeExplicitAutograd")
torch.library.register_fake("tpcompile::all_to_all_rows", fake_rows, lib=_library)
# The other ranks need this one's rows even where it has no use for theirs.
ALL_TO_ALL_ROWS: Any = torch.fx.node.has_side_effect(torch.ops.tpcompile.all_to_all_rows.default)
