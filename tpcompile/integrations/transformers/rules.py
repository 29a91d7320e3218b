"""The sharding rule of the ops that transformers' experts call in place of `_grouped_mm`, except in bf16."""

from tpcompile.rules import Call, Rule
from tpcompile.rules.rule import rule


@rule("transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward")
def grouped_matmul_by_loop(call: Call) -> Rule:
    if len(call.operands) == 3:
        return Rule.of(call, ["mk", "gkn", "g"], ["mn"], whole="gm", linear=[[0], [1]], is_contraction=True)
    return Rule.of(call, ["mk", "gkn", "g", "mn"], ["mk", "gkn"], whole="gm", is_contraction=True)
