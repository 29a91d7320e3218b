"""A program with its mesh and annotations. Its `repr` is the source that makes it."""

import dataclasses
import functools
import itertools
import math
import re
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tpcompile.api.roles import Roles


class Input(NamedTuple):
    """A size is a number, or the name of a dynamic length. With a `spec`, a rank is given only its shard."""

    shape: tuple
    dtype: str = "float64"
    grad: bool = False
    spec: tuple | None = None
    weight: bool = False

    def __repr__(self):
        given = [
            f"{name}={value!r}"
            for name, default in self._field_defaults.items()
            if (value := getattr(self, name)) != default
        ]
        return f"Input({', '.join([repr(self.shape), *given])})"


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """In `lines`, `mark(x, *spec)` marks on the whole mesh, and with `axes=` on a slice of it."""

    mesh: dict  # the size of each axis
    inputs: dict
    lines: list
    outputs: dict  # the spec of each that leaves as shards, or None
    ranks: tuple | None = None  # those of the mesh, if not in order
    lengths: tuple = ({},)  # the dynamic lengths of each call
    overlap: bool | str = True
    sequence_parallel: bool = False
    apart: bool = False  # each simulated rank compiles by itself, which takes far longer
    recorded: int = 0  # unless `apart`, this rank alone compiles, and the others follow its plan
    seed: int = 0  # of the values
    roles: dict | None = None  # keywords of `parallelize`
    checkpoints: tuple = ()  # for each, the names of the values that it makes
    autocast: bool = False  # to float16, since bfloat16 leaves too many programs unstable

    def __repr__(self):
        rows = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "lines":
                rows += ["lines=[", *(f"    {line!r}," for line in value), "],"]
            elif value != field.default:
                rows.append(f"{field.name}={value!r},")
        return "\n    ".join(["Program(", *rows]) + "\n)"

    @property
    def size(self):
        return math.prod(self.mesh.values())

    @property
    def places(self):
        """Each rank's coordinate."""
        places = [
            dict(zip(self.mesh, place, strict=True))
            for place in itertools.product(*map(range, self.mesh.values()))
        ]
        return [places[self.ranks.index(rank)] for rank in range(self.size)] if self.ranks else places

    @property
    def source(self):
        header = f"def program({', '.join(['mark', *self.inputs])}):"
        body = [*self._lines_in_checkpoints(), f"return [{', '.join(self.outputs)}]"]
        if self.autocast:
            body = ["with torch.autocast('cpu', torch.float16):", *(f"    {line}" for line in body)]
        return "\n    ".join([header, *body])

    def _lines_in_checkpoints(self):
        regions, end = {name: names for names in self.checkpoints for name in names}, 0
        for region, group in itertools.groupby(self.lines, lambda line: regions.get(names_in(line)[0])):
            lines = list(group)
            end += len(lines)
            made, later = set(map(defined_by, lines)), {*self.outputs, *names_in(" ".join(self.lines[end:]))}
            taken, given = (
                ", ".join(sorted(set(names_in(" ".join(lines))) - made)),
                ", ".join(sorted(made & later)),
            )
            if region and given:
                yield from [
                    f"def region({taken}):",
                    *(f"    {line}" for line in lines),
                    f"    return {given}",
                ]
                yield f"{given} = checkpoint(region, {taken}, use_reentrant=False)"
            else:
                yield from lines

    @functools.cached_property
    def function(self):
        """It takes `mark`, and then the inputs."""
        return self.function_with()

    def function_with(self, **names):
        scope = SCOPE | names
        exec(self.source, scope)
        return scope["program"]

    def role(self, is_weight):
        """The kind of an input's annotation, and the roles that it carries."""
        if not is_weight:
            return "value", Roles()
        roles = Roles(**self.roles or {})
        axis = roles.tensor_axis(self.mesh) if self.roles else list(self.mesh)[-1]
        return "weight", roles._replace(sequence_parallel=(axis,) if axis and self.sequence_parallel else ())

    def values(self, lengths):
        generator = torch.Generator().manual_seed(self.seed)
        return [random_tensor(x.shape, x.dtype, lengths, generator) for x in self.inputs.values()]

    def shard(self, full, spec, place):
        """The shard at `place`, computed independently of the code under test."""
        for dim, entry in enumerate(spec or ()):
            for axis in axes_in([entry]):
                size = full.shape[dim]
                rows = -(-size // self.mesh[axis])
                start = min(size, rows * place[axis])
                full = full.narrow(dim, start, min(rows, size - start))
        return full.clone(memory_format=torch.contiguous_format)


SCOPE = {
    "torch": torch,
    "F": F,
    "checkpoint": checkpoint,
    "mark": lambda x, *spec, axes=None: None,
    "__name__": __name__,
}


def names_in(line):
    return re.findall(r"\bv\d+\b", line)


def defined_by(line):
    return found[1] if (found := re.match(r"(v\d+) = ", line)) else None


def axes_in(spec):
    return [axis for entry in spec if entry for axis in ([entry] if isinstance(entry, str) else entry)]


def spec_of(axes_by_dim):
    return tuple(None if not axes else axes[0] if len(axes) == 1 else tuple(axes) for axes in axes_by_dim)


def random_tensor(shape, dtype, lengths, generator):
    shape, dtype = [lengths.get(size, size) for size in shape], getattr(torch, dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-20, 21)
    return torch.randint(low, high, shape, generator=generator).to(dtype)
