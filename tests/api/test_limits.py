"""The largest meshes, plans and specs: each is taken at its limit, and refused in a line just past it."""

import json

import pytest
import torch
from torch import nn

import tpcompile
from tpcompile import Plan, ShardingError
from tpcompile.api import limits
from tpcompile.tools.explain.dry_run import fake_mesh
from tpcompile_cli import main
from tpcompile_cli.parser import parse

xla_mark = torch.ops.tpcompile.dynamo_mark_sharding


def refusal(words, function, *arguments, **keywords):
    with pytest.raises(ShardingError, match=words) as caught:
        function(*arguments, **keywords)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 1000


def ones(axes):
    return {f"a{i}": 1 for i in range(axes)}


@pytest.mark.parametrize(
    "largest, larger, words",
    [
        ({"tp": 1024}, {"tp": 1025}, "tp splits the weights over 1,025 ranks"),
        ({"a": 2, "b": 1024}, {"a": 2, "b": 1025}, "b splits the weights over 1,025 ranks"),
        ({"a": 512, "b": 256, "tp": 1}, {"a": 512, "b": 257, "tp": 1}, "batch is split over 131,584 ranks"),
        ({"dp": 1024, "tp": 1024}, {"dp": 1025, "tp": 1024}, "limit of 1,048,576"),
        (ones(16), ones(17), "17 axes"),
        ({"a" * 998: 2}, {"a" * 999: 2}, "1,001 characters"),
    ],
    ids=range(6),
)
def test_a_mesh_on_the_command_line(largest, larger, words, capsys):
    texts = [",".join(f"{name}={size}" for name, size in sizes.items()) for sizes in (largest, larger)]
    assert parse(["explain", "org/name", "--mesh", texts[0]]).mesh == largest
    with pytest.raises(SystemExit):
        parse(["explain", "org/name", "--mesh", texts[1]])
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message and len(message) < 1000


def test_the_demo_starts_no_flood_of_processes(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--ranks", "65"])
    assert "limit of 64" in capsys.readouterr().err


def test_a_mesh_of_many_axes():
    with fake_mesh(ones(16)) as mesh:
        assert tpcompile.shard(torch.ones(2), mesh, ("a15",)).placements[15].is_shard(0)
    with fake_mesh(ones(17)) as mesh:
        refusal("17 axes", tpcompile.mark_sharding, torch.ones(2), mesh, (None,))
        refusal("17 axes", tpcompile.parallelize, nn.Linear(2, 2), mesh, {"": "colwise"})


def test_the_axis_that_splits_weights():
    with fake_mesh({"tp": 1024}) as mesh:
        model = tpcompile.parallelize(nn.Linear(2, 2048, device="meta"), mesh, {"": "colwise"})
        assert model.weight.to_local().shape == (2, 2)
    with fake_mesh({"tp": 1025}) as mesh:
        refusal("limit of 1,024", tpcompile.parallelize, nn.Linear(2, 2), mesh, {"": "colwise"})


def test_the_mesh_and_the_spec_of_an_xla_mark():
    x, ids = torch.ones(2, 2), list(range(512 * 257))
    assert xla_mark(x, ids, [512, 257], "None", "(0, 1)".ljust(1000)) is x
    refusal("1,001 characters", xla_mark, x, ids, [512, 257], "None", "(0, 1)".ljust(1001))
    refusal("0 is split over 131,584 ranks", xla_mark, x, ids, [512, 257], "None", "((0, 1), None)")
    refusal("limit of 1,048,576", xla_mark, x, [0], [2**20, 2], "None", "None")
    refusal("4 places for the 131584 device_ids", xla_mark, x, ids, [4], "None", "None")


def test_values_that_are_vast_or_hold_themselves():
    loop, plan, model = [], {}, nn.Sequential(nn.Linear(2, 2))
    loop += [loop, loop]
    plan[""] = plan
    with fake_mesh({"tp": 2}) as mesh:
        for spec in (loop, (10**5000, None), ("tp" * 10**5, None), (None,) * 10**5):
            refusal("The spec", tpcompile.mark_sharding, torch.ones(2, 2), mesh, spec)
            refusal("The spec", tpcompile.parallelize, model, mesh, {"0": spec})
        refusal("no style", tpcompile.parallelize, model, mesh, {"0": "colwise" * 10**5})
        refusal("limit of 64 levels", tpcompile.parallelize, model, mesh, plan)
        refusal("1,001 characters", tpcompile.parallelize, model, mesh, {"*" * 1000 + "0": "colwise"})
        tpcompile.parallelize(model, mesh, {"*" * 999 + "0": "colwise"})
    assert model[0].weight.to_local().shape == (1, 2)


@pytest.mark.parametrize(
    "name, text, size",
    [("a.json", '{"a": "colwise"}', 2**24), ("a", '{"a": "colwise"}', 2**24), ("a", "a: colwise #", 2**20)],
)
def test_the_size_of_a_plan_file(name, text, size, tmp_path):
    (path := tmp_path / name).write_text(text.ljust(size))
    assert Plan.load(path) == {"a": "colwise"}
    path.write_text(text.ljust(size + 1))
    refusal(f"limit of {size >> 20} MiB", Plan.load, path)


def test_aliases_count_as_what_they_stand_for(tmp_path):
    lines = ["k0: &k0 [tp, tp]", *(f"k{i + 1}: &k{i + 1} [*k{i}, *k{i}]" for i in range(40))]
    (path := tmp_path / "plan.yaml").write_text("\n".join(lines))
    refusal("aliases written out, it is above the limit of 16 MiB", Plan.load, path)


def test_a_plan_that_could_not_be_loaded_is_not_saved(tmp_path):
    path = tmp_path / "plan.json"
    refusal("limit of 16 MiB", Plan({"a" * limits.MAX_PLAN_BYTES: "colwise"}).save, path)
    refusal("cannot be saved", Plan({"a": (None,) * 65}).save, path)
    refusal("cannot be saved", Plan({1: "colwise"}).save, path)
    refusal("Cannot write", Plan().save, path / "within")
    assert not path.exists()
    Plan({"a": (None,) * 64}).save(path)
    assert json.loads(path.read_text())["plan"] == {"a": [None] * 64}
