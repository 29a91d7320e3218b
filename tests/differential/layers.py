"""Draws a small Transformer from a seed, on a mesh whose axes have roles. Any other step may come between."""

import dataclasses
import math
import random

from .generate import Draft, first_valid
from .program import Input, defined_by, spec_of
from .reference import Invalid
from .steps import BLOCKS, KINDS, MASKS, POSITIONS

ROLE_OF_AXIS = {
    "dp": "data_parallel",
    "fs": "fully_shard",
    "cp": "context_parallel",
    "cq": "context_parallel",
}
HEADS = (
    (1, 1),
    (2, 1),
    (2, 2),
    (3, 3),
    (4, 1),
    (4, 2),
    (4, 4),
    (6, 2),
    (6, 3),
    (6, 6),
)  # of queries and keys
DYNAMIC_SHARE = 0.1
APART_SHARE = 0.25  # only then does backward repeat any collective


def generate_with_roles(seed, ranks=None, dynamic=None):
    """The program, and the kinds of its steps."""
    chance = random.Random(seed)
    dynamic = chance.random() < DYNAMIC_SHARE if dynamic is None else dynamic
    apart = chance.random() < APART_SHARE
    mesh = _mesh(chance, [ranks] if ranks else range(2, 5 if apart else 7 if dynamic else 13))
    roles = {}
    for axis in (axis for axis in mesh if axis in ROLE_OF_AXIS):
        roles[ROLE_OF_AXIS[axis]] = (*roles.get(ROLE_OF_AXIS[axis], ()), axis)
    if {"fs", "cp"} <= set(mesh) and chance.random() < 0.5:
        roles["fully_shard"] = tuple(axis for axis in mesh if axis in ("fs", "cp"))
    return first_valid(lambda: Layers(chance, mesh, dynamic, roles), apart, seed)


def _mesh(chance, totals):
    while True:
        axes = chance.sample([*ROLE_OF_AXIS, "tp"], chance.choice([1, 2, 2, 3]), counts=[2, 3, 6, 1, 4])
        mesh = {axis: chance.choice([1, 2, 2, 2, 2, 3, 3, 4]) for axis in axes}
        if math.prod(mesh.values()) in totals and set(mesh) != {"tp"}:
            return mesh


