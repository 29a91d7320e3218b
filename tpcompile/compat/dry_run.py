"""What Dynamo and AOTAutograd know about a graph's place in the program."""

from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode


def input_number(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph a tensor input of the joint graph is, or is the shard of."""
    label = placeholder.meta.get("desc")
    while isinstance(label, SubclassGetAttrAOTInput):
        label = label.base
    is_tensor = isinstance(placeholder.meta.get("val"), torch.Tensor)
    return label.idx if is_tensor and isinstance(label, PlainAOTInput) else None


def graph_break_of(module: fx.GraphModule) -> str | None:
    """Why and where Dynamo ended this graph, if its function goes on."""
    why = getattr(module, "compile_subgraph_reason", None)
    if why is None or not why.graph_break:
        return None
    place = f" ({why.user_stack[-1].filename}:{why.user_stack[-1].lineno})" if why.user_stack else ""
    return why.reason.strip().partition("\n")[0] + place


def needs_values(error: BaseException | None) -> bool:
    return isinstance(error, DataDependentOutputException | GuardOnDataDependentSymNode)


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules
