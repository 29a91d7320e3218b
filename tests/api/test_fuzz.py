"""Our parsers on valid text with random edits. Each gives a value that reads back, or refuses in one line."""

import ast
import json
import random
from argparse import ArgumentTypeError

import pytest
import torch
import yaml
from hypothesis import settings
from torch import nn

import tpcompile
from tpcompile import Plan, ShardingError
from tpcompile.api.resolve import Resolution
from tpcompile.api.roles import NO_ROLES
from tpcompile.runtime.mesh import axes_of
from tpcompile.tools.explain.dry_run import fake_mesh
from tpcompile_cli import values

pytestmark = pytest.mark.filterwarnings("error")

CASES = 5 * settings().max_examples
PIECES = [
    *"()[]{},:=*?!&%@#|<>-+._~\\\"'`019 \t\r\n\0\x85\xa0\u2028\ufeff\ud800²٣é",
    *("tp", "dp", "TP", "None", "null", "true", "colwise", "version", "plan", "1e999", "0x", "9" * 5000),
    *("---\n", "? ", ": ", "- ", "<<: ", "&a ", "*a", "\\U7fffffff", "\\ud800", "2001-02-30", "[z-a]", "[["),
    *(f"!!{tag} " for tag in ("int", "float", "bool", "timestamp", "binary", "set", "omap", "map", "seq")),
]
PLAN = {"*.0": "colwise", "1.weight": (None, ("tp", 0)), "0.1": ("dp", None)}
PLAN_FILES = [
    json.dumps({"version": 1, "plan": PLAN}, indent=1),
    yaml.dump({"version": 1, "plan": PLAN}),
    "*.0: colwise\n1.weight: &a [null, [tp, 0]]  # both\n0.1: *a\n",
]


def edited(samples):
    rng = random.Random(0)
    for _ in range(CASES):
        text = rng.choice(samples)
        for _ in range(rng.randint(1, 3)):
            at, other = (rng.randrange(len(text) + 1) for _ in range(2))
            piece = rng.choice(["", text[other : other + 9], *rng.sample(PIECES, 4)])
            text = text[:at] + piece + text[at + rng.choice([0, 0, 1, 2, 7]) :]
        yield text


def accepted(read, inputs, refusal=ShardingError):
    """The inputs that `read` takes, with its results."""
    pairs = []
    for given in inputs:
        try:
            pairs.append((given, read(given)))
        except refusal as error:
            assert len(str(error).splitlines()) == 1 and len(str(error)) < 3000, given
        except Exception as error:
            pytest.fail(f"{given!r}: {error!r}")
    assert CASES / 100 < len(pairs) < CASES
    return pairs


def test_meshes():
    for text, sizes in accepted(values.mesh, edited(["8", "tp=8", "dp=64, tp=8"]), ArgumentTypeError):
        assert len(sizes) == max(1, text.count("=")) and min(sizes.values()) > 0, text
        assert values.mesh(",".join(f"{name}={size}" for name, size in sizes.items())) == sizes


def test_spec_strings():
    def mark(spec):
        return torch.ops.tpcompile.dynamo_mark_sharding(x, [0, 1, 2, 3], [2, 2], "('dp', 'tp')", spec)

    x, specs = torch.ones(2, 2), edited(["('dp', 'tp')", "(('dp', 1), None)", "[None, 0]", "None"])
    # torch refuses a string that UTF-8 cannot hold before we see it.
    for text, _ in accepted(mark, (spec.replace("\ud800", "\\ud800") for spec in specs)):
        spec = ast.literal_eval(text.strip())
        assert spec is None or len(spec) == 2, text


def test_specs():
    def entry(depth):
        if depth < 3 and rng.random() < 0.25:
            return rng.choice([tuple, list])(entry(depth + 1) for _ in range(rng.randrange(3)))
        return rng.choice([None, "dp", "tp", 0, 1] * 3 + [2, -1, True, 1.0, "", b"tp", {}, torch.ones(2)])

    def placements(spec):
        return tpcompile.shard(torch.ones(2, 2), mesh, spec).placements

    rng = random.Random(0)
    with fake_mesh({"dp": 2, "tp": 2}) as mesh:
        for spec, found in accepted(placements, ((entry(1), entry(1)) for _ in range(CASES))):
            groups = [x if isinstance(x, tuple | list) else [x] for x in spec]
            for names, placement in zip([("dp", 0), ("tp", 1)], found, strict=True):
                dims = [dim for dim, group in enumerate(groups) for axis in group if axis in names]
                assert dims == ([] if placement.is_replicate() else [placement.dim]), spec


def test_plan_files(tmp_path):
    def load(text):
        path.write_bytes(text.encode(errors="surrogatepass"))
        return Plan.load(path)

    path = tmp_path / "plan"
    plans = [plan for _, plan in accepted(load, edited(PLAN_FILES))]
    for plan in plans:
        plan.save(path)
        assert Plan.load(path) == plan
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2))
    with fake_mesh({"dp": 2, "tp": 2}) as mesh:
        accepted(lambda plan: Resolution(model, axes_of(mesh), NO_ROLES).add_plan(plan), plans)
