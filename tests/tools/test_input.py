"""What users hand to the command line: flags, models and plan files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.support import ROOT
from tpcompile import Plan, ShardingError
from tpcompile.tools.explain.hardware import HARDWARE
from tpcompile.tools.loading.loader import load
from tpcompile.tools.scenario import Scenario
from tpcompile_cli import main, parser, values
from tpcompile_cli.parser import parse

from . import explain_models

MODELS = explain_models.__file__
PLAN = {"*.up": "colwise", "0.10": "rowwise", "down.weight": (("tp", 0), None)}
JSON = '{"*.up": "colwise",\n "0.10": "rowwise",\n "down.weight": [["tp", 0], null]}\n'
YAML = "# a plan\n'*.up': colwise\n0.10: rowwise\ndown.weight: [[tp, 0], null]\n"


@pytest.mark.quick
@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["explain", "--help"],
        ["explain", "x", "--mesh=tp=0"],
        ["verify", "x", "--mesh=dp=2", "--fully-shard=pd"],
    ],
)
def test_help_and_bad_flags_need_no_torch(words):
    code = "import sys; sys.modules['torch'] = None; import tpcompile_cli; tpcompile_cli.main()"
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=ROOT, capture_output=True, text=True)
    assert ("usage: tpcompile" in done.stdout) == ("--help" in words) == (done.returncode == 0)
    assert "Traceback" not in done.stderr


def test_the_parser_offers_each_preset():
    assert list(parser.HARDWARE) == list(HARDWARE)


@pytest.mark.parametrize("text", ["dp=2,tp=4", " dp = 2 , TP = 4 ", "dp=2,tp=4,"])
def test_a_mesh_as_people_type_it(text):
    assert list(values.mesh(text).items()) == [("dp", 2), ("tp", 4)]


def refusal(capsys, *words):
    try:
        status = main(["explain", *map(str, words)])
    except SystemExit as exit:
        status = exit.code
    printed = capsys.readouterr()
    assert (status, printed.out, printed.err.count("\n")) == (2, "", 1)
    return printed.err


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--mesh=tp", "not a mesh"),
        ("--mesh=tp=-2", "whole number"),
        ("--mesh=tp=2,tp=2", "twice"),
        ("--mesh=tp=1025", "limit of 1,024"),
        ("--mesh=dp=32768,tp=64", "limit of 1,048,576"),
        ("--fully-shard=dp", "--fully-shard names the axis 'dp', which the mesh lacks. Choose from 'tp'"),
        ("--data-parallel=TP", "which is the tensor axis"),
        ("--mesh=dp=2 --data-parallel=dp --fully-shard=dp", "--data-parallel and --fully-shard cannot share"),
        ("--mesh=dp=2 --data-parallel=dp --sequence-parallel", "Add tp to --mesh"),
        ("--mesh=dp=262144 --fully-shard=dp", "limit of 131,072"),
        ("--mesh=dp=2,tp=2 --fully-shard=dp --versus --mesh=tp=4", "which the mesh lacks"),
        (f"--batch={'9' * 5000}", "limit"),
        ("--length=0", "whole number"),
        ("--dtype=int4", "bfloat16"),
        ("--hardware=abacus", "h100"),
        ("--frobnicate", "--frobnicate"),
        ("--plan=missing.yaml", "no file"),
        (f"--plan={MODELS}", "Cannot read the plan"),
        ("--json=missing/a.json", "no folder"),
        ("--html=.", "is a folder"),
        ("--versus", "flags that differ"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_flag_gets_one_line(flags, words, capsys):
    assert words in refusal(capsys, f"{MODELS}:Tower", "--mesh=tp=2", *flags.split(" "))


def test_roles_as_people_type_them():
    flags = ["--mesh=hosts=2,dp=2048,cp=2", "--fully-shard= dp, cp,", "--context-parallel=cp"]
    arguments = parse(["explain", "x", *flags, "--versus", "--mesh=a=3,dp=2,cp=2,tp=2", "--fully-shard="])
    first, second = map(Scenario.from_arguments, (arguments, arguments.versus))
    assert (first.fully_shard, first.tensor_axis, first.replicas) == (("dp", "cp"), "hosts", 2048)
    assert (second.fully_shard, second.data_parallel, second.replicas) == ((), ("a", "dp"), 6)


@pytest.mark.parametrize(
    "line, words",
    [
        ("net.py:build --plan p.json --json p.json", "--json p.json would overwrite the plan"),
        ("net.py:build --plan p.json --html model/../p.json", "the plan"),
        ("net.py:build --plan symbolic --json ~/p.json", "the plan"),
        ("net.py:build --plan p.json --json symbolic", "the plan"),
        ("net.py:build --plan p.json --json hard", "the plan"),
        ("net.py:build --json p.json --versus --plan p.json", "the plan"),
        ("net.py:build --plan p.json --versus --plan model/config.json --json p.json", "the plan"),
        ("net.py:build --html net.py", "the model's file"),
        ("net.py:build --html model/layers.py", "Python source"),
        ("model --json model/config.json", "the model's config"),
        ("model/config.json --json linked/config.json", "the model's config"),
        ("model --json hard_layers", "Python source"),
        ("some/name --json hub/models--some--name/snapshots/1/config.json", "the model's config"),
        ("model --json model/new --html linked/new", "the output of --json"),
        ("model --json dangling --html new", "the output of --json"),
        ("model --json p.json --html hard", "the output of --json"),
        ("model --json p.json --html model/page.html", None),
        ("model --json /dev/null --html /dev/null", None),
        ("model --json new --versus --json other --html new", None),
    ],
)
def test_no_output_overwrites_an_input_or_another_output(line, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    downloaded = (f"hub/models--some--name/{name}" for name in ("refs/main", "snapshots/1/config.json"))
    for file in map(Path, ("p.json", "net.py", "model/config.json", "model/layers.py", *downloaded)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("1")
    for link, target in {"symbolic": "p.json", "linked": "model", "dangling": "new"}.items():
        Path(link).symlink_to(target)
    for link, target in {"hard": "p.json", "hard_layers": "model/layers.py"}.items():
        Path(link).hardlink_to(target)
    if words is None:
        assert parse(["explain", "--mesh=tp=2", *line.split()]).json
    else:
        assert words in refusal(capsys, "--mesh=tp=2", *line.split())


@pytest.mark.parametrize(
    "model, words",
    [
        ("./missing", "no file or folder"),
        ("missing.py:build", "no file"),
        (MODELS, "name the function"),
        (f"{MODELS}:Towre", "Did you mean 'Tower'"),
        (f"{MODELS}:failing", "ValueError: no such layer (explain_models.py:"),
        (f"{MODELS}:needy", "'config'"),
        (f"{MODELS}:not_a_model", "returned a str"),
        (f"{MODELS}:Branching", "branches on the value of a tensor"),
        (Path(MODELS).parent, "no config.json"),
    ],
    ids=lambda text: str(text)[-16:],
)
def test_a_bad_model_gets_one_line(model, words, capsys):
    assert words in refusal(capsys, model, "--mesh=tp=2")


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"model_type": "none"}', '{"model_type": "llama", "hidden_size": "x"}']
)
def test_a_bad_config_gets_one_line(text, tmp_path, capsys):
    (tmp_path / "config.json").write_text(text)
    assert str(tmp_path) in refusal(capsys, tmp_path, "--mesh=tp=2")


def test_a_repositorys_code_runs_only_when_asked(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "model").mkdir()
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nraise ValueError('it ran')"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    assert "--trust-remote-code" in refusal(capsys, folder, "--mesh=tp=2")

    known = {
        "model_type": "gpt2",
        "n_layer": 1,
        "_attn_implementation_internal": str(folder),
        "auto_map": classes,
    }
    (folder / "config.json").write_text(json.dumps(known))
    assert load(Scenario(str(folder), {"tp": 2})).model.config._attn_implementation == "sdpa"
    assert "1024 positions" in refusal(capsys, folder, "--mesh=tp=2", "--length=1025")
    assert not (tmp_path / "ran").exists()

    assert "it ran" in refusal(capsys, folder, "--mesh=tp=2", "--trust-remote-code")
    assert (tmp_path / "ran").exists()


def test_a_model_has_no_data_or_seeded_data():
    scenario = Scenario(f"{MODELS}:Block", {"dp": 3, "tp": 2}, length=5, dtype="bfloat16")
    empty, first, again, other = (load(scenario, seed=seed) for seed in (None, 1, 1, 2))
    assert empty.model.up.weight.is_meta
    (x,), _ = first.inputs
    assert (x.shape, x.dtype) == ((3, 5, 32), torch.bfloat16)
    assert torch.equal(first.model.up.weight, again.model.up.weight)
    assert not torch.equal(first.model.up.weight, other.model.up.weight)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("plan.json", JSON),
        ("plan.json", f'{{"version": 1, "plan": {JSON}}}'),
        (
            "plan",
            JSON.replace("\n", "\r\n\t").replace('"colwise"', '" ColWise "').replace('"*.up"', '"*.up "'),
        ),
        ("plan.yaml", YAML),
        ("plan.yml", YAML.replace("\n", " \t\r\n").replace("rowwise", "ROWWISE").replace("null", "None")),
        ("plan.txt", YAML.replace("'*.up': ", "*.up :\xa0")),
        ("plan.yaml", "---\nversion: 1\nplan:\n" + "".join(f"\t{line}\n" for line in YAML.splitlines())),
        ("plan.yaml", yaml.dump(PLAN)),
        ("plan.yaml", YAML.replace("[tp, 0], null", "&axes [!!str tp, +0], ~")),
    ],
    ids=range(9),
)
def test_a_plan_as_people_save_it(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert Plan.load(tmp_path / name) == PLAN


@pytest.mark.parametrize(
    "text, words",
    [
        ("", "not a plan"),
        ("a: colwise\nb: [tp\n", "line 3"),
        ("a: colwise\n'a ': rowwise", "'a' appears twice"),
        ("a:\n  b: colwise", "Write a style"),
        ("a:", "Write a style"),
        ("version: 1\na: colwise", "With a version"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
        ("a: &x [*x]", "Cannot read"),
        ("[" * 5000, "Cannot read"),
        ("a: [!!bool tp]", "'tp' on line 1 is no style or axis"),
        ("a: [1" + ":1" * 2000 + "]", "on line 1 is no style or axis"),
    ],
    ids=range(11),
)
def test_a_bad_yaml_plan_gets_one_line(text, words, tmp_path):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(ShardingError, match=words) as caught:
        Plan.load(tmp_path / "plan.yaml")
    assert "\n" not in str(caught.value)
