"""Inputs that are converted in each call: parameters, other sharded tensors, and tensors in flight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile import compat
from tpcompile.compat import AsyncCollectiveTensor, real_object, tree_leaves
from tpcompile.compat.dtensors import spec_of
from tpcompile.compat.guards import trace_as_contents_of
from tpcompile.errors import ShardingError
from tpcompile.model.gathered import refuse_traced_writes, watch_weights
from tpcompile.model.parameter.base import GlobalTensor, shard_for_ops, wrap, writes_on
from tpcompile.model.parameter.gathering import ASSIGNMENTS
from tpcompile.model.parameter.views import GlobalView, renewed
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS

from ..ir.dynamo_graph import all_nodes, example_of
from .compilation import Compilation, Run


def check_weight_writes(compilation: Compilation) -> None:
    compilation.call.weight_outputs = refuse_traced_writes(compilation.module, list(compilation.inputs))


def track_weights(compilation: Compilation, run: Run) -> Run:
    return watch_weights(run, list(compilation.inputs), compilation.call.weight_outputs)


def find_converted_inputs(compilation: Compilation) -> None:
    """A view or a non-leaf, such as `weight[:4]`, must get the class that AOTAutograd traced."""
    module, call = compilation.module, compilation.call
    call.write_counts = [writes_on(mesh) for mesh in _written_meshes(module)]
    placeholders = module.graph.find_nodes(op="placeholder")
    for i, (x, node) in enumerate(zip(compilation.inputs, placeholders, strict=True)):
        if isinstance(x, GlobalTensor) and type(x) is not type(example_of(node)):
            if type(x) is GlobalView and call.write_counts:
                raise ShardingError(
                    "Compiled code that writes to sharded tensors cannot take a view of a split one, since "
                    "a write would not reach the shards. Write outside the compiled code, or pass a clone."
                )
            call.converted_inputs[i] = type(example_of(node))


def convert_inputs(compilation: Compilation, run: Run) -> Run:
    """It also counts the graph's writes to weights, such as those of a compiled optimizer."""
    kinds, counts = compilation.call.converted_inputs, compilation.call.write_counts

    def converting(*args: Any) -> Any:
        for each in counts:
            each.count += 1
        converted = list(args)
        for i, kind in kinds.items():
            converted[i] = wrap(shard_for_ops(renewed(args[i])), spec_of(args[i]), kind)
        return run(*converted)

    return converting if kinds or counts else run


def _written_meshes(module: fx.GraphModule) -> set[DeviceMesh]:
    """By the ops' names, since a traced DTensor does not count its writes."""
    meshes = set()
    for node in all_nodes(module):
        name = str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""
        if name.partition(".")[0].endswith("_") or f"__{name}__" in ASSIGNMENTS or name == "setitem":
            for x in map(example_of, tree_leaves(node.args[:1])):
                if isinstance(x, GlobalTensor):
                    meshes.add(real_object(x.device_mesh))
    return meshes


def trace_local_parameters(compilation: Compilation) -> None:
    """Where the graph reads only a parameter's shard, the shard becomes its input.

    That takes DTensor's bookkeeping out of each call. With one token, it rivals the arithmetic.
    """
    module = compilation.module
    placeholders = module.graph.find_nodes(op="placeholder")
    parameters = {i: node for i, node in enumerate(placeholders) if _is_static_parameter(node)}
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


def _is_static_parameter(node: fx.Node) -> bool:
    """Or a KV cache in a buffer."""
    x, reads = example_of(node), (read for user in node.users for read in user.users)
    is_cache = any(y.target is FROM_SHARDS and annotation_of(str(y.args[1])).kind == "cache" for y in reads)
    return (
        isinstance(x, DTensor)
        and (isinstance(x, torch.nn.Parameter) or is_cache)
        and all(type(n) is int for n in x.shape)
    )


def _only_its_shard_is_read(parameter: fx.Node) -> bool:
    """Where a gradient must find its way back, AOTAutograd has to see the DTensor."""
    return bool(parameter.users) and all(
        (user.op, user.target) == ("call_method", "to_local") and not example_of(user).requires_grad
        for user in parameter.users
    )


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: AsyncCollectiveTensor) -> torch.Tensor:
        return x.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def trace_awaited_inputs(compilation: Compilation) -> None:
    """Finds the inputs that uncompiled DTensor code has left in flight, such as a row-parallel embedding's.

    AOTAutograd would unwrap them behind autograd's back, and their gradient would be lost or misrouted.
    """
    compilation.inputs = inputs = list(compilation.inputs)
    for i, x in enumerate(inputs):
        if isinstance(x, AsyncCollectiveTensor):
            inputs[i] = trace_as_contents_of(x)
            compilation.call.awaited_inputs.append(i)


def await_inputs(compilation: Compilation, run: Run) -> Run:
    positions = compilation.call.awaited_inputs
    return (lambda *args: run(*awaited(args, positions))) if positions else run


def awaited(arguments: Sequence[Any], positions: list[int]) -> list[Any]:
    plain = list(arguments)
    for i in positions:
        if isinstance(plain[i], AsyncCollectiveTensor):  # Dynamo's guards also admit a plain one
            plain[i] = _Wait.apply(plain[i])
    return plain
