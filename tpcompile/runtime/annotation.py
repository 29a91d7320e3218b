"""An annotation says how a tensor is sharded over a mesh.

An op can take only plain arguments, so it travels through traced graphs as JSON. This is a weight with 8 rows
that are sharded over ranks 2 and 3, as rank 3 sees it:

    {"kind":"weight","shards":[{"axis":0,"dim":0}],"sizes":[[0,8]],
     "mesh":[{"name":"tp","ranks":"2:4","index":1,"group":"5","device":"cpu"}]}

The same rank of any job with the same process groups can read that text.
"""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from tpcompile.api.roles import NO_ROLES, Roles
from tpcompile.errors import ShardingError, brief
from tpcompile.layout import Axis, Coordinate, Digit, Layout, Shape, Size, Split
from tpcompile.layout import ranges as sets
from tpcompile.layout.ranges import Ranges
from tpcompile.layout.sections import Section, Sections, length_of, sections_text, share_of

from .mesh import MeshAxis

# Weights and caches are large and long-lived, so the compiler moves other values to them.
TensorKind: TypeAlias = Literal["value", "weight", "cache"]


class AxisShard(NamedTuple):
    """One mesh axis shards what earlier axes left of a dimension, as `torch.chunk` does."""

    axis: int
    dim: int
    stripes: int = 1  # shards each of this many stripes, as `_StridedShard` does
    never_empty: bool = False  # spreads the indices evenly, and copies them if there are fewer than ranks
    sections: Sections = ()  # shards each of these in whole units, before any other axis shards the dimension


@dataclass(frozen=True)
class Annotation:
    mesh: tuple[MeshAxis, ...]
    shards: tuple[AxisShard, ...] = ()
    sizes: tuple[tuple[int, int], ...] = ()  # (dimension, full size), which a shard does not reveal
    kind: TensorKind = "value"
    roles: Roles = NO_ROLES  # of a weight: those that its model was parallelized with
    partial: tuple[int, ...] = ()  # the axes along which the ranks hold partial sums

    def layout(self, shape: Shape, axes: tuple[Axis, ...]) -> Layout:
        """`axes` stands for `self.mesh`."""
        shards = [shard for shard in self.shards if axes[shard.axis].size > 1 and 0 not in shape]
        dims = sorted({shard.dim for shard in shards})
        splits = (_split(shape[d], [x for x in shards if x.dim == d], axes) for d in dims)
        return Layout.of(shape, splits, (axes[i] for i in self.partial if axes[i].size > 1))

    def held(self, dim: int) -> int:
        return sets.count(self.indices(dim))

    def indices(self, dim: int) -> Ranges:
        """The indices of a sharded dimension that this rank holds."""
        held = sets.whole(dict(self.sizes)[dim])
        for shard in (shard for shard in self.shards if shard.dim == dim):
            held = _share(held, shard, len(self.mesh[shard.axis].ranks), self.mesh[shard.axis].index)
        return held


def _split(size: Size, shards: list[AxisShard], axes: tuple[Axis, ...]) -> Split:
    used = [axes[shard.axis] for shard in shards]
    if not isinstance(size, int):
        return Split.chunked(shards[0].dim, size, used)

    def owned(rank: Coordinate) -> Ranges:
        held = sets.whole(size)
        for shard, axis in zip(shards, used, strict=True):
            held = _share(held, shard, axis.size, rank[axis])
        return held

    return Split.of(shards[0].dim, Digit(1, size), used, owned)


def _share(held: Ranges, shard: AxisShard, ranks: int, index: int) -> Ranges:
    """The part of `held` that goes to the rank at `index`, of `ranks`."""
    count = sets.count(held)
    if shard.sections:
        if count != length_of(shard.sections):
            raise ShardingError(f"{count} indices cannot be split as {sections_text(shard.sections)}.")
        return share_of(shard.sections, ranks, index)
    if shard.never_empty and count < ranks:
        stop = -(-(index + 1) * count // ranks)  # so that a rank which computes an index also holds it
        return sets.select(held, ((stop - 1, stop),))
    if shard.never_empty:
        return sets.select(held, ((-(-index * count // ranks), -(-(index + 1) * count // ranks)),))
    stripes = [stripe[0] for stripe in sets.chunks(count, shard.stripes) if stripe]
    parts = (sets.shift(sets.chunk(stop - start, ranks, index), start) for start, stop in stripes)
    return sets.select(held, sets.union(pair for part in parts for pair in part))


def shards_text(shards: Sequence[AxisShard], mesh: Sequence[MeshAxis]) -> str:
    """For a message."""
    parts = (
        f"{mesh[x.axis].name} on dim {x.dim}"
        + f" in {x.stripes} stripes" * (x.stripes > 1)
        + f" in the sections {sections_text(x.sections)}" * bool(x.sections)
        for x in shards
    )
    return f"split by {', '.join(parts)}" if shards else "replicated"


_parsed: dict[str, Annotation] = {}  # a cache of the texts that are known to suit this rank


@functools.cache
def text_of(annotation: Annotation) -> str:
    defaults = AxisShard(-1, -1)._asdict().items()
    fields = {
        "kind": annotation.kind,
        "shards": [
            dict(x for x in each._asdict().items() if x not in defaults) for each in annotation.shards
        ],
        "sizes": annotation.sizes,
        "partial": annotation.partial,
        "roles": annotation.roles.keywords(),
        "mesh": [axis.to_json() for axis in annotation.mesh],
    }
    text = json.dumps({key: x for key, x in fields.items() if x}, separators=(",", ":"), default=int)
    _parsed[text] = annotation
    return text


def refusal(error: ShardingError) -> str:
    """Text for a mark that raises `error` when it runs. Dynamo would wrap one raised while it traces."""
    return json.dumps({"refusal": str(error)})


def parse(text: str) -> Annotation:
    """Needs no process group."""
    fields: dict[str, Any] = json.loads(text)
    return Annotation(
        tuple(map(MeshAxis.from_json, fields.get("mesh", ()))),
        tuple(map(_shard_from, fields.get("shards", ()))),
        tuple(map(tuple, fields.get("sizes", ()))),
        fields["kind"],
        roles_from(fields.get("roles", {})),
        tuple(fields.get("partial", ())),
    )


def _shard_from(fields: dict[str, Any]) -> AxisShard:
    shard = AxisShard(**fields)
    return shard._replace(sections=tuple(Section(*section) for section in shard.sections))


def roles_from(keywords: Mapping[str, Sequence[str]]) -> Roles:
    return Roles(**{role: tuple(names) for role, names in keywords.items()})


def annotation_of(text: str) -> Annotation:
    """A pickled tensor keeps its mark. On another rank or mesh, that would name the wrong shard."""
    if known := _parsed.get(text):
        return known
    reason = f"The mark {brief(text)} was made in another process. Call mark_sharding again here."
    with contextlib.suppress(ValueError, LookupError, TypeError):  # such as the mark of an earlier release
        if "refusal" in (fields := json.loads(text)):
            reason = fields["refusal"]
        elif all(axis.is_of_this_rank() for axis in parse(text).mesh):
            return _parsed.setdefault(text, parse(text))
    raise ShardingError(reason)


def is_refusal(text: str) -> bool:
    with contextlib.suppress(ShardingError):
        annotation_of(text)
        return False
    return True
