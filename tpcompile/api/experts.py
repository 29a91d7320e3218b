"""Finds the parameters that hold one weight for each expert, and shares the experts out among the ranks."""

from collections.abc import Iterator
from typing import TypeAlias

from torch import fx, nn
from torch.distributed.tensor import DTensor

from tpcompile.compiler.importing.experts.match import GROUPED_PRODUCTS
from tpcompile.compiler.ir.program import name_of, named_arguments, value_of
from tpcompile.errors import ShardingError
from tpcompile.experts.ops import EXPERTS_FORWARD
from tpcompile.integrations.peft import plan_behind_adapters
from tpcompile.integrations.transformers.models import own_expert_plan
from tpcompile.model.distribute import was_parallelized
from tpcompile.runtime.annotation import AxisShard

from .resolve import Resolution

Traced: TypeAlias = tuple[fx.GraphModule, dict[fx.Node, nn.Parameter]]
Shardings: TypeAlias = dict[nn.Parameter, tuple[AxisShard, ...]]


def expert_shardings(resolution: Resolution, traced: Traced | None) -> Shardings:
    """Of the experts that are not stored yet. A style that asks for them may also settle their axes."""
    model, roles = resolution.model, resolution.roles
    found = list(resolution.experts)
    if roles.expert_parallel and not found:
        found = list(_traced_experts(*traced) if traced else ()) or own_experts(resolution)
        if not found and not was_parallelized(model):
            raise _none_found(traced is not None)
    names = roles.expert_parallel
    if found and not names:
        tensor_axis = resolution.tensor_axis
        names = roles.token_axes if tensor_axis is None else (resolution.mesh[tensor_axis].name,)
        if tensor_axis is None:
            resolution.roles = roles._replace(expert_parallel=names)
    shards = tuple(AxisShard(i, 0) for i, axis in enumerate(resolution.mesh) if axis.name in names)
    return {p: shards for p in found if not isinstance(p, DTensor)}


def joined(by_expert: tuple[AxisShard, ...], planned: tuple[AxisShard, ...]) -> tuple[AxisShard, ...]:
    """The experts' axes split the experts, whatever the plan says. The other axes follow the plan."""
    taken = {shard.axis for shard in by_expert}
    return tuple(sorted([*by_expert, *(x for x in planned if x.axis not in taken)], key=lambda x: x.axis))


def own_experts(resolution: Resolution) -> list[nn.Parameter]:
    own = Resolution(resolution.model, resolution.mesh, resolution.roles)
    plan = {key: style for key, style in own_expert_plan(own.model).items() if style == "grouped_gemm"}
    own.add_plan(plan_behind_adapters(own.model, plan), strict=False)
    return own.experts


def _traced_experts(module: fx.GraphModule, weights: dict[fx.Node, nn.Parameter]) -> Iterator[nn.Parameter]:
    """Those of the experts' op, and those of any other grouped or batched product."""
    for node in module.graph.nodes:
        if node.target is EXPERTS_FORWARD:
            operands = [x for name, x in named_arguments(node).items() if name[:2] in ("w_", "b_") and x]
        else:
            is_product = name_of(node.target).strip("_") in ("bmm", "baddbmm", *GROUPED_PRODUCTS)
            operands = [x for x in node.all_input_nodes if is_product and value_of(x).ndim == 3]
        for operand in operands:
            like = value_of(operand)
            for weight in (weights[x] for x in _inputs_behind(operand, weights)):
                if weight.ndim == like.ndim and weight.shape[0] == like.shape[0]:
                    yield weight


def _inputs_behind(node: fx.Node, weights: dict[fx.Node, nn.Parameter]) -> list[fx.Node]:
    """The weights from which it is computed, or none if anything else enters."""
    seen, stack = {node}, [node]
    while stack:
        if (each := stack.pop()).op == "placeholder" and each not in weights:
            return []
        stack += (x for x in each.all_input_nodes if x not in seen)
        seen.update(each.all_input_nodes)
    return [x for x in sorted(seen) if x in weights]


def _none_found(is_traced: bool) -> ShardingError:
    if not is_traced:
        return ShardingError(
            "expert_parallel does not know which weights are the experts'. Pass example_inputs=..., or give "
            "them the style 'grouped_gemm' in the plan."
        )
    return ShardingError(
        "expert_parallel finds no experts. Their weights must be stacked in dimension 0, and meet their "
        "tokens in a grouped or batched product. For a Hugging Face model, first call "
        "model.set_experts_implementation('grouped_mm'). If the model has no experts, leave the role out."
    )
