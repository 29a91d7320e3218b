"""The ops of a mixture of experts: t tokens, k choices, e experts, h features, and an expert's width g x i.

Rows that are sorted by expert are a rank's own, so all ops of one mixture must be split alike. Propagation
therefore does not choose among their strategies: `compiler/sharding/experts.py` fixes them. The rules tell
the walks through the dataflow which dimensions belong together, so e counts as whole.
"""

from typing import Any

from tpcompile.experts.ops import EXPERTS_BACKWARD, EXPERTS_FORWARD, EXPERTS_OUTER, SORT_SCORES, SORT_SLOTS

from .call import Call, shape_of
from .rule import Rule, rule

_PACKED = {"plain": "i", "halves": ["g", "i"], "interleaved": ["i", "g"]}


@rule(EXPERTS_FORWARD, EXPERTS_BACKWARD)
def experts(call: Call) -> Rule:
    given, packed = call.named, _PACKED[call.named["packing"]]
    labels: dict[str, Any] = {
        **dict.fromkeys(["x", "dy"], "th"),
        **dict.fromkeys(["hidden", "order", "offsets"]),
        "scores": "tk",
        "w_in": ["e", packed if given["w_up"] is None else "i", "h"],
        "w_up": "eih",
        "b_in": ["e", packed],
        "w_out": "ehi",
        "b_out": "eh",
    }
    operands = [labels[name] for name, x in given.items() if name in labels and x is not None]
    results = ["th", None] if call.op is EXPERTS_FORWARD else ["th", "tk", None, None]
    sizes = {"i": shape_of(given["w_out"])[2], "g": 2}
    return Rule.of(call, operands, results, sizes=sizes, whole="egkh", is_contraction=True)


@rule(EXPERTS_OUTER)
def outer(call: Call) -> Rule:
    return Rule.of(call, [None, [None] * 2, None, None], [[None] * 3])


@rule(SORT_SLOTS, SORT_SCORES)
def sort(call: Call) -> Rule:
    return Rule.of(call, ["tk", None][: len(call.operands)], [None] * len(call.results), whole="k")
