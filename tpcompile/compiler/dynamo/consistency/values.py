"""Chooses which of a call's tensors the ranks compare, so that it costs a decoding step next to nothing."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tpcompile.compat import write_count
from tpcompile.compat.dtensors import shard_of
from tpcompile.model.consistency.tensors import has_values
from tpcompile.runtime.consistency.fingerprints import (
    SMALL_BYTES,
    Fingerprints,
    Named,
    checksum_of_memory,
    fingerprints_of,
    is_plain_memory,
)

_SAMPLED = 256  # elements


class Compared(NamedTuple):
    """An argument of a graph that must be equal on a group's ranks."""

    position: int
    key: str
    name: str
    is_parameter: bool
    is_overwritten: bool  # by the graph, as a cache is


def _sample(key: str, name: str, x: torch.Tensor) -> Named:
    """Evenly spread elements."""
    steps = max(2, round(_SAMPLED ** (1 / x.ndim)))
    return Named(f"a sample of {key}", name, x.detach()[tuple(slice(0, n, -(-n // steps)) for n in x.shape)])


class ValueReader:
    """Takes the fingerprints of a graph's arguments. New data is read in full at every call.

    Parameters are read in training, and otherwise only after a write. A large parameter, or a large tensor
    that is unchanged since the last call, is only sampled: if those differ at all, they differ everywhere.
    """

    def __init__(self, inputs: Iterable[Compared], is_training: bool, is_thorough: bool) -> None:
        self._inputs, self._is_thorough = list(inputs), is_thorough
        self._always_reads_all = is_training or is_thorough
        self._data = [x for x in self._inputs if not x.is_parameter]
        self._plain_parameters: list[int] | None = None  # their positions
        self._is_plain_memory = False  # of all data; Dynamo guards this, but not dynamic strides
        self._last: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._stamp: object = None

    def read(self, args: Sequence[Any], writes: int) -> list[Fingerprints]:
        """`writes` counts the writes to sharded weights. For a plain parameter, its version counter does."""
        if self._plain_parameters is None:
            positions = (x.position for x in self._inputs)
            self._plain_parameters = [i for i in positions if type(args[i]) is nn.Parameter]
            data = (args[x.position] for x in self._data)
            self._is_plain_memory = all(has_values(x) and is_plain_memory(x) for x in data)
        stamp = [writes]
        for i in self._plain_parameters:
            stamp += id(args[i]), write_count(args[i])
        if self._always_reads_all or stamp != self._stamp:
            self._stamp = stamp
            return self._read(self._inputs, args)
        return (self._is_plain_memory and self._read_small(args)) or self._read(self._data, args)

    def _read_small(self, args: Sequence[Any]) -> list[Fingerprints] | None:
        """A fast `_read` for decoding, where cold CPU caches make each Python call slow."""
        table = {}
        for position, key, name, _, _ in self._data:
            if not 0 < (x := args[position]).nbytes <= SMALL_BYTES or not x.is_contiguous():
                return None
            table[key] = name, checksum_of_memory(x)
        return [Fingerprints(table)]

    def _read(self, inputs: list[Compared], args: Sequence[Any]) -> list[Fingerprints]:
        named = []
        for each in inputs:
            if not has_values(x := shard_of(args[each.position])):
                continue
            if is_large := x.nbytes > SMALL_BYTES and not self._is_thorough:
                named.append(_sample(each.key, each.name, x))
            if not is_large or not (each.is_parameter or self._was_read(each, x)):
                named.append(Named(each.key, each.name, x))
        return fingerprints_of(named, self._is_thorough)

    def _was_read(self, each: Compared, x: torch.Tensor) -> bool:
        last, version = self._last.get(each.position), 0 if each.is_overwritten else write_count(x)
        self._last[each.position] = weakref.ref(x), version
        return last is not None and last[0]() is x and last[1] == version
