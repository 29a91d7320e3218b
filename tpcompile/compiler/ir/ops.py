"""The IR's own ops. They stand in the graph of full tensors, and `localize` turns them into code."""

from collections.abc import Sequence

import torch
from torch import fx

from tpcompile.compat import prims
from tpcompile.errors import CompilerError

from .node import move_of

CAST = prims.convert_element_type.default
_UNLOWERED = "A graph in parts runs only after `localize`."


def constrain(x: torch.Tensor, annotation: str) -> torch.Tensor:
    """What a mark becomes: `x`, in the annotation's layout."""
    return x


def own_tokens(x: torch.Tensor) -> torch.Tensor:
    """A copy of this rank's tokens of a plain input, so that backward does not keep all of it alive."""
    return x


def move(tensors: Sequence[torch.Tensor], route: object = None) -> list[torch.Tensor]:
    """Takes each tensor through its entry of `NodeInfo.moves`, with at most one collective for all."""
    return list(tensors)


def take_part(x: torch.Tensor) -> torch.Tensor:
    """Part `NodeInfo.part` of the tokens of `x`, as `NodeInfo.chunks` cuts them."""
    raise CompilerError(_UNLOWERED)


def join_parts(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The inverse of `take_part`."""
    raise CompilerError(_UNLOWERED)


def add_parts(sums: Sequence[torch.Tensor]) -> torch.Tensor:
    """The total of a sum over tokens that was taken part by part."""
    raise CompilerError(_UNLOWERED)


def communicates(node: fx.Node) -> bool:
    return node.target is move and move_of(node).step.communicates
