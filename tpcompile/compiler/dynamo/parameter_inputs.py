"""Parameters and other sharded tensors as the inputs and outputs of a graph."""

from typing import Any

from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.compat import real_object, tree_leaves
from tpcompile.compat.dtensors import spec_of
from tpcompile.compiler.ir.dynamo_graph import all_nodes, example_of
from tpcompile.errors import ShardingError
from tpcompile.model.gathered import refuse_traced_writes, watch_weights
from tpcompile.model.parameter.base import GlobalTensor, shard_for_ops, wrap, writes_on
from tpcompile.model.parameter.gathering import ASSIGNMENTS
from tpcompile.model.parameter.views import GlobalView, renewed

from .compilation import Compilation, Run


def check_weight_writes(compilation: Compilation) -> None:
    compilation.call.weight_outputs = refuse_traced_writes(compilation.module, list(compilation.inputs))


def track_weights(compilation: Compilation, run: Run) -> Run:
    return watch_weights(run, list(compilation.inputs), compilation.call.weight_outputs)


def find_converted_inputs(compilation: Compilation) -> None:
    """A view or a non-leaf, such as `weight[:4]`, must get the class that AOTAutograd traced."""
    module, call = compilation.module, compilation.call
    call.write_counts = [writes_on(mesh) for mesh in _written_meshes(module)]
    for i, (x, node) in enumerate(
        zip(compilation.inputs, module.graph.find_nodes(op="placeholder"), strict=True)
    ):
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
        return run(
            *(
                wrap(shard_for_ops(renewed(x)), spec_of(x), kinds[i]) if i in kinds else x
                for i, x in enumerate(args)
            )
        )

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
