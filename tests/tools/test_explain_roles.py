"""`tpcompile explain` on axes that have roles."""

import json
import re
from collections import Counter

import pytest

from tpcompile import ShardingError
from tpcompile.tools.explain.surprises import surprises_of
from tpcompile.tools.explain.view import view
from tpcompile.tools.explain.why import find_value, why
from tpcompile_cli import main

from .test_explain import MODELS, explained
from .test_report_truth import MEMORY_ERROR

SHARDED = {"fully_shard": ("dp",)}
BOTH = {"fully_shard": ("dp", "cp"), "context_parallel": ("cp",)}
TOWER_BYTES = 4 * (32 + 2 * 32 * 64)
extended = pytest.mark.extended


def kinds(e):
    return {each.kind for each in surprises_of(e)} - {"exposed_communication"}


def by_stream(pairs):
    totals = Counter()
    for key, amount in pairs:
        totals[key] += amount
    return totals


@pytest.fixture(scope="module")
def attending():
    return explained("attending", {"dp": 2, "cp": 2}, **BOTH)


@pytest.mark.quick
def test_the_command_compares_sharded_weights_with_whole_ones(tmp_path, capsys):
    files = ["--json", str(tmp_path / "a.json"), "--html", str(tmp_path / "a.html")]
    flags = [
        "--mesh=dp=4",
        "--length=8",
        "--fully-shard=dp",
        "--versus",
        "--fully-shard=",
        "--data-parallel=dp",
    ]
    assert main(["explain", f"{MODELS}:Tower", *flags, *files]) == 0
    assert re.search(r"data_parallel +- +dp\n +fully_shard +dp +-\n", capsys.readouterr().out)
    sharded = json.loads((tmp_path / "a.json").read_text())
    assert (sharded["setting"]["fully_shard"], sharded["setting"]["batch"]) == (["dp"], 4)
    for side, held in ((sharded, TOWER_BYTES // 4), (sharded["versus"], TOWER_BYTES)):
        assert [side["memory"][x] for x in ("parameters", "gradients", "optimizer")] == [held, held, 2 * held]
        assert {each["kind"] for each in side["surprises"]} <= {"exposed_communication"}
    assert sharded["memory"]["gathered"] >= TOWER_BYTES
    assert sharded["versus"]["memory"]["gathered"] == 0
    assert "Roles: fully_shard over dp, no tensor axis." in (tmp_path / "a.html").read_text("utf-8")


def test_what_the_roles_ask_for_is_no_surprise(attending):
    assert not kinds(attending)
    assert re.search(r"backward +all_gather +dp .* weights are gathered again", view(attending))
    assert "training on 2 x" in view(attending)


def test_transfers_count_what_backward_repeats(attending):
    planned = by_stream(((x.kind, x.axis), x.bytes * n) for x, n in attending.totals.transfers.items())
    run = by_stream(((x.kind, x.axis), x.bytes) for x in attending.step.collectives)
    assert planned["all_gather", "dp"] == run["all_gather", "dp"] > run["reduce_scatter", "dp"]


def test_why_names_the_role(attending):
    text = why(attending, find_value(attending, "blocks.0.up"))
    assert "Along dp: it is split on dim 0. The axis splits the batch, for fully_shard." in text
    assert "Along cp: it is split on dim 1. The axis splits the sequence" in text
    assert "The axis splits the weights" in why(attending, find_value(attending, "blocks.0.up.weight"))


@extended
def test_a_single_sequence_is_no_uneven_batch():
    e = explained("attending", {"dp": 2}, batch=1, data_parallel=("dp",))
    assert not kinds(e)
    assert "only one sequence, so it is split over dp" in view(e)


@pytest.mark.parametrize(
    "words, name, mesh, arguments",
    [
        ("over hosts with fully_shard", "vast", {"hosts": 4, "dp": 2}, {"data_parallel": ("hosts",)}),
        ("gathers and computes all", "Block", {"dp": 2, "tp": 2}, {"plan": {"up": "replicate"}}),
        ("Give dp a size", "Tower", {"dp": 48}, {}),
        ("multiple of 4", "Tower", {"dp": 4}, {"batch": 5}),
    ],
)
def test_real_surprises_remain(words, name, mesh, arguments, tmp_path):
    found = surprises_of(explained(name, mesh, tmp_path=tmp_path, **SHARDED, **arguments))
    assert any(words in f"{each.text} {each.fix}" for each in found), found
    assert "gathered_weight" not in {each.kind for each in found}


@extended
def test_a_function_may_give_the_roles_itself():
    e = explained("with_own_roles", {"dp": 2}, batch=2)
    assert (e.scenario.fully_shard, kinds(e)) == (("dp",), set())
    with pytest.raises(ShardingError, match=r"roles \(fully_shard over dp\) the flags cannot change"):
        explained("with_own_roles", {"dp": 2}, data_parallel=("dp",))


@extended
@pytest.mark.parametrize(
    "name, mesh, roles",
    [
        ("deep_and_wide", {"dp": 4, "cp": 2}, BOTH),
        ("deep_and_wide", {"dp": 4}, {"data_parallel": ("dp",)}),
        ("deep_and_narrow", {"dp": 4}, SHARDED),
    ],
)
def test_a_few_layers_tell_what_all_would(name, mesh, roles):
    short, full = (explained(name, mesh, every_layer=every_layer, **roles) for every_layer in (False, True))
    assert str(short.shortening) == "4 of 13 layers"
    sizes, counts = (
        [by_stream(((x.phase, x.kind, x.axis), amount(x)) for x in e.step.collectives) for e in (short, full)]
        for amount in (lambda x: x.bytes, lambda x: 1)
    )
    assert sizes[0] == sizes[1]
    assert counts[0] == pytest.approx(counts[1], abs=1)
    assert short.memory[:4] == full.memory[:4]
    # Only the buckets that are in flight are a guess.
    assert short.memory.gathered == pytest.approx(full.memory.gathered, abs=full.graphs[0].bucket_bytes)
    assert short.memory.peak == pytest.approx(full.memory.peak, rel=MEMORY_ERROR)
