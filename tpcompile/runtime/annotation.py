"""An annotation says how a tensor is cut over a mesh. It travels through traced graphs as a string."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tpcompile.errors import ShardingError
from tpcompile.layout import Axis, Coordinate, Digit, Layout, Shape, Size, Split
from tpcompile.layout import ranges as sets
from tpcompile.layout.ranges import Ranges

from .mesh import MeshAxis

# Weights and caches are large and long-lived: the compiler moves other values to them.
Role: TypeAlias = Literal["value", "weight", "cache"]


class AxisShard(NamedTuple):
    """One mesh axis cuts what earlier cuts left of a dimension, as `torch.chunk` does."""

    axis: int
    dim: int
    stripes: int = 1  # chunks each of this many stripes, as `_StridedShard` does
    never_empty: bool = False  # spreads the indices evenly, and copies them if they are too few


@dataclass(frozen=True)
class Annotation:
    mesh: tuple[MeshAxis, ...]
    cuts: tuple[AxisShard, ...] = ()
    sizes: tuple[tuple[int, int], ...] = ()  # (dimension, whole size), which a shard does not reveal
    role: Role = "value"
    sequence_axis: str | None = None  # the axis that splits tokens between the split layers
    partial: tuple[int, ...] = ()  # the axes along which the ranks hold terms of a sum

    def layout(self, shape: Shape, axes: tuple[Axis, ...]) -> Layout:
        """`axes` stands for `self.mesh`."""
        cuts = [cut for cut in self.cuts if axes[cut.axis].size > 1 and 0 not in shape]
        dims = sorted({cut.dim for cut in cuts})
        splits = (_split(shape[d], [c for c in cuts if c.dim == d], axes) for d in dims)
        return Layout.of(shape, splits, (axes[i] for i in self.partial if axes[i].size > 1))

    def held(self, dim: int) -> int:
        return sets.count(self.indices(dim))

    def indices(self, dim: int) -> Ranges:
        """Those of a cut dimension that this rank holds."""
        held = sets.whole(dict(self.sizes)[dim])
        for cut in (cut for cut in self.cuts if cut.dim == dim):
            held = _share(held, cut, len(self.mesh[cut.axis].ranks), self.mesh[cut.axis].place)
        return held


def _split(size: Size, cuts: list[AxisShard], axes: tuple[Axis, ...]) -> Split:
    used = [axes[cut.axis] for cut in cuts]
    if not isinstance(size, int):
        return Split.chunked(cuts[0].dim, size, used)

    def owned(rank: Coordinate) -> Ranges:
        held = sets.whole(size)
        for cut, axis in zip(cuts, used, strict=True):
            held = _share(held, cut, axis.size, rank[axis])
        return held

    return Split.of(cuts[0].dim, Digit(1, size), used, owned)


def _share(held: Ranges, cut: AxisShard, ranks: int, place: int) -> Ranges:
    count = sets.count(held)
    if cut.never_empty and count < ranks:
        return sets.select(held, ((place * count // ranks, place * count // ranks + 1),))
    if cut.never_empty:
        return sets.select(held, ((-(-place * count // ranks), -(-(place + 1) * count // ranks)),))
    stripes = [stripe[0] for stripe in sets.chunks(count, cut.stripes) if stripe]
    parts = (sets.shift(sets.chunk(stop - start, ranks, place), start) for start, stop in stripes)
    return sets.select(held, sets.union(pair for part in parts for pair in part))


_BY_TEXT: dict[str, Annotation] = {}
_REFUSAL = "refused: "


@functools.cache
def text_of(annotation: Annotation) -> str:
    cuts = ", ".join(f"{annotation.mesh[cut.axis].name} on dim {cut.dim}" for cut in annotation.cuts)
    digest = hashlib.sha256(repr(annotation).encode()).hexdigest()[:16]
    uncut = "partial" if annotation.partial else "replicated"
    _BY_TEXT[text := f"{annotation.role}: {cuts or uncut} #{digest}"] = annotation
    return text


def refusal(error: ShardingError) -> str:
    """A text that raises `error` when read: Dynamo would wrap an error raised while it traces."""
    return _REFUSAL + str(error)


def is_refusal(text: str) -> bool:
    return text.startswith(_REFUSAL)


def annotation_of(text: str) -> Annotation:
    if is_refusal(text):
        raise ShardingError(text.removeprefix(_REFUSAL))
    if text not in _BY_TEXT:
        raise ShardingError(f"The mark {text!r} was made in another process. Call mark_sharding again here.")
    return _BY_TEXT[text]
