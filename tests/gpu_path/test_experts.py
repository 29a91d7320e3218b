"""A mixture of experts on CUDA tensors, as rank 0 of 8."""

from collections import Counter

import pytest
import torch

from tests.stub_gpu.device import activity_of
from tests.support.pool import on_stub_as_rank_0_of_8
from tpcompile_kernels.experts.workloads import ExpertsWorkload
from tpcompile_kernels.tuning import Tuner

from .support import batch_of, last_kernels, sharded, training, verdicts
from .test_generation import generate

pytestmark = pytest.mark.extended

SIZES = dict(
    hidden_size=256,
    moe_intermediate_size=128,
    num_experts=16,
    num_experts_per_tok=2,
    num_attention_heads=8,
    num_key_value_heads=8,
    head_dim=32,
    vocab_size=512,
)


def is_experts(workload):
    return workload.name == "experts"


@pytest.mark.parametrize("codegen", ["eager", "inductor"])
@on_stub_as_rank_0_of_8
def test_a_step_runs_on_our_kernels_and_never_waits_for_the_device(codegen):
    step, batch = training(sharded("qwen3_moe", SIZES), codegen=codegen), batch_of(1, 8)
    with verdicts(is_experts) as asked:
        step(batch)
    (workload,) = filter(is_experts, asked)
    assert (workload.training, workload.tokens, workload.choices, workload.width) == (True, 8, 2, 256)
    activity = activity_of(lambda: step(batch))
    launches = Counter(forward=1, product=2, combine=2, backward=1, scores=1, outer=2)
    assert activity.ours == {f"experts_{name}": count for name, count in launches.items()}
    assert activity.synchronizations == 0


@on_stub_as_rank_0_of_8
@verdicts(is_experts)
def test_a_token_is_one_graph_launch():
    model = sharded("qwen3_moe", SIZES).eval()
    generate(model)
    assert last_kernels() == {"experts_forward": 1}
    generate(model, length=30)
    short, long = generate(model, length=25), generate(model, length=25, tokens=16)
    assert (short.graph_launches, long.graph_launches) == (5, 15)
    assert long.kernels == short.kernels, (long, short)  # all the prompt's


@on_stub_as_rank_0_of_8
def test_the_tuner_checks_the_kernels_and_does_not_race_them():
    with Tuner(torch.device("cuda", 0)) as tuner:
        verdict = tuner.verdict(ExpertsWorkload(tokens=4, choices=2, experts=4, width=64, hidden=64))
    assert verdict.use and verdict.reason.startswith("passed its check"), verdict
