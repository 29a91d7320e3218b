"""`tpcompile verify` names the op that is wrong, and no other."""

import json
import operator
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpcompile_cli
from tests.support import ROOT
from tests.support.pool import on_ranks
from tpcompile.compiler.ir.node import info
from tpcompile.compiler.ir.program import insert_before, value_of
from tpcompile.compiler.lowering import repeat
from tpcompile.integrations.transformers.from_config import config_changes
from tpcompile.rules.rule import RULES
from tpcompile.tools.scenario import Scenario
from tpcompile.tools.verify.command import VerifyJob, verify_on_rank
from tpcompile.tools.verify.rounding import compare, jittered

from .meshes import mesh_of

MODELS = ROOT / "tests" / "tools" / "verify_models.py"
KERNELS, IN_PARTS = {"kernels": "triton"}, {"overlap": "always"}
SHARDED = {"mesh": {"dp": 2}, "fully_shard": ("dp",)}
CONTEXT = {"mesh": {"cp": 2}, "context_parallel": ("cp",)}
extended = pytest.mark.extended


def job_of(model, options=None, dynamic=False, loss_only=False, layers=None, **scenario):
    model = f"{MODELS}:{model}" if model.isidentifier() else model
    return VerifyJob(
        Scenario(model, **{"mesh": {"tp": 2}} | scenario), options or {}, dynamic, loss_only, layers
    )


def judge(job, folder):
    with mock.patch.dict(RULES):
        conclusion = verify_on_rank(job, mesh_of(job.scenario), folder)
    if conclusion:
        (folder / "conclusion.json").write_text(json.dumps(conclusion))
    dist.barrier()


@on_ranks(2)
def on_two_ranks(job, folder):
    judge(job, folder)


@on_ranks(4)
def on_four_ranks(job, folder):
    judge(job, folder)


def verified(folder, job, agrees):
    (on_two_ranks if job.scenario.ranks == 2 else on_four_ranks)(job=job, folder=folder)
    found, text = json.loads((folder / "conclusion.json").read_text())
    assert found == agrees, text
    assert "fails on full tensors" not in text, text
    return text


def place_of(code):
    (number,) = (i for i, text in enumerate(MODELS.read_text().splitlines(), 1) if code in text)
    return f"verify_models.py:{number}\n"


def case(name, job, shows, marks=extended):
    return pytest.param(job, shows, id=name, marks=marks)


@pytest.mark.parametrize(
    "job, shows",
    [
        case("amplified rounding", job_of("amplifier"), "all_reduce", marks=()),
        case("bf16 in parts", job_of("centred", IN_PARTS, dtype="bfloat16"), "all_reduce", marks=()),
        case(
            "bf16, uneven heads, sequence and parts",
            job_of("uneven_heads", IN_PARTS, dtype="bfloat16", sequence_parallel=True),
            "8 all_to_all",
        ),
        case("dropout and padding", job_of("centred_with_dropout", dynamic=True), "without dropout"),
        case("DTensors in and out", job_of("on_shards"), "1 output and 5 gradients"),
        case("one graph called thrice", job_of("several_graphs"), "4 calls"),  # and the model's entry
        case("fewer layers", job_of("deep", layers=1, inference=True), "2 all_reduce"),
        case(
            "padded tokens",
            job_of("with_dropout", dynamic=True, sequence_parallel=True),
            "reduce_scatter",
        ),
        case("kernels", job_of("tower", KERNELS), "attention_backward"),
        case("kernels in bf16", job_of("uneven_heads", KERNELS, dtype="bfloat16"), "swiglu_backward"),
        case("kernels in fp16", job_of("tower", KERNELS, dtype="float16"), "norm_backward"),
        case(
            "collectives in kernels",
            job_of("tower", KERNELS | {"transport": "peer"}, sequence_parallel=True),
            "gemm_reduce_scatter",
        ),
        case("inductor", job_of("centred", {"codegen": "inductor"}), "from Inductor's code"),
        case(
            "two axes",
            job_of("tower", mesh={"dp": 2, "tp": 2}, sequence_parallel=True),
            "all_gather",
        ),
        case("data parallel", job_of("unplanned", mesh={"dp": 2}, data_parallel=("dp",)), "all_reduce"),
        case("fully sharded", job_of("checkpointed", **SHARDED), "reduce_scatter"),
        case("heads for tokens", job_of("exchanged_heads", **CONTEXT), "all_to_all"),
        case(
            "blockwise, padded", job_of("unplanned", dynamic=True, dtype="bfloat16", **CONTEXT), "all_gather"
        ),
        case(
            "weights over batch and sequence",
            job_of("unplanned", mesh={"dp": 2, "cp": 2}, fully_shard=("dp", "cp"), context_parallel=("cp",)),
            "reduce_scatter",
        ),
        case(
            "context, sequence and kernels",
            job_of("tower", KERNELS, sequence_parallel=True, **CONTEXT | {"mesh": {"cp": 2, "tp": 2}}),
            "swiglu_backward",
        ),
        case(
            "fully sharded, in parts",
            job_of("tower", IN_PARTS, **SHARDED | {"mesh": {"dp": 2, "tp": 2}}),
            "all_gather",
        ),
        case("shared keys", job_of("tower", KERNELS, mesh={"tp": 4}, dtype="bfloat16"), "all_to_all"),
        case(
            "a rank with no head",
            job_of("uneven_heads", KERNELS, mesh={"tp": 4}),
            "attention_forward",
        ),
    ],
)
def test_a_right_model_raises_no_alarm(job, shows, tmp_path):
    text = verified(tmp_path, job, agrees=True)
    assert shows in text
    assert int(re.search(r"(\d+) in forward", text)[1]) >= 15


