"""Ops that make a tensor from nothing, so that each rank can make just its share."""

import torch

from tpcompile.compat import aten, prims
from tpcompile.shards import global_indices

from .call import Call, shape_of
from .local import Local
from .rule import Rule, numbered, rule


def _fill_locally(local: Local) -> torch.Tensor:
    return local.call.run(size=local.shape())


@rule(aten.full.default, aten.empty.memory_format)
def full(call: Call) -> Rule:
    return Rule.of(call, [], [numbered(call.result)], local=_fill_locally)


def _allocate_locally(local: Local) -> torch.Tensor:
    """A shard may have any strides. An op that depends on them gets the full tensor, laid out as traced."""
    like = local.call.result
    return torch.empty(local.shape(), dtype=like.dtype, device=like.device)


@rule(aten.empty_strided.default, aten.new_empty_strided.default)
def empty_strided(call: Call) -> Rule:
    """An operand only lends its dtype and device. It may stay split where it has the result's sizes."""
    sizes = dict(enumerate(shape_of(call.result)))
    operands = [
        [i if sizes.get(i) == size else None for i, size in enumerate(shape_of(x))] for x in call.operands
    ]
    return Rule.of(call, operands, [numbered(call.result)], local=_allocate_locally)


def _count_locally(local: Local) -> torch.Tensor:
    named, like = local.call.named, local.call.result
    index = global_indices(local.strategy.results[0], 0, local.rank, like.device)
    return (index * named["step"] + named["start"]).to(like.dtype)


@rule(prims.iota.default)
def iota(call: Call) -> Rule:
    return Rule.of(call, [], ["i"], local=_count_locally)