class Layers(Draft):
    def __init__(self, chance, mesh, dynamic, roles):
        super().__init__(chance, mesh, dynamic)
        self.roles, self.mark_share = roles, chance.choice([0, 0, 0, 0.15])
        self.autocast, self.trains = chance.random() < 0.08, chance.random() < 0.9
        self.dtype = "float32" if self.autocast else "float64"
        self.checkpoints, self.uses_checkpoints = [], chance.random() < 0.3

    def complete(self, apart, seed):
        program = super().complete(apart, seed)
        if not any(x.weight for x in self.inputs.values()):
            raise Invalid  # only weights carry the roles
        return dataclasses.replace(
            program,
            sequence_parallel="tp" in self.mesh and self.chance.random() < 0.5,
            roles=self.roles,
            checkpoints=tuple(self.checkpoints),
            autocast=self.autocast,
        )

    def add_steps(self):
        chance = self.chance
        tokens = [chance.choice([1, 2, 2, 3, 4, 4, 5]), chance.choice([1, 2, 3, 4, 5, 6, 8, 8, 9, 12, 13])]
        for dim, length in zip(
            chance.sample([0, 1], 2, counts=[1, 4]), self.lengths[0].values(), strict=False
        ):
            tokens[dim] = length
        width = chance.choice([2, 3, 4, 4, 6, 8])
        if chance.random() < 0.3:
            ids, table = (
                self.add_input(tokens, "int64"),
                self.weight([rows := chance.choice([4, 5, 8]), width]),
            )
            self.step(f"F.embedding({ids} % {rows}, {table})")
        else:
            self.add_input([*tokens, width], self.dtype)
        for _ in range(chance.randint(2, 4)):
            first = len(self.lines)
            chance.choice([self.attention, self.attention, self.block, self.block, self.other])()
            if self.uses_checkpoints and chance.random() < 0.7:
                joined = self.checkpoints.pop() if self.checkpoints and chance.random() < 0.3 else ()
                self.checkpoints.append((*joined, *filter(None, map(defined_by, self.lines[first:]))))

    def outputs(self):
        return {
            name: spec if self.chance.random() < 0.3 else None for name, spec in super().outputs().items()
        }

    def add_input(self, shape, dtype, annotated=None):
        """What could be a weight mostly is one. All else is plain."""
        is_fixed = not set(shape) & set(self.lengths[0].values()) and 0 not in shape
        if "float" in dtype and len(shape) in (1, 2) and is_fixed and self.chance.random() < 0.8:
            return self.weight(shape, self.chance.choice([None, *range(len(shape))]), dtype)
        name = super().add_input(shape, dtype, self.mark_share)
        x = self.inputs[name]
        self.inputs[name] = x._replace(grad=x.grad and self.trains, weight=False)
        return name

    def weight(self, shape, split=0, dtype=None):
        """The tensor axis splits the dimension `split`, as a rule."""
        chance, axes = self.chance, [[] for _ in shape]
        if set(shape) & set(self.lengths[0].values()):
            raise Invalid
        split = split if chance.random() < 0.85 else chance.choice([None, *range(len(shape))])
        if "tp" in self.mesh and split is not None:
            axes[split].append("tp")
        chance.choice([x for x in axes if not x] or axes).extend(self.roles.get("fully_shard", ()))
        name, grad = super().add_input(shape, dtype or self.dtype, 0), self.trains and chance.random() < 0.85
        self.inputs[name] = Input(tuple(shape), dtype or self.dtype, grad, spec_of(axes), True)
        return name

    def step(self, line):
        if not self.try_step(line):
            raise Invalid
        return list(self.values)[-1]

    def stream(self):
        """The latest value that could be [batch, length, features]."""
        made = [name for name in self.values if name not in self.inputs or name == "v0"]
        fit = [name for name in made if (x := self.values[name]).ndim == 3 and x.is_floating_point()]
        if not fit or not self.values[fit[-1]].numel():
            raise Invalid
        return fit[-1], *self.values[fit[-1]].shape

    def fill(self, template, **fields):
        """Makes the inputs that the template names. Each has a shape, and may have a type or a split."""
        for name, (shape, *how) in ((n, x) for n, x in list(fields.items()) if isinstance(x, tuple)):
            if f"{{{name}}}" in template:
                fields[name] = (self.add_input if isinstance(how[0], str) else self.weight)(shape, *how)
        return template.format(**fields)

    def other(self):
        kind = self.chance.choice([kind for kind in KINDS if kind != "writes" or not self.uses_checkpoints])
        if any(self.try_step(self.chance.choice(KINDS[kind])) for _ in range(8)):
            self.kinds.add(kind)

    def block(self):
        (x, batch, length, width), inner = self.stream(), self.chance.choice([2, 4, 6, 8, 12])
        weights = {"up": ([inner, width], 0), "gate": ([inner, width], 0), "down": ([width, inner], 1)}
        weights |= {"bias": ([inner], 0), "gain": ([width], None), "places": ([16, width], None)}
        self.step(self.fill(self.chance.choice(BLOCKS), x=x, ids=([batch, length], "int64"), **weights))
        self.kinds.add("blocks")

    def attention(self):
        chance, (x, batch, length, width) = self.chance, self.stream()
        (heads, kv_heads), size = chance.choice(HEADS), chance.choice([2, 2, 4])
        keys = chance.choice(self.sizes) if chance.random() < 0.15 else None
        memory = self.add_input([batch, keys, width], self.dtype) if keys else x
        projection = "F.linear({}, {}).unflatten(2, ({}, -1)).transpose(1, 2)"
        q, k, v = (
            self.step(projection.format(source, self.weight([n * size, width]), n))
            for source, n in [(x, heads), (memory, kv_heads), (memory, kv_heads)]
        )
        if chance.random() < 0.25:
            rotation = chance.choice(POSITIONS)
            q, k = (self.step(rotation.format(x=each)) for each in (q, k))
        options = ["scale=0.125"] * (self.autocast or chance.random() < 0.3)
        if heads > kv_heads and chance.random() < 0.5:
            repeat = f"[:, :, None].expand(-1, -1, {heads // kv_heads}, -1, -1).flatten(1, 2)"
            k, v = (self.step(each + repeat) for each in (k, v))
        elif heads > kv_heads:
            options.append("enable_gqa=True")
        kind, keys = chance.choice(list(MASKS)), keys or length
        dense = [chance.choice([1, batch]), chance.choice([1, heads]), length, keys][
            chance.choice([0, 0, 2]) :
        ]
        mask = self.fill(
            chance.choice(MASKS[kind]),
            i=f"torch.arange({q}.shape[2])[:, None]",
            j=f"torch.arange({k}.shape[2])",
            ones=f"torch.ones({q}.shape[2], {k}.shape[2], dtype=torch.bool)",
            q=q,
            n=chance.choice([1, 2, 3, 5]),
            ids=([batch, length], "int64"),
            key_ids=([batch, keys], "int64"),
            seen=(dense, "bool"),
            bias=(dense, self.dtype),
        )
        arguments = ", ".join(filter(None, [q, k, v, mask, *options]))
        out = self.step(f"F.scaled_dot_product_attention({arguments})")
        down = self.weight([width, heads * size], 1)
        self.step(
            f"F.linear({out}.transpose(1, 2).flatten(2), {down}) / 8" + f" + {x}" * (chance.random() < 0.7)
        )
        self.kinds.add(f"attention, {kind}")
