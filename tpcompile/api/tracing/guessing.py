"""Traces a model that came with a plan and no example inputs, on inputs that are made up.

The trace only decides the order in which split weights are stored. So a wrong guess, or none, costs
communication and changes no result.
"""

import contextlib
import inspect
from typing import Any

import torch
from torch import fx, nn

from tpcompile.compat import on_real_tensors
from tpcompile.compat.hooks import without_forward_hooks
from tpcompile.errors import ShardingError
from tpcompile.interpreter import quietly

from . import trace

_LENGTH = 2


def trace_with_guesses(module: nn.Module) -> tuple[fx.GraphModule, dict[fx.Node, nn.Parameter]] | None:
    """None if the module takes none of the guesses."""
    with quietly(), without_forward_hooks(module):  # nobody asked for this run
        for inputs in _guesses(module):
            with contextlib.suppress(ShardingError):
                return trace(module, inputs)
    return None


def _guesses(module: nn.Module) -> list[tuple[Any, ...]]:
    """Tokens or features for the first argument. Other required ones get None, or else positions."""
    if type(module).forward is nn.Module.forward:
        return []
    arguments = inspect.signature(module.forward).parameters.values()
    required = sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in arguments)
    tables = {p for x in module.modules() if isinstance(x, nn.Embedding) for p in x.parameters()}
    matrices = [p for p in module.parameters() if p.ndim == 2 and p not in tables]
    with on_real_tensors(), torch.device("cpu"):
        positions = torch.arange(_LENGTH)
        firsts = [positions[None]] if tables else []
        for matrix in matrices[:1]:  # either of its sizes may be that of its inputs
            widths = dict.fromkeys(reversed(matrix.shape))
            firsts += [torch.zeros(1, _LENGTH, width, dtype=matrix.dtype) for width in widths]
    others = (None, positions) if required > 1 else (None,)
    return [(first, *[other] * (required - 1)) for first in firsts for other in others]
