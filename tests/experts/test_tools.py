"""`explain` and `verify` on mixtures of experts."""

import json

import pytest

from bench.plans import MODELS, explain_both
from tests.support.pool import extended
from tests.tools.test_verify import job_of, verified
from tpcompile_cli import main

from .support import mixture_model


@pytest.fixture
def folder(tmp_path):
    mixture_model("qwen3_moe", num_hidden_layers=2).config.save_pretrained(tmp_path)
    return tmp_path


def test_explain_takes_the_role_and_expects_even_routing(folder, capsys):
    flags = "--mesh dp=4,tp=2 --expert-parallel dp --batch 8 --length 64 --loss-only --dtype float32"
    assert main(["explain", str(folder), *flags.split(), "--json", str(folder / "out.json")]) == 0
    document = json.loads((folder / "out.json").read_text())
    (graph,) = document["graphs"]
    assert document["setting"]["expert_parallel"] == document["setting"]["data_parallel"] == ["dp"]
    sent = [c["bytes"] for c in graph["collectives"] if c["cause"].startswith("the tokens go")]
    # A rank holds 2 of 8 experts, and so gets the 1 - 6/8 * 5/7 of all 512 tokens that choose either.
    assert sent == [238 * 64 * 4] * 4
    assert not graph["moved_weights"] and not {"moved_activations"} & {
        x["kind"] for x in document["surprises"]
    }
    assert "2 x model.layers.*.mlp.gate: 2 ranks along tp each compute the same mm" in capsys.readouterr().out


@pytest.mark.extended
@pytest.mark.parametrize("axis, collective", [("dp", "all_to_all"), ("tp", "all_reduce")])
def test_verify_finds_no_difference(folder, axis, collective):
    roles = {"expert_parallel": (axis,), "data_parallel": ("dp",) * (axis == "dp")}
    job = job_of(str(folder), {"overlap": "always"}, mesh={axis: 2}, batch=4, length=8, **roles)
    assert collective in verified(folder, job, agrees=True)


@pytest.mark.parametrize("name, ranks", [extended(name, ranks) for name in MODELS for ranks in (8, 16)])
def test_at_full_size_the_inferred_plan_is_as_good_as_megatrons(name, ranks):
    inferred, by_hand = explain_both(name, ranks)
    assert inferred.time.step <= 1.05 * by_hand.time.step
    assert not inferred.step.moved_weights and not inferred.step.fallbacks
