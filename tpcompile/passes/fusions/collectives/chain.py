"""Keeps the kernels that communicate in one order, by passing each the token of the one before."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...program import provenance
from ..fuser import Fuser

Place = tuple[str, int]  # the name of a group, and its size


class Chain:
    def __init__(self, fuser: Fuser) -> None:
        self.fuser = fuser
        self._token: fx.Node | None = None

    def insert(
        self,
        name: str,
        start: fx.Node,
        kernel: Callable[..., Sequence[Tensor]],
        operands: Sequence[Any],
        replaces: Iterable[fx.Node | None],
    ) -> list[fx.Node]:
        """`kernel` takes a token after `operands`, and returns one last."""
        *results, self._token = self.fuser.insert(
            name, kernel, [*operands, self._token], [*replaces, None], start
        )
        return results

    def finish(self) -> None:
        """Peers need this rank's last call even where none of its results is used."""
        if self._token is not None:
            graph = self._token.graph
            with graph.inserting_before(graph.output_node()):
                graph.call_function(torch.ops.tpcompile_kernels.retire.default, (self._token,)).meta.update(
                    provenance(self._token), val=None
                )
