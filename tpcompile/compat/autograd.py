"""Autograd where the dispatcher has turned it off."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Lets the body of a custom op, which runs below autograd, differentiate."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield
