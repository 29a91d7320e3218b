"""Takes DTensor's bookkeeping for parameters out of each call. With one token, it rivals the arithmetic."""

from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from tpcompile import compat
from tpcompile.compiler.ir.dynamo_graph import example_of

from .compilation import Compilation, Run


def trace_local_parameters(compilation: Compilation) -> None:
    """Where the graph reads only a parameter's shard, the shard becomes its input."""
    module = compilation.module
    placeholders = module.graph.find_nodes(op="placeholder")
    parameters = {i: node for i, node in enumerate(placeholders) if _is_static_parameter(example_of(node))}
    compat.merge_spec_guards(list(parameters.values()))
    positions = [i for i, node in parameters.items() if _only_its_shard_is_read(node)]
    if not positions:
        return
    for i in positions:
        for user in list(placeholders[i].users):
            user.replace_all_uses_with(placeholders[i])
            module.graph.erase_node(user)
        compat.stand_for_local_tensor(placeholders[i])
    module.recompile()
    compilation.inputs = compat.with_local_tensors(compilation.inputs, positions)
    compilation.call.unwrapped_inputs = positions


def unwrap_parameters(compilation: Compilation, run: Run) -> Run:
    unwrap, positions = compat.with_local_tensors, compilation.call.unwrapped_inputs
    return (lambda *args: run(*unwrap(args, positions))) if positions else run


def _is_static_parameter(x: Any) -> bool:
    return (
        isinstance(x, DTensor) and isinstance(x, torch.nn.Parameter) and all(type(n) is int for n in x.shape)
    )


def _only_its_shard_is_read(parameter: fx.Node) -> bool:
    """Where a gradient must find its way back, AOTAutograd has to see the DTensor."""
    return bool(parameter.users) and all(
        (user.op, user.target) == ("call_method", "to_local") and not example_of(user).requires_grad
        for user in parameter.users
    )
