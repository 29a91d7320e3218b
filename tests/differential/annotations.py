"""The marks and boundary ops that the API would put in a rank's graph, made with no process group."""

from tpcompile.api.roles import Roles
from tpcompile.api.specs import placements_from_shards, shards_from_placements, shards_from_spec
from tpcompile.runtime.annotation import Annotation, text_of
from tpcompile.runtime.boundary import MARK, from_shards, to_shards
from tpcompile.runtime.collectives import Group
from tpcompile.runtime.mesh import MeshAxis


class Annotator:
    def __init__(self, program, rank):
        self.program, places = program, program.places
        self.place = places[rank]
        self.lines = {}
        for axis, size in program.mesh.items():
            ranks = tuple(places.index(self.place | {axis: i}) for i in range(size))
            group = Group(str(sorted(ranks)), tuple(map(ranks.index, sorted(ranks))))
            self.lines[axis] = MeshAxis(axis, ranks, self.place[axis], group, "cpu")

    def mark(self, x, *spec, axes=None):
        mesh = tuple(self.lines[axis] for axis in axes or self.lines)
        MARK(x, text_of(Annotation(mesh, shards_from_spec(spec, mesh, x.ndim))))

    def read(self, local, spec, shape, is_weight):
        return from_shards(local, self._stored(spec, shape, *self.program.role(is_weight)))

    def shard(self, full, spec):
        return to_shards(full, self._stored(spec, full.shape, "value", Roles()))

    def _stored(self, spec, shape, kind, roles):
        mesh = tuple(self.lines.values())
        placements = placements_from_shards(shards_from_spec(spec, mesh, len(shape)), mesh)
        cuts = shards_from_placements(placements, mesh, len(shape))
        sizes = tuple(sorted({(cut.dim, int(shape[cut.dim])) for cut in cuts}))
        return text_of(Annotation(mesh, cuts, sizes, kind, roles))
