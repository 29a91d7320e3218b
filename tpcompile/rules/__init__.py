"""Sharding rules. To add an op, register a function with `@rule` in the file for its kind."""

import torch

from ..torch_internals import OpOverload, schema_of
from . import attention, creation, indexing, matmul, pointwise, random, reductions, views, windows  # noqa: F401
from .call import Call, shape_of
from .local import run_local
from .rule import RULES, Rule
from .strategy import Strategy

__all__ = ["Call", "Rule", "Strategy", "has_rule", "rule_for", "run_local", "shape_of"]


def has_rule(op: object) -> bool:
    if not isinstance(op, OpOverload) or schema_of(op).is_mutable:
        return False
    return op in RULES or (
        torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    )


def rule_for(call: Call) -> Rule | None:
    return RULES.get(call.op, pointwise.pointwise)(call) if has_rule(call.op) else None
