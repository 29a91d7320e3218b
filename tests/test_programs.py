"""Random programs with random marks agree with one process. PROGRAMS=first:last runs other seeds."""

import contextlib
import os
import random

import pytest
import torch
from torch.nn import functional as F

from .checks import check_function, grid, line
from .pool import on_ranks

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "0:4").split(":")))

# x and y are earlier values, d and e dimensions of x, n a size, and i holds indices along d.
STEPS = [
    "{x}.sin()", "F.silu({x})", "{x} * 2 + 1", "-{x} / 3", "{x}.float().double()", "{x}.clone().mul_({y})",
    "{x} + {y}", "{x} * {y}", "{x} - {y}.sum()", "torch.where({x} > 0, {x}, {y})", "{x} / ({y} ** 2 + 1)",
    "{x}.transpose({d}, {e})", "{x}.flatten({d})", "{x}.unflatten({d}, ({n}, -1))", "{x}.reshape({n}, -1)",
    "{x}.unsqueeze({d})", "{x}.squeeze({d})", "{x}.unsqueeze(0).expand({n}, *{x}.shape)", "{x}.contiguous()",
    "{x}.sum({d})", "{x}.mean({d}, True)", "{x}.mean()", "{x}.amax({d})", "{x}.logsumexp({d})",
    "{x}.var({d}, correction=0)", "{x}.softmax({d})", "{x}.cumsum({d})",
    "F.layer_norm({x}, {x}.shape[-1:]) + {x}",
    "{x} @ {y}", "{x} @ {y}.mT", "{x}.mT @ {x}", "F.linear({x}, {y}, {y}.sum(1))",
    "torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}], {d})", "torch.cat({x}.chunk({n}, {d})[::-1], {d})",
    "{x}.narrow({d}, 1, {n})", "{x}[..., ::2]", "{x}.select({d}, -1)", "{x}.flip({d})", "{x}.roll(1, {d})",
    "F.pad({x}, (1, {n}))", "{x}.tril()", "{x}.repeat_interleave(2, {d})", "{x}.diagonal(0, {d}, {e})",
    "{x}.index_select({d}, {i})", "{x}.index_add({d}, {i}, {x}.index_select({d}, {i}).cos())",
    "{x}.gather({d}, ({x} * 1e3).long() % {x}.shape[{d}])", "F.embedding({i} % {x}.shape[0], {x})",
    "{x}.index_fill({d}, {i}, 2.0)", "written({x}, {d})",
]  # fmt: skip


def written(x, dim):
    x = x * 1
    x.narrow(dim, 0, 1).sin_()
    return x


def random_spec(chance, ndim, axes):
    spec = [[] for _ in range(ndim)]
    for axis in chance.sample(axes, len(axes)):
        if ndim and chance.random() < 0.85:
            chance.choice(spec).append(axis)
    return tuple(tuple(entry) or None for entry in spec)


def random_program(seed, axes):
    """Its source and inputs. Steps that do not fit the shapes at hand are dropped."""
    chance = random.Random(seed)
    sizes = chance.choices([1, 2, 3, 4, 5, 6, 7, 12], k=3)
    inputs = [
        torch.randn(chance.choices(sizes, k=chance.randint(1, 3)), dtype=torch.float64) for _ in range(3)
    ]
    values = {f"v{i}": x for i, x in enumerate(inputs)}
    lines = [f"v{i} = m(v{i}, *{random_spec(chance, x.ndim, axes)})" for i, x in enumerate(inputs[:2])]
    while len(values) < 12:
        x, y = chance.choice(list(values)[-3:]), chance.choice(list(values))
        d, e = (chance.randrange(max(1, values[x].ndim)) for _ in range(2))
        picks = [chance.randrange(values[x].shape[d] if values[x].ndim else 1) for _ in range(3)]
        step = chance.choice(STEPS).format(
            x=x, y=y, d=d, e=e, n=chance.randint(1, 3), i=f"torch.tensor({picks})"
        )
        with contextlib.suppress(RuntimeError, IndexError):
            value = eval(step, globals(), values)
            if 0 < value.numel() < 2000 and value.abs().max() < 1e4:
                if chance.random() < 0.3:
                    step = f"m({step}, *{random_spec(chance, value.ndim, axes)})"
                lines.append(f"v{len(values)} = {step}")
                values[f"v{len(values)}"] = value
    lines.append("return v11.flatten() + v9.sin().sum() + v6.mean(), v10, v7")
    return "def program(m, v0, v1, v2):\n    " + "\n    ".join(lines), inputs


def check_program(seed, mesh):
    torch.manual_seed(seed)
    source, inputs = random_program(seed, list(mesh.mesh_dim_names))
    scope = {"torch": torch, "F": F, "written": written, "__name__": __name__}
    exec(source, scope)
    try:
        check_function(scope["program"], *inputs, mesh=mesh, dynamic=seed % 3 == 0 or None)
    except Exception as error:
        error.add_note(f"{source}\non shapes {[tuple(x.shape) for x in inputs]}")
        raise


@pytest.mark.parametrize("seed", SEEDS)
@on_ranks(2)
def test_on_a_line(seed):
    check_program(seed, line())


@pytest.mark.extended
@pytest.mark.parametrize("seed", SEEDS)
@on_ranks(4)
def test_on_four_ranks(seed):
    check_program(seed + 10**6, grid() if seed % 4 else line())
