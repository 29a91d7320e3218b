"""Refuses a backward whose weights were written after its forward, as autograd does on one device.

Autograd misses it where the graph saved a view of the weight, such as its transpose.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tpcompile.compat import memory_of, without_subclass_overrides, write_count
from tpcompile.compat.checks import tensors_saved_by
from tpcompile.compat.dtensors import shard_of


class SavedWeights:
    def __init__(self, node: Any, weights: Sequence[torch.Tensor], names: Sequence[str]) -> None:
        """`node` is autograd's for the graph that has just read `weights`."""
        self._weights, self._names = [(x, shard_of(x)) for x in weights], names
        self._versions, self._node = self._read_versions(), weakref.ref(node)

    def _read_versions(self) -> list[int]:
        """A compiled optimizer's writes count on the DTensor, and others on its shard."""
        with without_subclass_overrides():
            return [write_count(x) + write_count(shard) for x, shard in self._weights]

    def check(self, *_: Any) -> None:
        if (versions := self._read_versions()) == self._versions:
            return
        saved = set(map(memory_of, tensors_saved_by(self._node())))
        for name, (_weight, shard), old, new in zip(
            self._names, self._weights, self._versions, versions, strict=True
        ):
            if old != new and memory_of(shard) in saved:
                raise RuntimeError(
                    f"{name} is needed for gradient computation, and has been modified by an inplace "
                    "operation since forward. Call backward before the optimizer's step."
                )