@extended
@pytest.mark.parametrize("family, dtype", [("llama", "float32"), ("mixtral", "bfloat16")])
def test_hugging_face_models_raise_no_alarm(family, dtype, tmp_path):
    sizes = {"vocab_size": 131, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 96, "bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **sizes}))
    job = job_of(str(tmp_path), KERNELS, loss_only=True, dtype=dtype, batch=2, length=9)
    assert "head_loss_forward_backward" in verified(tmp_path, job, agrees=True)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=extended)])
def test_a_wrong_rule_is_named_and_the_ops_after_it_are_not(dtype, tmp_path):
    text = verified(tmp_path, job_of("wrong_rule_before_an_amplifier", dtype=dtype), agrees=False)
    assert "First difference: aten.mean.dim, in forward" in text
    assert place_of("hidden.mean(") in text
    assert re.search(rf"operand +{dtype}\[2, 6, 48\]  \[tp: dim 2\]", text)
    assert re.search(r"result +float32\[2, 6, 1\]  \[tp: partial sum\]", text)
    assert "1.0e+00 of the norm" in text  # each rank's mean is twice its partial result
    assert "Later differences" not in text


def test_a_rule_that_is_slightly_wrong_in_backward_on_one_rank(tmp_path):
    text = verified(tmp_path, job_of("wrong_backward_rule"), agrees=False)
    assert "First difference: aten.where.self, in backward" in text
    assert place_of("F.relu(") in text
    assert "on rank 1\n" in text
    assert "Later differences" not in text


@extended
def test_a_wrong_rule_on_a_part_of_the_tokens(tmp_path):
    text = verified(tmp_path, job_of("wrong_backward_rule", IN_PARTS), agrees=False)
    assert "First difference: aten.where.self, in backward" in text


def test_blockwise_attention_at_the_wrong_positions(tmp_path):
    text = verified(tmp_path, job_of("wrong_positions", **CONTEXT), agrees=False)
    assert "First difference: tpcompile.blockwise_attention.default, in forward" in text
    assert re.findall(r"\d+ x (\S+),", text) == ["tpcompile.blockwise_attention.default"]  # its log-sum-exp


@on_ranks(2)
def with_spoilt_repeats(job, folder):
    """Backward gathers weights that are 1% too large."""
    copy = repeat._Copier.copy

    def spoilt(self, node, before):
        known, result = set(self.copies), copy(self, node, before)
        for start in (new for old, new in self.copies.items() if old not in known and info(old).repeat):
            shard = start.args[0]
            start.update_arg(
                0, insert_before(start, torch.ops.aten.mul.Tensor, (shard, 1.01), value_of(shard))
            )
        return result

    with mock.patch.object(repeat._Copier, "copy", spoilt):
        judge(job, folder)


def test_a_weight_that_backward_gathers_wrongly(tmp_path):
    with_spoilt_repeats(job=job_of("centred_without_a_plan", **SHARDED), folder=tmp_path)
    agrees, text = json.loads((tmp_path / "conclusion.json").read_text())
    assert not agrees
    assert "First difference: all_gather over dp, in backward" in text
    assert "1.0e-02 of the norm" in text


