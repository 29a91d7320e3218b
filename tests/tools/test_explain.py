"""`tpcompile explain`. That real runs agree with it is tested beside `verify`."""

import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

from bench.cost import FULL_SIZE
from tests.support import ROOT
from tpcompile import ShardingError
from tpcompile.api.report import Reports
from tpcompile.testing.families import hugging_face
from tpcompile.tools.explain.command import as_json
from tpcompile.tools.explain.explanation import explain
from tpcompile.tools.explain.extrapolation import _repeated, without_layer_numbers
from tpcompile.tools.explain.grid import grid
from tpcompile.tools.explain.hardware import HARDWARE
from tpcompile.tools.explain.repeats import LayerPattern, find_shortening
from tpcompile.tools.explain.surprises import surprises_of
from tpcompile.tools.explain.view import view
from tpcompile.tools.explain.why import find_value, why
from tpcompile.tools.scenario import ROLES, Scenario
from tpcompile_cli import main

from . import explain_models

MODELS = explain_models.__file__


def explained(name, mesh=None, plan=None, tmp_path=None, **options):
    if plan is not None:
        (tmp_path / "plan.json").write_text(json.dumps(plan))
    fields = {key: options.pop(key) for key in ("batch", "sequence_parallel", *ROLES) if key in options}
    scenario = Scenario(
        f"{MODELS}:{name}", mesh or {"tp": 2}, plan and tmp_path / "plan.json", length=8, **fields
    )
    return explain(scenario, **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    hugging_face("llama", tie_word_embeddings=False).config.save_pretrained(folder)
    return explain(Scenario(str(folder), {"dp": 2, "tp": 2}, length=16))


def test_the_view_fits_a_screen_and_folds_equal_layers(llama):
    text = view(llama)
    assert 20 < len(text.splitlines()) <= 50
    assert max(map(len, text.splitlines())) <= 120
    # A replica has 16 tokens of 64 floats.
    assert re.search(
        r"2 x +4.1 kB forward +all_reduce tp modeling_llama.py:\d+ +mm in o_proj is a partial sum", text
    )
    assert re.search(r"\[null, tp\] +model.layers.\*.{self_attn.o_proj, mlp.down_proj}", text)
    assert "attention_forward(2)" in text
    assert "head_loss: " in text.partition("Declined")[2]
    assert re.search(r"Estimates.*\n +Memory +peak.*\n +Time +step.*compute.*exposed", text)
    assert "logits" in text.partition("Estimates")[0]


def test_the_json_extends_the_reports_format(llama):
    document = json.loads(json.dumps(as_json(llama)))
    (graph,), (plain,) = document["graphs"], json.loads(Reports(llama.totals.reports).to_json())["graphs"]
    assert document["version"] == 1
    assert graph == plain | {"calls": 1}
    assert document["plan"]["lm_head.weight"] == ["tp", None]
    split, norms, frequencies = 2 * 51 * 64 + 2 * (2 * 64 + 2 * 32 + 3 * 96) * 64 // 2, 5 * 64, 16
    memory = document["memory"]
    assert memory["parameters"] == 4 * (split + norms + frequencies)
    assert memory["optimizer"] == 2 * memory["gradients"] == 8 * (split + norms)
    assert memory["peak"] > memory["parameters"] + memory["optimizer"] + memory["gradients"]
    assert document["surprises"][0]["kind"] == "gathered_output"


def test_the_json_keeps_its_keys(llama):
    document = as_json(llama)
    assert [" ".join(document[key]) for key in ("setting", "memory", "time")] == [
        "model mesh plan sequence_parallel batch length dtype inference trust_remote_code "
        "data_parallel fully_shard context_parallel expert_parallel hardware",
        "parameters gradients optimizer activations peak gathered",
        "step compute communication exposed",
    ]
    assert " ".join(document) == "version graphs setting extrapolated_from plan memory time surprises"
    assert " ".join(document["surprises"][0]) == "kind text mend seconds"


def test_why_leads_back_to_the_annotation(llama):
    by_batch, by_weight = why(llama, find_value(llama, "layers.1.mlp")).split("Along tp:")
    assert by_batch.rstrip().endswith("an input, which is given split.")
    assert re.search(r"all_reduce.*replicated.*\n.*mm.*partial sum", by_weight)
    assert by_weight.endswith("model.layers.1.mlp.down_proj.weight, split by the inferred plan.")
    line = llama.step.collectives[1].source.rpartition("/")[2]
    assert find_value(llama, line).node.module == "model.layers.0.self_attn.o_proj"
    with pytest.raises(ShardingError, match=r"Did you mean 'model\.norm'"):
        find_value(llama, "model.nrom")


def test_the_grid_shows_who_holds_what(llama):
    def cells(name):
        lines = grid(llama.scenario.mesh, find_value(llama, name)).splitlines()
        return [" ".join(line.split()) for line in lines[1:]]

    assert cells("lm_head.weight") == ["dim 0 0:51 | 0 2", "dim 0 51:101 | 1 3"]
    assert cells("layers.0.mlp.up_proj") == [
        "dim 2 0:48 dim 2 48:96",
        "dim 0 0:1 | 0 | 1",
        "dim 0 1:2 | 2 | 3",
    ]
    assert cells("model.norm.weight") == ["all | 0 1 2 3"]


@pytest.mark.quick
def test_the_command_compares_two_plans_and_writes_files(tmp_path, capsys):
    (plan := tmp_path / "plan.yaml").write_text("*.up: colwise\n")
    files = ["--json", str(tmp_path / "a.json"), "--html", str(tmp_path / "a.html")]
    assert (
        main(
            ["explain", f"{MODELS}:Tower", "--mesh=tp=2", "--length=8", "--versus", f"--plan={plan}", *files]
        )
        == 0
    )
    assert re.search(r"layers.0.down.weight +\[null, tp\] +replicate", capsys.readouterr().out)
    first = json.loads((tmp_path / "a.json").read_text())
    assert [side["memory"]["parameters"] for side in (first, first["versus"])] == [4 * 2080, 4 * 3104]
    assert "layers.0.up" in (tmp_path / "a.html").read_text("utf-8")
    assert not torch.distributed.is_initialized()


def test_a_mark_and_a_plans_entry_are_named(tmp_path):
    e = explained("marked")
    assert re.search(r"the mark at .*explain_models.py:\d+", why(e, find_value(e, "act")))
    e = explained("Block", plan={"up": "colwise"}, tmp_path=tmp_path)
    assert "up.weight, split by the plan's entry 'up': 'colwise'" in why(e, find_value(e, "act"))


@pytest.mark.parametrize(
    "kind, words, name, arguments",
    [
        ("memory", "fully_shard", "vast", {"mesh": {"dp": 4, "tp": 2}}),
        ("fallback", "_fft_r2c", "Spectral", {"plan": {"up": "colwise", "down": "rowwise"}}),
        ("graph_break", "explain_models.py", "Broken", {}),
        (
            "gathered_weight",
            "up.weight",
            "Tower",
            {"plan": {"*.up": ["dp", None]}, "mesh": {"dp": 2, "tp": 1}},
        ),
        ("replicated_weight", "up.weight and 1 more", "Block", {"plan": {"up": "replicate"}}),
        ("spans_hosts", "2 hosts", "Block", {"mesh": {"tp": 2, "dp": 8}}),
        ("uneven_batch", "multiple of 4", "Tower", {"mesh": {"dp": 4, "tp": 1}, "batch": 5}),
    ],
)
def test_a_surprise_comes_with_its_fix(kind, words, name, arguments, tmp_path):
    found = surprises_of(explained(name, tmp_path=tmp_path, **arguments))
    surprise = next(each for each in found if each.kind == kind)
    assert words in f"{surprise.text} {surprise.fix}"
    assert surprise.seconds is not None or surprise is found[0]
    costs = [each.seconds for each in found if each.seconds is not None]
    assert costs == sorted(costs, reverse=True)


def test_a_good_plan_has_no_surprise_and_faster_hardware_takes_less_time():
    slow, fast = (explained("Tower", hardware=HARDWARE[name]) for name in ("a100", "b200"))
    assert fast.time.compute < slow.time.compute
    assert fast.time.step == pytest.approx(fast.time.compute + fast.time.exposed)
    assert {each.kind for each in surprises_of(fast)} <= {"exposed_communication"}


@pytest.mark.parametrize("sequence_parallel", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_few_layers_tell_what_all_would(sequence_parallel):
    short, full = (
        explained("deep", {"dp": 2, "tp": 2}, sequence_parallel=sequence_parallel, every_layer=every_layer)
        for every_layer in (False, True)
    )
    assert (str(short.shortening), full.shortening) == ("4 of 13 layers", None)
    assert Counter(short.step.collectives) == Counter(
        replace(each, cause=without_layer_numbers(each.cause)) for each in full.step.collectives
    )
    assert Counter(short.step.kernels) == Counter(full.step.kernels)
    assert short.memory == pytest.approx(full.memory, rel=0.01)
    assert short.time == pytest.approx(full.time, rel=0.01)
    assert find_value(short, "layers.11.up.weight").title.startswith("layers.1.up.weight")


def test_what_a_layer_adds_is_repeated_in_its_place():
    assert _repeated(list("axz"), list("axxz"), times=3) == list("axxxxz")


@pytest.mark.extended
def test_a_model_that_counts_its_layers_gets_all_of_them():
    e = explained("counted")
    assert e.shortening is None
    assert sum(each.phase == "forward" for each in e.step.collectives) == 13


def test_layers_repeat_after_a_start_and_with_a_period():
    def block(i):
        layer = explain_models.Block(hidden=16 if i < 2 else 64, act=nn.ReLU if i % 3 else nn.GELU)
        layer.number = i
        return layer

    with torch.device("meta"):
        model = nn.ModuleDict({"layers": nn.ModuleList(map(block, range(30)))})
        shortening = find_shortening(model)
        assert shortening.patterns == (LayerPattern("layers", depth=30, start=2, period=3),)
        with shortening.applied_to(model):
            assert [layer.number for layer in model.layers] == list(range(9))
        assert [layer.number for layer in model.layers] == list(range(30))
        model.layers[-1] = explain_models.Block(hidden=8)
        assert find_shortening(model) is None


@pytest.mark.extended
@pytest.mark.parametrize("family, flags", [("bert", []), ("vit", []), ("t5", []), ("gpt2", ["--inference"])])
def test_other_kinds_of_model(family, flags, tmp_path, capsys):
    hugging_face(family).config.save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path / "config.json"), "--mesh=tp=2", "--length=8", *flags]) == 0
    printed = capsys.readouterr().out
    assert re.search("forward +all_reduce", printed)
    assert ("backward" in printed) == (not flags)


@pytest.mark.extended
def test_llama_70b_on_512_ranks(tmp_path):
    import transformers

    transformers.LlamaConfig(**FULL_SIZE["Llama 3 70B"][1], dtype="bfloat16").save_pretrained(tmp_path)
    code = (
        "import sys, tpcompile_cli; tpcompile_cli.main(sys.argv[1:]);"
        "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    )
    command = [sys.executable, "-c", code, "explain", tmp_path, "--mesh=dp=64,tp=8"]
    *lines, kilobytes = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert 1e5 < int(kilobytes) < 2e6
    assert len(lines) <= 50
    assert sum(bool(re.match(r" +80 x +33.6 MB \w+ +all_reduce tp", line)) for line in lines) == 4
    assert "does not fit" in next(line for line in lines if line.startswith("  1."))
