"""Convolutions and pooling. Batches and channels split, and positions do not."""

from typing import Any

import torch

from tpcompile.compat import aten
from tpcompile.layout.sizes import divide

from .call import Call, shape_of
from .local import Local
from .rule import Rule, rule


@rule(aten.convolution.default, aten.convolution_backward.default)
def convolution(call: Call) -> Rule | None:
    named, groups = call.named, call.named["groups"]
    per_group = divide(shape_of(named["weight"])[0], groups) if isinstance(groups, int) else None
    if per_group is None:  # the groups or the channels are dynamic
        return None
    space = [None] * (named["input"].ndim - 2)
    inputs, outputs = (["group", "in"], ["group", "out"]) if groups > 1 else ("in", "out")
    output = ["batch", outputs, *space]
    labels: dict[str, list[Any]] = {
        "input": ["batch", inputs, *space],
        "weight": [inputs, "out", *space] if named["transposed"] else [outputs, "in", *space],
        "bias": [outputs],
        "grad_output": output,
    }
    sizes = {"group": groups, "in" if named["transposed"] else "out": per_group}
    gradients = zip(("input", "weight", "bias"), call.results, strict=False)
    return Rule.of(
        call,
        [labels[name] for name, x in named.items() if isinstance(x, torch.Tensor)],
        [None if x is None else labels[name] for name, x in gradients]
        if "grad_output" in named
        else [output],
        sizes=sizes if groups > 1 else None,
        whole=["in", "out"] if groups > 1 else ["in"],
        local=_convolve_locally,
        is_contraction=True,
    )


def _convolve_locally(local: Local) -> Any:
    call, changes = local.call, {}
    if call.named["groups"] > 1:
        changes["groups"] = local.rank.shape(local.strategy.factors)[0]
    if "bias_sizes" in call.named:
        changes["bias_sizes"] = None if call.results[2] is None else local.shape(2)
    return call.run(**changes)


@rule(aten.avg_pool2d.default, aten.avg_pool2d_backward.default)
@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default)
def pooling(call: Call) -> Rule:
    labels = [*range(call.result.ndim - 2), None, None]
    return Rule.of(call, [labels] * len(call.operands), [labels])
