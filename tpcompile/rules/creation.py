"""Ops that make a tensor from nothing, so that each rank can make just its share."""

import torch

from tpcompile.compat import aten, prims
from tpcompile.shards import global_indices

from .call import Call
from .local import Local
from .rule import Rule, numbered, rule


def _fill_locally(local: Local) -> torch.Tensor:
    return local.call.run(size=local.shape())


@rule(aten.full.default, aten.empty.memory_format)
def full(call: Call) -> Rule:
    return Rule.of(call, [], [numbered(call.result)], local=_fill_locally)


def _count_locally(local: Local) -> torch.Tensor:
    named, like = local.call.named, local.call.result
    index = global_indices(local.strategy.results[0], 0, local.rank, like.device)
    return (index * named["step"] + named["start"]).to(like.dtype)


@rule(prims.iota.default)
def iota(call: Call) -> Rule:
    return Rule.of(call, [], ["i"], local=_count_locally)
