"""What an op on a sharded tensor means while PyTorch's compiler traces it, as on one from `parameters()`."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import read_full, write_full
from tpcompile.api.specs import SPLITS
from tpcompile.compat import is_fake, memory_of, tree_leaves, tree_map_only, without_subclass_overrides
from tpcompile.compat.dtensors import layout_of, local_tensor, new_spec
from tpcompile.compat.hooks import accumulation_hooks
from tpcompile.compat.placements import has_sections, on_dim
from tpcompile.errors import ShardingError

from .base import TRACED, TRACED_GRADIENT, as_global, handles, name_of, replicated, wrap
from .gathering import ASSIGNMENTS, gives_plain_results, targets_of
from .pointwise import is_pointwise

# PyTorch's own machinery calls these, and relies on what DTensor does.
_AUTOGRAD = ("grad", "_grad", "backward", "register_hook", "register_post_accumulate_grad_hook")
_LAYOUT = (
    *("detach", "data", "view", "view_as", "as_strided"),
    *("clone", "contiguous", "empty_like", "zeros_like"),
)
_KEEP_SECTIONS = (
    *("detach", "data", "clone", "contiguous", "empty_like", "zeros_like", "ones_like", "full_like"),
    *("to", "float", "double", "half", "bfloat16"),
)
_VIEWS = ("__getitem__", "narrow", "select", "unsqueeze", "t", "transpose", "permute")


@handles(TRACED)
def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An op of the model reads full tensors. An op of an optimizer is left to DTensor, and runs on shards."""
    with without_subclass_overrides():
        name, tensors = name_of(func), [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        ours = [x for x in tensors if isinstance(x, DTensor)]
        if name in _AUTOGRAD or name.endswith("=") or not ours:
            return func(*args, **kwargs)
        is_plain = gives_plain_results(tensors)
        records = torch.is_grad_enabled() and any(x.requires_grad for x in ours)
        written = [x for x in targets_of(func, args, kwargs) if isinstance(x, DTensor)]
        is_dtensors = name in _LAYOUT or not (is_plain or (records and not written))
        if is_dtensors and is_fake(ours[0]) and any(has_sections(x.placements) for x in ours):
            if name in _VIEWS and (view := _view_of_whole_sections(func, args, kwargs)) is not None:
                return view
            if name in ("view", "view_as") and func(_on_meta(args[0]), *args[1:]).shape == args[0].shape:
                return as_global(torch.ops.aten.alias.default(args[0]))
            is_dtensors = _keeps_sections(name, args, kwargs)
        if is_dtensors or not is_fake(ours[0]):
            return tree_map_only(DTensor, as_global, func(*args, **kwargs))
        return _on_full_tensors(func, args, kwargs, written, None if is_plain else ours[0].device_mesh)


def _on_full_tensors(func: Any, args: Any, kwargs: dict[str, Any], written: list[DTensor], mesh: Any) -> Any:
    """Without a `mesh`, new results are plain."""
    ours = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, DTensor)}
    fulls = {key: read_full(x, "weight") for key, x in ours.items()}
    fulls |= {id(x): fulls[id(x)].clone() for x in written}
    args, kwargs = tree_map_only(DTensor, lambda x: fulls[id(x)], (args, kwargs))
    results = func(*args, **kwargs)
    for x in written:
        if fulls[id(x)].requires_grad or any(placement.is_partial() for placement in x.placements):
            raise ShardingError(
                f"Compiled code cannot write to this sharded tensor with {name_of(func)}, since it is a "
                "partial sum or gradients are recorded. Write under torch.no_grad(), or to a clone."
            )
        write_full(x, fulls[id(x)], "weight")

    def placed(result: torch.Tensor) -> Any:
        target = next((x for x in written if fulls[id(x)] is result), None)
        return target if target is not None else result if mesh is None else replicated(result, mesh)

    return tree_map_only(torch.Tensor, placed, results)


def _keeps_sections(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether DTensor gets this op right without knowing which rows a rank holds."""
    base = name.removeprefix("_foreach_")
    base = base if base.endswith("__") else base.removesuffix("_")
    if base in ("norm", "linalg_vector_norm"):
        return len(args) < 3 and kwargs.get("dim") is None
    if not (
        base in _KEEP_SECTIONS or base in ASSIGNMENTS or name.startswith("_fused_") or is_pointwise(base)
    ):
        return False
    operands = [x if isinstance(x, list | tuple) else [x] for x in (*args, *kwargs.values())]
    rows = ([each[i] for each in operands if i < len(each)] for i in range(max(map(len, operands))))
    return all(len({layout_of(x) for x in row if isinstance(x, DTensor) and x.ndim}) < 2 for row in rows)


def _on_meta(x: DTensor) -> torch.Tensor:
    return torch.empty(x.shape, device="meta")


def _view_of_whole_sections(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view of the shard, so that writes reach it. None for a view of only some of a split dimension."""
    if not args or len([x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]) > 1:
        return None
    x, like = args[0], _on_meta(args[0])
    view, placements = func(like, *args[1:], **kwargs), list(x.placements)
    dims = list(zip(view.shape, view.stride(), strict=True))
    for i, placement in enumerate(placements):
        if isinstance(placement, SPLITS):
            if (whole := (x.shape[placement.dim], like.stride(placement.dim))) not in dims:
                return None
            placements[i] = on_dim(placement, dims.index(whole))
    if memory_of(view) != memory_of(like):
        return None
    spec = new_spec(x.device_mesh, placements, view.shape, view.stride(), x.dtype)
    return wrap(func(local_tensor(x), *args[1:], **kwargs).detach(), spec)


@handles(TRACED_GRADIENT)
def _gradient_for_guards(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Dynamo's guards bypass our `grad` property, so a hook gives each later gradient our class at once."""
    with without_subclass_overrides():
        if is_fake(x := args[0]):
            return func(x)
        if x.is_leaf and x.requires_grad and _read_gradient not in accumulation_hooks(x).values():
            x.register_post_accumulate_grad_hook(_read_gradient)
        return as_global(func(x))


def _read_gradient(x: DTensor) -> None:
    as_global(x.grad)
