"""The peer collectives as ops, for Inductor's graphs. Each stands in for the functional op of its name."""

from typing import Any

import torch

from tpcompile import compat
from tpcompile.compat.compilers import lower_as_collective
from tpcompile.experts.routing import ROWS_ARGUMENTS, fake_rows

from . import collectives

_library = torch.library.Library("tpcompile_peer", "DEF")
_FAKES: dict[str, Any] = {"wait_tensor": lambda x, _=None: torch.empty_like(x), "all_to_all_rows": fake_rows}


def _define(name: str, arguments: str) -> Any:
    function, is_wait = getattr(collectives, name), name == "wait_tensor"
    fake = _FAKES.get(name) or getattr(compat.collectives, name)
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, function, "CPU")
    _library.impl(name, fake, "Meta")
    # Peers need this rank's part even where its own result is empty or unused.
    op: Any = torch.fx.node.has_side_effect(getattr(torch.ops.tpcompile_peer, name).default)
    lower_as_collective(op, function, is_wait=is_wait)
    return op


_ARGUMENTS = {
    "all_reduce": "Tensor x, str reduction, str group",
    "reduce_scatter_tensor": "Tensor x, str reduction, int ranks, str group",
    "all_gather_into_tensor": "Tensor x, int ranks, str group",
    "all_to_all_single": "Tensor x, SymInt[] incoming, SymInt[] outgoing, str group",
    "all_to_all_rows": ROWS_ARGUMENTS,
    "wait_tensor": "Tensor result, Tensor? source=None",
}
OPS = {name: _define(name, arguments) for name, arguments in _ARGUMENTS.items()}
