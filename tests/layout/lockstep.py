"""Runs the exchanges of a reshard on all ranks of a simulated mesh, and answers their collectives."""

import functools
from typing import Any

import torch

from tpcompile.layout import Layout, plan_reshard
from tpcompile.runtime.exchange import COMBINE, Exchange, Resharding, run_step
from tpcompile.shards import Rank


def reshard(world, shards: list[torch.Tensor], source: Layout, target: Layout) -> list[torch.Tensor]:
    for step in plan_reshard(source, target):
        runs = [run_step(x, step, rank) for x, rank in zip(shards, world.ranks, strict=True)]
        asked = [_advance(run, None) for run in runs]
        shards = [
            request
            if torch.is_tensor(request)
            else _advance(run, _answer([asked[p] for p in world.peers(rank, [request.axis])], rank))
            for run, request, rank in zip(runs, asked, world.ranks, strict=True)
        ]
    return shards


def _advance(run: Resharding, answer: Any) -> Any:
    try:
        return run.send(answer)
    except StopIteration as done:
        return done.value


def _answer(requests: list[Exchange], rank: Rank) -> list[torch.Tensor]:
    me = rank.coordinate[requests[0].axis]
    kind, mine = requests[me].kind, requests[me]
    assert all(request.kind == kind for request in requests)
    if kind == "all_to_all":
        assert [request.data[me].numel() for request in requests] == list(mine.incoming)
        return [request.data[me] for request in requests]
    stacked = torch.stack([request.data[0] for request in requests])
    if kind == "all_gather":
        return [stacked]
    total = functools.reduce(COMBINE[mine.reduction], stacked)
    return [total if kind == "all_reduce" else total[me]]
