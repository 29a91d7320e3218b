"""Draws a program from a seed. Each step is tried on real values, and dropped if it does not fit them."""

import math
import random
import warnings

import torch

from .program import SCOPE, Input, Program, axes_in, defined_by, names_in, random_tensor, spec_of
from .reference import Invalid, references
from .steps import KINDS

AXES = ("dp", "tp", "cp")
SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 8, 9, 12)
DTYPES = ("float64", "float32", "bfloat16", "int64", "int32", "int16", "bool")
WEIGHTS = {"views": 5, "arrangements": 2, "reductions": 4, "casts": 2}  # the other kinds have 3
DYNAMIC_SHARE = 0.02  # symbolic sizes cost ten times as much
APART_SHARE = 0.01
MOST_ELEMENTS = 1500


def generate(seed, ranks=None, dynamic=None):
    """The program, and the kinds of its steps."""
    chance = random.Random(seed)
    dynamic = chance.random() < DYNAMIC_SHARE if dynamic is None else dynamic
    apart = chance.random() < APART_SHARE
    most = 4 if dynamic or apart else chance.choice([4] * 70 + [6] * 20 + [12] * 9 + [30])
    mesh = _mesh(chance, [ranks] if ranks else range(most // 2 if most > 6 else 2, most + 1))
    return first_valid(lambda: Draft(chance, mesh, dynamic), apart, seed)


def first_valid(new_draft, apart, seed):
    while True:
        draft = new_draft()
        try:
            with warnings.catch_warnings(action="ignore"):
                program = draft.complete(apart, seed)
            references(program)
            return program, draft.kinds
        except Invalid:
            continue


def _mesh(chance, totals):
    while True:
        sizes = chance.choices([1, 2, 3, 4, 5], [2, 6, 4, 2, 1], k=chance.choice([1, 1, 2, 2, 2, 3, 3]))
        if math.prod(sizes) in totals:
            return dict(zip(chance.sample(AXES, len(sizes)), sizes, strict=True))


class Draft:
    mark_share = 0.35  # of the steps

    def __init__(self, chance, mesh, dynamic):
        self.chance, self.mesh = chance, mesh
        self.inputs, self.lines, self.kinds = {}, [], set()
        self.sizes = chance.choices(SIZES, k=3)
        self.lengths = ({},)
        if dynamic:  # the first call's lengths are sizes that nothing else has
            names = dict(zip("nm", chance.sample([7, 10, 11, 14], chance.choice([1, 1, 2])), strict=False))
            self.lengths = (
                names,
                *({n: chance.choice(x) for n in names} for x in ([2, 3], [4, 5, 6, 12, 13])),
            )
        self.calls = [dict(SCOPE) for _ in self.lengths]  # the values in each call
        self.values = {}  # and in the first
        self.generator = torch.Generator().manual_seed(0)
        self.overlap = chance.choice([True, True, True, False, "always"])

    def add_steps(self):
        chance = self.chance
        shape = chance.choices(self.sizes, k=chance.choice([1, 2, 2, 2, 3, 3, 3, 4]))
        for dim, name in zip(chance.sample(range(len(shape)), len(shape)), self.lengths[0], strict=False):
            shape[dim] = self.lengths[0][name]
        if math.prod(shape) > MOST_ELEMENTS:
            raise Invalid
        self.add_input(shape, chance.choice(["float64"] * 12 + ["int64", "bool"]), annotated=0.9)
        weights = {kind: WEIGHTS.get(kind, 3) for kind in KINDS}
        weights["products"] *= 4 if self.overlap == "always" else 1  # only products are split into parts
        for kind in chance.choices(list(weights), list(weights.values()), k=chance.randint(3, 6)):
            if any(self.try_step(chance.choice(KINDS[kind])) for _ in range(8)):
                self.kinds.add(kind)

    def complete(self, apart, seed):
        self.add_steps()
        chance = self.chance
        ranks = list(range(math.prod(self.mesh.values())))
        has_weights = any(x.weight for x in self.inputs.values())
        return Program(
            self.mesh,
            self.inputs,
            self.lines,
            self.outputs(),
            tuple(chance.sample(ranks, len(ranks))) if chance.random() < 0.1 else None,
            self.lengths,
            self.overlap,
            has_weights and chance.random() < 0.2,
            apart,
            chance.choice(ranks),
            seed,
        )

    def outputs(self):
        """Whatever nothing else reads, so that no step is dead."""
        made = [name for name in map(defined_by, self.lines) if name]
        read = {name for line in self.lines if defined_by(line) for name in names_in(line)[1:]}
        outputs = {}
        for name in made:
            if name not in read or self.chance.random() < 0.1:
                is_shard = self.chance.random() < 0.4
                outputs[name] = (
                    self.stored_spec([call[name].shape for call in self.calls]) if is_shard else None
                )
        if len(made) < 2:
            raise Invalid
        return outputs

    def spec(self, ndim):
        spec = [[] for _ in range(ndim)]
        for axis in self.chance.sample(list(self.mesh), len(self.mesh)):
            if ndim and self.chance.random() < 0.85:
                self.chance.choice(spec).append(axis)
        return spec_of(spec)

    def stored_spec(self, shapes):
        """A stored shard has fixed sizes, so only dimensions that are equal in all calls are split."""
        columns = zip(self.spec(len(shapes[0])), *shapes, strict=True)
        return tuple(entry if len(set(sizes)) == 1 and sizes[0] else None for entry, *sizes in columns)

    def mark(self, name):
        spec = self.spec(self.values[name].ndim)
        arguments = [name, *map(repr, spec)]
        axes = tuple(axis for axis in self.mesh if axis in axes_in(spec))
        if 0 < len(axes) < len(self.mesh) and self.chance.random() < 0.5:
            arguments.append(f"axes={axes}")
        self.lines.append(f"mark({', '.join(arguments)})")

    def add_input(self, shape, dtype, annotated=0.5):
        chance, name = self.chance, f"v{len(self.values)}"
        symbols = {size: symbol for symbol, size in self.lengths[0].items()}
        shape = tuple(symbols.get(size, size) for size in shape)
        grad, spec, weight = "float" in dtype and chance.random() < 0.65, None, False
        for call, lengths in zip(self.calls, self.lengths, strict=True):
            call[name] = random_tensor(shape, dtype, lengths, self.generator)
        self.values[name] = self.calls[0][name]
        is_annotated = chance.random() < annotated
        if is_annotated and chance.random() < 0.5:
            spec = self.stored_spec([call[name].shape for call in self.calls])
            weight = "float" in dtype and not set(shape) & set(self.lengths[0]) and chance.random() < 0.5
        elif is_annotated:
            self.mark(name)
        self.inputs[name] = Input(shape, dtype, grad, spec, weight)
        return name

    def try_step(self, template):
        before = dict(self.inputs), list(self.lines), dict(self.values)
        try:
            line = template.format_map(Fields(self, writes="{t}" in template))
            name = f"v{len(self.values)}"
            line = line if "{t}" in template else f"{name} = {line}"
            code = compile(line, "<step>", "exec")
            for call in self.calls:
                exec(code, call)
                if defined_by(line) and not _is_tame(call[name]):
                    raise ValueError
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            self.inputs, self.lines, self.values = before
            return False
        self.lines.append(line)
        if defined_by(line):
            self.values[name] = self.calls[0][name]
        if self.chance.random() < self.mark_share:
            self.mark(names_in(line)[0])
        return True


def _is_tame(x):
    return x.ndim <= 5 and x.numel() <= MOST_ELEMENTS and bool((x.double().abs() < 1e4).all())


class Fields(dict):
    """The fields of a step. Each is drawn when first used, to fit the main operand `x`, or `t` in a write."""

    def __init__(self, draft, writes):
        self.draft, self.chance = draft, draft.chance
        made = [name for name in draft.values if name not in draft.inputs or name == "v0"]
        pool = made[-1:] if self.chance.random() < 0.7 else made
        if writes:
            plain = [
                name for name in draft.values if name not in draft.inputs or draft.inputs[name].spec is None
            ]
            pool = [name for name in pool if name in plain] if self.chance.random() < 0.7 else plain
        name = self.chance.choice(pool)
        self.shape = list(draft.values[name].shape)
        self.own_dtype = str(draft.values[name].dtype).removeprefix("torch.")
        d, e = (self.chance.randrange(max(1, len(self.shape))) for _ in range(2))
        self.at, self.count = d, self.chance.choice([*draft.sizes, *draft.lengths[0].values()])
        d -= len(self.shape) * (self.chance.random() < 0.3)
        n, k = (self.chance.choice([1, 2, 2, 3, 4]) for _ in range(2))
        super().__init__(x=name, t=name, d=d, e=e, n=n, k=k, size=f"{name}.shape[{d}]")

    def __missing__(self, field):
        self[field] = getattr(self, "_" + field)()
        return self[field]

    def tensor(self, shape, dtype=None):
        """An earlier value of that shape and type, or a new input."""
        dtype = dtype or self.own_dtype
        values = self.draft.values.items()
        fit = [n for n, x in values if list(x.shape) == shape and x.dtype == getattr(torch, dtype)]
        fit = [name for name in fit if name != self["x"]]
        if fit and self.chance.random() < 0.7:
            return self.chance.choice(fit)
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError
        return self.draft.add_input(shape, dtype)

    def resized(self):
        return [self.count if dim == self.at else size for dim, size in enumerate(self.shape)]

    def broadcastable(self):
        shape = [1 if self.chance.random() < 0.15 else size for size in self.shape]
        return shape[self.chance.random() < 0.2 :]

    def _any(self):
        return self.chance.choice(list(self.draft.values))

    def _y(self):
        return self._any() if self.chance.random() < 0.4 else self.tensor(self.broadcastable())

    def _same(self):
        return self.tensor(self.shape)

    def _mask(self):
        return self.tensor(self.broadcastable(), "bool")

    def _rows(self):
        """Another length along `d`."""
        return self.tensor(self.resized())

    def _row(self):
        return self.tensor(self.shape[-1:])

    def _matrix(self):
        return self.tensor([self.shape[-1], self.count])

    def _weight(self):
        return self.tensor([self.count, self.shape[-1]])

    def _bias(self):
        return self.tensor([self.count])

    def _index(self):
        return self.tensor([self.count], "int64")

    def _table(self):
        return self.tensor([self["n"], self.count], "int64")

    def _picks(self):
        return self.tensor(self.resized(), "int64")

    def _labels(self):
        return self.tensor(self.shape[:1] + self.shape[2:], "int64")

    def _order(self):
        """A permutation along `d`: with repeated indices, any of the writes could win."""
        return f"{self.tensor([self.shape[self.at]], 'int64')}.argsort(stable=True)"

    def _position(self):
        return self.chance.randrange(-self.shape[self.at], self.shape[self.at])

    def _slice(self):
        return self.chance.choice(["1:", ":-1", "1:-1", ":2", "2:", "-2:", "1:3", "::2", "1::3", ":", ":99"])

    def _start(self):
        return self.chance.randint(0, 1)

    def _flag(self):
        return self.chance.random() < 0.5

    def _dtype(self):
        return self.chance.choice(DTYPES)
