"""Runs one rank's share of an op under a strategy: empty shards and padding are handled here for all."""

from dataclasses import dataclass
from typing import Any

import torch

from tpcompile.layout import Layout
from tpcompile.shards import Rank, identity, real_rows

from .call import Call
from .rule import Rule
from .strategy import Strategy


@dataclass(frozen=True)
class Local:
    """What a rule's `local` function sees. `call` has this rank's operands and the global result."""

    call: Call
    rule: Rule
    strategy: Strategy
    rank: Rank

    @property
    def x(self) -> torch.Tensor:
        return self.call.operands[0]

    def shape(self, result: int = 0) -> list[Any]:
        return self.rank.shape(self.strategy.results[result])


def is_split(layout: Layout, dim: int) -> bool:
    return any(split.dim == dim for split in layout.splits)


def run_local(call: Call, rule: Rule, strategy: Strategy, rank: Rank) -> Any:
    if any(not split.owned(rank.coordinate) for split in strategy.factors.splits):
        return _without_work(Local(call, rule, strategy, rank))
    if any(split.digit.length is not None for split in strategy.factors.splits):
        call = call.with_operands(_masked(call, rule, strategy, rank, i) for i in range(len(call.operands)))
    return rule.local(Local(call, rule, strategy, rank)) if rule.local else call.run()


def _without_work(local: Local) -> Any:
    """The results on a rank whose shard is empty, since many ops refuse or crash on empty operands."""
    call, rule = local.call, local.rule
    if rule.addend is not None:
        addend = call.operands[rule.addend]
        if 0 not in local.strategy.results[0].local_shape(local.rank.coordinate):
            return addend.to(call.result.dtype).expand(local.shape()).clone()
    results = [
        torch.full(local.shape(i), identity(rule.reduction, like.dtype), dtype=like.dtype, device=like.device)
        if isinstance(like, torch.Tensor)
        else like
        for i, like in enumerate(call.results)
    ]
    return results if isinstance(call.result, list | tuple) else results[0]


def _masked(call: Call, rule: Rule, strategy: Strategy, rank: Rank, i: int) -> torch.Tensor:
    """Padding holds garbage. `where` hides it; a product would keep its NaNs."""
    x, guarded = call.operands[i], dict(rule.guarded)
    padded = {split.dim for split in strategy.factors.splits if split.digit.length is not None}
    for number, dim in enumerate(rule.operands[i].dims or ()):
        if padded.intersection(dim.factors) & (padded if i in guarded else rule.reduced):
            real = real_rows(strategy.operands[i], number, rank, x.device)
            assert real is not None
            fill = guarded.get(i, identity(rule.reduction, x.dtype))
            x = torch.where(real.view(-1, *[1] * (x.ndim - number - 1)), x, x.new_full((), fill))
    return x
