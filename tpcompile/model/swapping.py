"""A layer that replaces a parallelized one, and takes its weights, must read them as that one did.

Libraries convert models so: torchao's float8 training makes a `Float8Linear` around each `Linear`'s weight.
"""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tpcompile.api.roles import NO_ROLES
from tpcompile.compat import own_parameters
from tpcompile.compat.ops import own_modules

from .distribute import prepare, roles_of
from .modules import adaptation_of
from .parameter.base import GlobalTensor


@functools.cache
def watch_swaps() -> None:
    """One hook for the process, since a parent, such as a `ModuleList`, need not be a module of ours."""
    register_module_module_registration_hook(_before_adding)


def _before_adding(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    old = own_modules(parent).get(name)
    if old is None or new is None or (adaptation := adaptation_of(old)) is None:
        return
    for layer in new.modules():
        has_ours = any(isinstance(p, GlobalTensor) for p in own_parameters(layer).values())
        if has_ours and adaptation_of(layer) is None:
            is_alike = layer is new and isinstance(new, type(old).__base__ or ())
            prepare(layer, roles_of(old) or NO_ROLES, adaptation.activations if is_alike else None)
