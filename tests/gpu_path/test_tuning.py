"""The tuner's real path, where the stub's clock counts launches."""

from unittest import mock

import pytest
import torch

from tests.stub_gpu.device import variable
from tests.support.pool import on_stub_as_rank_0_of_8
from tpcompile_kernels.norm.workloads import NormWorkload
from tpcompile_kernels.tuning import Tuner, measure, tuner

from .support import batch_of, sharded, training

CUDA = torch.device("cuda", 0)


@on_stub_as_rank_0_of_8
def test_the_worker_gets_the_memory_that_this_process_had_cached():
    torch.empty(1 << 30, dtype=torch.uint8, device=CUDA)
    cached = torch.cuda.memory_reserved()
    with Tuner(CUDA) as asked:
        verdict = asked.verdict(NormWorkload(tokens=8, width=64))
    assert verdict.reason.startswith("measured") and torch.cuda.memory_reserved() <= cached - (1 << 30)


@pytest.mark.extended
@on_stub_as_rank_0_of_8
def test_beside_a_large_model_fewer_tokens_are_measured():
    torch.cuda.empty_cache()
    limit = variable("memory_bytes")
    before, limit.value = limit.value, torch.cuda.memory_reserved() + (5 << 30)
    try:
        outcome = measure.measure_on_gpu(NormWorkload(tokens=1 << 17, width=4096), CUDA, {}, tf32=False)
    finally:
        limit.value = before
    assert outcome["status"] == "ok" and outcome["shrunk"] > 1, outcome


@pytest.mark.parametrize("length, is_launch_bound", [(4096, False), (1, True)])
@on_stub_as_rank_0_of_8
def test_all_workloads_are_known_before_the_first_is_measured(length, is_launch_bound):
    measured, contexts = [], []

    def measure(self, key, workload):
        measured.append(workload.name)
        contexts.append(self._is_launch_bound)
        return {"status": "error", "reason": "planted"}

    small = dict(hidden_size=512, intermediate_size=1024, num_attention_heads=8, num_key_value_heads=8)
    model = sharded(sizes=small | {"vocab_size": 512}) if is_launch_bound else sharded()
    with mock.patch.object(Tuner, "_measure", measure), mock.patch.object(tuner, "tqdm") as bars:
        training(model, codegen="eager")(batch_of(4, max(8, length)))
    first = bars.call_args_list[0].kwargs["total"]
    assert {"mean_loss", "attention", "mlp", "qkv", "norm"} <= set(measured[:first])
    assert set(contexts) == {is_launch_bound}
