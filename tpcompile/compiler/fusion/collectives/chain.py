"""Keeps the kernels that communicate in one order, by passing each the token of the one before.

They also keep their places among the process group's collectives, which Inductor would move past them by
each rank's own sizes. A spinning kernel could then block such a collective on this GPU while a peer waits
for it: a deadlock.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile_kernels import collective as kernels

from ...ir.program import arg, insert_before, is_wait, named_arguments, storage_of
from ...overlap.fence import insert_fence
from ..fuser import Fuser


class KernelGroup(NamedTuple):
    """A process group, and the kernels that communicate over it."""

    name: str
    ranks: int
    ops: Any  # our kernels' module, or the one that gives PyTorch's ops the same names

    @property
    def is_ours(self) -> bool:
        return self.ops is kernels

    def kernel_name(self, op: str) -> str:
        return op if self.is_ours else f"symmetric_{op}"


class Chain:
    def __init__(self, fuser: Fuser) -> None:
        self.fuser = fuser
        self._token: fx.Node | None = None
        self._passed: list[fx.Node] = []  # the starts since the last kernel
        self._inputs = {storage_of(x) for x in fuser.graph.nodes if x.op in ("placeholder", "get_attr")}

    def leave(self, start: fx.Node) -> None:
        """Notes a collective that stays with the process group. Inductor keeps those in order."""
        if self._token is not None and not self._passed:
            if storage_of(sent := arg(start, 0)) in self._inputs:  # a fence would count as a write to that
                insert_fence(start.next, start, [self._token])
            else:
                insert_fence(start, sent, [self._token])
        self._passed.append(start)

    def catch_up(self, start: fx.Node) -> None:
        """Ends the process group's collectives before the kernel that takes the place of `start`."""
        last: dict[str, fx.Node] = {}  # a group runs them in order, and a fence keeps its tensors alive
        for earlier in self._passed:
            wait = last[named_arguments(earlier)["group_name"]] = min(filter(is_wait, earlier.users))
            if wait > start:
                start.prepend(wait)
        if last:
            self._token, *others = filter(None, [self._token, *last.values()])
            if others:
                insert_fence(start, self._token, others)
        self._passed.clear()

    def insert(
        self,
        name: str,
        start: fx.Node,
        kernel: Callable[..., Sequence[Tensor]],
        operands: Sequence[Any],
        replaces: Iterable[fx.Node | None],
    ) -> list[fx.Node]:
        """`kernel` takes a token after `operands`, and returns one last."""
        operands, replaces = [*operands, self._token], [*replaces, None]
        *results, self._token = self.fuser.insert(name, kernel, operands, replaces, start)
        return results

    def finish(self) -> None:
        """Peers need this rank's last call even where none of its results is used."""
        if self._token is not None:
            retire, output = torch.ops.tpcompile_kernels.retire.default, self.fuser.graph.output_node()
            insert_before(output, retire, (self._token,), None, like=self._token)
