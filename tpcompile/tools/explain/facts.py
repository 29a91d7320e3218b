"""What a loaded model says about itself."""

from collections import Counter
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import recorded_mark
from tpcompile.api.parallelize import plan_of
from tpcompile.api.plan import Plan, folded, matching
from tpcompile.compat import tree_leaves
from tpcompile.tools.loading import Loaded
from tpcompile.tools.setting import Setting


def _tensors(loaded: Loaded) -> list[torch.Tensor]:
    return [x for x in tree_leaves((loaded.args, loaded.kwargs)) if isinstance(x, torch.Tensor) and x.ndim]


def as_used(setting: Setting, loaded: Loaded) -> Setting:
    """A function may have made inputs of its own. An image has no length."""
    shape = next((x.shape for x in _tensors(loaded)), torch.Size())
    dtypes = Counter(str(p.dtype).removeprefix("torch.") for p in loaded.model.parameters())
    return replace(
        setting,
        batch=shape[0] if shape else None,
        length=shape[1] if len(shape) in (2, 3) else None,
        dtype=max(dtypes, key=dtypes.__getitem__, default=setting.dtype),
    )


def stored_plan(model: nn.Module) -> Plan:
    """A function that shards its model with DTensor's own tools leaves some parameters plain."""
    entries = {}
    for name, parameter in model.named_parameters():
        (entries[name],) = (
            plan_of(nn.ParameterList([parameter])).values()
            if isinstance(parameter, DTensor)
            else [(None,) * parameter.ndim]
        )
    return folded(entries)


def origins_of(loaded: Loaded) -> dict[str, str]:
    names, keys = dict(loaded.model.named_parameters(remove_duplicate=False)), dict[nn.Parameter, str]()
    for key, entry in (loaded.plan or {}).items():
        for name in (
            *matching(key, names),
            *matching(f"{key}.weight", names),
            *matching(f"{key}.bias", names),
        ):
            keys.setdefault(names[name], f"the plan's entry {key!r}: {entry!r}")

    def origin(parameter: nn.Parameter) -> str:
        if isinstance(parameter, DTensor) or recorded_mark(parameter) is not None:
            return "the model's own annotation"
        return keys.get(parameter, "the inferred plan" if loaded.plan is None else "no entry of the plan")

    return {name: origin(parameter) for name, parameter in names.items()}