@extended
def test_a_difference_that_no_op_shows(tmp_path):
    text = verified(tmp_path, job_of("two_faced"), agrees=False)
    assert "First difference: output, against the unsharded model" in text
    assert "1.0e-03 of the norm" in text


def start(model, *flags):
    command = [sys.executable, "-m", "tpcompile", "verify", f"{MODELS}:{model}", "--mesh", "tp=2", *flags]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_the_command_names_a_wrong_kernel():
    process = start("wrong_kernel", "--kernels", "triton", "--transport", "process_group")
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 1, errors
    assert "First difference: the kernel swiglu_forward, in forward" in out
    assert place_of("F.silu(") in out
    assert "on rank 1\n" in out
    assert "1 of 576 are wrong; [0, 2, 27] is" in out
    assert "Later differences" not in out


@extended
def test_the_command_passes_a_right_model():
    process = start("centred")
    out, errors = process.communicate(timeout=600)
    assert (process.returncode, errors) == (0, "")
    assert "1 output and 4 gradients" in out


@extended
def test_a_rank_that_crashes_gets_one_line():
    process = start("dying")
    _, errors = process.communicate(timeout=300)
    assert (process.returncode, errors) == (1, "Rank 1 died of a signal (Segmentation fault).\n")


@extended
def test_a_model_that_fails_by_itself_gets_one_line():
    process = start("ill_fed")
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 2
    assert "fails before it is sharded" in errors
    assert errors.count("\n") == 1


@pytest.mark.parametrize(
    "flags, fix",
    [
        (["--mesh", "dp=64,tp=8"], "Shorten the axes"),
        (
            ["--mesh", "tp=2", "--config", "vocab_size=16777216", "--config", "hidden_size=65536"],
            "--layers 1",
        ),
        (["--mesh", "tp=2", "--config", "vocab=9"], "'vocab_size'"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(flags, fix, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    assert tpcompile_cli.main(["verify", str(tmp_path), *flags]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert fix in message


@pytest.mark.parametrize(
    "family, counts",
    [
        ("gemma2", ["num_hidden_layers"]),
        ("gpt2", ["n_layer"]),
        ("t5", ["num_layers", "num_decoder_layers"]),
        ("llava", ["text_config.num_hidden_layers", "vision_config.num_hidden_layers"]),
    ],
)
def test_layers_shortens_every_stack_of_a_config(family, counts, tmp_path):
    import transformers  # here, so that the ranks need not

    (config := transformers.AutoConfig.for_model(family)).save_pretrained(tmp_path)
    shrunk = transformers.AutoConfig.from_pretrained(tmp_path, **config_changes(config, 2))
    assert [operator.attrgetter(name)(shrunk) for name in counts] == [2] * len(counts)


def mismatch(got, exact):
    generator = torch.Generator().manual_seed(0)
    samples = (jittered(exact, got.dtype, generator) for _ in range(8))
    return compare(got, exact, exact.to(got.dtype), samples)


@pytest.mark.parametrize("dtype, error", [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_one_wrong_element_shows_among_many_and_beside_huge_ones(dtype, error):
    exact = torch.randn(100, 1000, dtype=torch.float64)
    exact[::2], exact[1, 0], exact[1, 1], exact[3, 4] = torch.finfo(dtype).min, torch.inf, torch.nan, 1
    got = exact.to(dtype)
    got[5] = got[5].nextafter(torch.zeros_like(got[5]))
    assert mismatch(got, exact) is None
    for wrong in (1 + error, torch.nan, torch.inf):
        got[3, 4] = wrong
        found = mismatch(got, exact)
        assert (found.worst, found.wrong.sum()) == ((3, 4), 1)


@pytest.mark.parametrize("operands, is_wrong", [((0.5, 0.5), True), ((129, -128), False)])
def test_only_an_op_that_cancels_gets_a_wide_tolerance(operands, is_wrong):
    operands, generator = torch.tensor(operands, dtype=torch.float64), torch.Generator().manual_seed(0)
    samples = (jittered(operands, torch.bfloat16, generator).sum() for _ in range(8))
    found = compare(torch.tensor(1.25).bfloat16(), operands.sum(), operands.sum().bfloat16(), samples)
    assert (found is not None) == is_wrong
