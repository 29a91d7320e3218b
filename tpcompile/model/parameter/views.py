"""Views of a split tensor, such as `weight[3]` or `weight.view(-1)`, whose elements lie on several ranks.

Each rank holds a copy of the rows that the view lies in. A read renews the copy if the tensor has been
written since, and a write is passed on to the shards.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tpcompile.compat import write_count
from tpcompile.compat.dtensors import local_tensor, spec_of
from tpcompile.layout import Coordinate, Digit, Layout, Split
from tpcompile.layout import ranges as sets
from tpcompile.runtime.boundary import gather
from tpcompile.runtime.mesh import Mesh
from tpcompile.shards import take

from .base import GlobalTensor, is_weight, note_writes, wrap, writes_on
from .full_tensor import annotation_like, from_first_rank


class RowView:
    """The rows `start` to `stop` of a split tensor, copied to every rank."""

    def __init__(self, x: DTensor, start: int, stop: int, copy: torch.Tensor | None = None) -> None:
        # An alias, since a view stays with the old memory when `x.data` is assigned.
        self.base = wrap(local_tensor(x).detach(), spec_of(x))
        self.base.is_weight_alias = is_weight(x)
        self._annotation, self._range = annotation_like(x), ((start, stop),)
        self.copy = self._gathered() if copy is None else copy.detach()
        self._seen = self._writes()

    def _writes(self) -> tuple[int, int]:
        """The shard's version, and the mesh's count of writes, which also has those through `.data`."""
        return write_count(local_tensor(self.base)), writes_on(self.base.device_mesh).count

    def _parts(self) -> tuple[torch.Tensor, Layout, Mesh]:
        """This rank's memory for the rows, and how the ranks share them.

        Of 6 rows on two ranks, `x[2:5]` is `shard[2:3]` on rank 0 and `shard[0:2]` on rank 1. As a layout
        of 3 rows, rank 0 holds row 0, and rank 1 holds rows 1 and 2.
        """
        mesh, shape, ((start, stop),) = Mesh(), tuple(self.base.shape), self._range
        full = self._annotation.layout(shape, mesh.adopt(self._annotation.mesh))
        held = self._annotation.indices(0) if self._annotation.sizes[0][0] == 0 else sets.whole(shape[0])
        first, count = (sets.count(sets.intersect(held, x)) for x in (sets.whole(start), self._range))

        def narrowed(split: Split) -> Split:
            def owned(rank: Coordinate) -> sets.Ranges:
                rows = split.digit.translate(split.owned(rank), Digit(1, shape[0]))
                return sets.shift(sets.intersect(rows, self._range), -start)

            return Split.of(0, Digit(1, stop - start), split.axes, owned) if split.dim == 0 else split

        layout = Layout.of((stop - start, *shape[1:]), map(narrowed, full.splits))
        return local_tensor(self.base)[first : first + count], layout, mesh

    def _gathered(self) -> torch.Tensor:
        local, layout, mesh = self._parts()
        if local.is_meta:
            return local.new_empty(layout.shape)
        with torch.inference_mode(False):  # inference tensors do not count their writes
            sent = local.to(mesh.device_type)
            return gather(sent, layout, mesh, self._annotation).to(local.device)

    def renew(self, before_a_write: bool = False) -> None:
        """A write stores all the rows, so it cannot rely on counts that miss writes through `to_local()`."""
        is_uncounted = local_tensor(self.base).is_inference() and not self.base.is_weight_alias
        if before_a_write or is_uncounted or self._seen != self._writes():
            self.copy.data.copy_(self._gathered())
            self._seen = self._writes()

    def write_back(self) -> None:
        self.copy.data.copy_(from_first_rank(self.copy, self.base.device_mesh))
        rows, part = self._range, self.copy
        local, _, _ = self._parts()
        for dim, _ in self._annotation.sizes:
            held = self._annotation.indices(dim)
            part = take(part, dim, sets.shift(sets.intersect(held, rows), -rows[0][0]) if dim == 0 else held)
        local.copy_(part)
        note_writes(self.base)
        self._seen = self._writes()


class GlobalView(GlobalTensor):
    """It is replicated, and its memory is part of `rows.copy`."""

    rows: RowView

    def to_local(self, **options: Any) -> torch.Tensor:
        return DTensor.to_local(renewed(self), **options)


def renewed(x: DTensor) -> Any:
    if type(x) is GlobalView:
        x.rows.renew()
    return x
