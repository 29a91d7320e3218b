"""Sharding rules, in a file for each kind of op. docs/extending.md says how to add one."""

# ruff: noqa: F401

import torch

from tpcompile.compat import OpOverload, schema_of

from . import (
    attention,
    convolution,
    creation,
    experts,
    flex,
    indexing,
    matmul,
    pointwise,
    random,
    reductions,
    scaled,
    views,
    windows,
)
from .call import Call, shape_of
from .local import run_local
from .rule import RULES, Rule, RuleMaker
from .strategy import Strategy


def has_rule(op: object) -> bool:
    return _maker(op) is not None


def rule_for(call: Call) -> Rule | None:
    maker = _maker(call.op)
    return maker(call) if maker else None


def _maker(op: object) -> RuleMaker | None:
    if not isinstance(op, OpOverload) or schema_of(op).is_mutable:
        return None
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return RULES.get(op) or RULES.get(op.name()) or (pointwise.pointwise if is_pointwise else None)
