"""What an op on a sharded tensor means while PyTorch's compiler traces it, as on one from `parameters()`."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import read_full
from tpcompile.compat import is_fake, tree_leaves, tree_map_only, without_subclass_overrides
from tpcompile.compat.hooks import accumulation_hooks

from .base import TRACED, TRACED_GRADIENT, as_global, handles, name_of, replicated
from .gathering import gives_plain_results, targets_of

# PyTorch's own machinery calls these, and relies on what DTensor does.
_AUTOGRAD = ("grad", "_grad", "backward", "register_hook", "register_post_accumulate_grad_hook")
_LAYOUT = (
    *("detach", "data", "view", "view_as", "as_strided"),
    *("clone", "contiguous", "empty_like", "zeros_like"),
)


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
        writes = any(isinstance(x, DTensor) for x in targets_of(func, args, kwargs))
        if writes or name in _LAYOUT or not (is_plain or records) or not is_fake(ours[0]):
            return tree_map_only(DTensor, as_global, func(*args, **kwargs))
        args, kwargs = tree_map_only(DTensor, lambda x: read_full(x, "weight"), (args, kwargs))
        results = func(*args, **kwargs)
        mesh = ours[0].device_mesh
        return results if is_plain else tree_map_only(torch.Tensor, lambda x: replicated(x, mesh), results)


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
