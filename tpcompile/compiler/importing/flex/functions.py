"""Reads and rewrites the graphs of FlexAttention's score and mask functions."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from tpcompile.compat import aten
from tpcompile.compat.flex import ZEROS_AND_SCATTER

from ...ir.program import arg

# A function takes (score,) batch, head, query, key (, gradient), and then what it captures.
_INDICES = 4


class Function(NamedTuple):
    module: fx.GraphModule
    has_score: bool
    has_gradient: bool = False  # it is the score function's backward, and returns a gradient for each input

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def captured(self) -> list[fx.Node]:
        return self.inputs[self.has_score + _INDICES + self.has_gradient :]

    def index_of(self, letter: str) -> fx.Node:
        """The input that is the batch's index, for `b`, or the head's, for `h`."""
        return self.inputs[self.has_score + "bh".index(letter)]

    def lookups(self, number: int) -> list[fx.Node] | None:
        """The nodes that index a captured tensor or its gradient. None if anything else touches either."""
        tensor = self.captured[number]
        if any(x.target is not aten.index.Tensor or tensor in arg(x, 1) for x in tensor.users):
            return None
        gradient = (
            arg(self.module.graph.output_node(), 0)[1 + _INDICES + number] if self.has_gradient else None
        )
        scatters = list(_addends(gradient))
        return [*tensor.users, *scatters] if all(x.target is ZEROS_AND_SCATTER for x in scatters) else None

    def always_indexes(self, number: int, dim: int, letter: str) -> bool:
        """Whether a dimension of a captured tensor is only ever indexed by the batch, or by the head."""
        lookups = self.lookups(number)
        return lookups is not None and all(
            list(arg(x, 1)[dim : dim + 1]) == [self.index_of(letter)] for x in lookups
        )

    def on_a_share(
        self, values: Sequence[Any], words: Sequence[str]
    ) -> tuple["Function", dict[str, list[Any]]]:
        """A copy for the captured `values` of one rank, whose `words` say which dimensions it may have split.

        Also returns the places where it needs the global batch and head: everywhere but in those dimensions.
        """
        module = fx.GraphModule(self.module, copy.deepcopy(self.module.graph))
        function = self._replace(module=module)
        local: dict[fx.Node, str] = {}
        for number, (node, value, word) in enumerate(zip(function.captured, values, words, strict=True)):
            if word.strip("."):
                node.meta["val"] = value
                for lookup in function.lookups(number) or ():
                    local[lookup] = word
                    if lookup.target is ZEROS_AND_SCATTER:
                        lookup.update_arg(0, list(value.shape))
                        lookup.meta["val"] = value
        return function, {letter: list(_global_uses(function.index_of(letter), local)) for letter in "bh"}

    def look_up(self, letter: str, table: torch.Tensor, uses: Sequence[tuple[fx.Node, str]]) -> None:
        """Captures one more tensor, `table`, and has `uses` read `table[index]` in place of the index."""
        graph, index = self.module.graph, self.index_of(letter)
        with graph.inserting_after(self.inputs[-1]):
            captured = graph.placeholder(f"global_{letter}")
        with graph.inserting_after(captured):
            found = graph.call_function(aten.index.Tensor, (captured, [index]))
        captured.meta["val"], found.meta["val"] = table, index.meta.get("val")
        for user, word in uses:
            before = arg(user, 1) if word else ()
            user.replace_input_with(index, found)
            if word:
                kept = zip(before, arg(user, 1), word, strict=False)
                user.update_arg(1, [old if mark == letter else new for old, new, mark in kept])
        if self.has_gradient:
            graph.output_node().update_arg(0, [*arg(graph.output_node(), 0), None])


def _addends(gradient: fx.Node | None) -> Iterator[fx.Node]:
    if gradient is not None and gradient.target is aten.add.Tensor:
        for addend in gradient.all_input_nodes:
            yield from _addends(addend)
    elif gradient is not None:
        yield gradient


def _global_uses(index: fx.Node, local: Mapping[fx.Node, str]) -> Iterator[tuple[fx.Node, str]]:
    for user in index.users:
        word = local.get(user, "")
        if not word or any(x is index and mark == "." for x, mark in zip(arg(user, 1), word, strict=False)):
            yield user, word
