"""A training step on CUDA tensors, as rank 0 of 8 of Llama 3 8B's layer."""

from unittest import mock

import pytest
import torch

from tests.stub_gpu.device import activity_of
from tests.support.pool import extended, on_stub, on_stub_as_rank_0_of_8
from tpcompile_kernels.attention.workloads import AttentionWorkload
from tpcompile_kernels.loss.forward_backward import CHUNKS

from .support import SMALL, batch_of, last_collectives, last_kernels, op_calls, sharded, training, verdicts

TOKENS, WIDTH, WORDS = 4 * 4096, 4096, 128256 // 8
ACTIVATION_BYTES = TOKENS * WIDTH * 2


@pytest.mark.quick
@on_stub_as_rank_0_of_8
def test_the_readmes_step_runs_on_our_kernels_and_never_waits_for_the_device():
    step, batch = training(sharded()), batch_of(4, 4096)
    with verdicts(True) as asked:
        step(batch)
    heads = dict(batch=4, heads=4, kv_heads=1, q_length=4096, kv_length=4096, head_size=128)
    assert AttentionWorkload(training=True, causal=True, **heads) in asked  # with no mask left to read
    assert max(each.bytes for each in last_collectives()) == ACTIVATION_BYTES
    assert last_kernels()["head_loss_forward_backward"] == 1
    activity = activity_of(lambda: step(batch))
    assert activity.ours == {
        "norm_forward": 3,
        "projection": 1,
        "attention_forward": 1,
        "mlp_forward": 1,
        "head_loss_statistics": CHUNKS,
        "head_loss_gradient": CHUNKS,
        "norm_backward": 3,
        "mlp_backward": 1,
        "attention_dq": 1,
        "attention_dkdv": 1,
        "projection_backward_input": 2,
        "projection_backward_weight": 2,
    }
    assert (activity.synchronizations, activity.captures) == (0, 0) and 0 < activity.launches < 80
    calls = op_calls(lambda: step(batch))
    factors = [shapes[:2] for shapes, _ in calls["mm"]] + [shapes[1:3] for shapes, _ in calls["addmm_"]]
    of_the_head = sum(m * k * n for (m, k), (_, n) in factors if WORDS in (m, k, n))
    assert of_the_head == 3 * TOKENS * WIDTH * WORDS


@pytest.mark.parametrize("changes", [{}, extended({"use_cache": False})], ids=str)
@pytest.mark.quick
@on_stub_as_rank_0_of_8
def test_declined_attention_gets_no_dense_mask(changes):
    step, batch = training(sharded(**changes), codegen="eager"), batch_of(1, 384)
    with verdicts(False):
        step(batch)
    calls = op_calls(lambda: step(batch))
    attention = {
        name: others for name, each in calls.items() for _, others in each if name.startswith("_scaled")
    }
    assert len(attention) == 2
    for name, others in attention.items():
        parameters = [each.name for each in getattr(torch.ops.aten, name).default._schema.arguments]
        assert others[parameters.index("is_causal")]
    assert not any(
        shape[-2:] == [384, 384] for each in calls.values() for shapes, _ in each for shape in shapes
    )


@on_stub_as_rank_0_of_8
def test_a_declined_sliding_window_goes_to_flash_attention():
    step = training(sharded("mistral", sliding_window=100, use_cache=False), codegen="eager", kernels="torch")
    step(batch_of(1, 512))
    calls = op_calls(lambda: step(batch_of(1, 512)))
    for name in ("_flash_attention_forward", "_flash_attention_backward"):
        ((shapes, others),) = calls[name]
        assert [1, 512, 1, 128] in shapes and [99, 0] in (others[i : i + 2] for i in range(len(others)))


@on_stub_as_rank_0_of_8
def test_padding_is_all_that_our_attention_reads_of_sdpas_mask():
    batch = batch_of(2, 512)
    with verdicts(False) as asked:
        training(sharded(), codegen="eager")(batch | {"attention_mask": batch["input_ids"] + 1})
    (attention,) = (each for each in asked if each.name == "attention")
    assert (attention.causal, attention.mask) == (True, "padding")


@on_stub_as_rank_0_of_8
def test_under_autocast_the_sums_of_products_travel_in_16_bits():
    loss_of = torch.compile(
        lambda model, **batch: model(**batch).loss, backend="tpcompile", options={"codegen": "eager"}
    )
    with verdicts(False), torch.autocast("cuda", torch.bfloat16):
        loss_of(sharded(dtype=torch.float32), **batch_of(4, 4096))
    embedding, *others = (each.bytes for each in last_collectives() if each.bytes >= ACTIVATION_BYTES)
    assert (embedding, others) == (2 * ACTIVATION_BYTES, [ACTIVATION_BYTES] * 5)


@on_stub(2)
def test_experts_are_summed_before_they_travel_and_all_ranks_route_alike():
    with verdicts(False):
        training(sharded("mixtral", SMALL), codegen="eager", transport="process_group")(batch_of(4, 64))
    sums = [each for each in last_collectives() if each.kind == "all_reduce"]
    assert max(each.bytes for each in sums) == 4 * 64 * SMALL["hidden_size"] * 2
    # Newer Inductor picks the two experts with an argmax each.
    op, rounds = ("argmax", 2) if hasattr(torch._inductor.decomposition, "topk_small_k") else ("topk", 1)
    agreed = [each.bytes for each in sums if f"{op} is taken from the first rank" in each.cause]
    assert agreed == [4 * 64 * 2 * 8 // rounds] * rounds


@pytest.mark.parametrize("mode", [None, extended("max-autotune-no-cudagraphs")])
@on_stub_as_rank_0_of_8
def test_inductor_picks_no_order_of_summing_by_timing(mode):
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.utils import run_and_get_code

    x = torch.zeros(64, 4096, device="cuda")
    run = torch.compile(lambda x: (x @ x.T).softmax(1) + x.square().mean(1), backend="tpcompile", mode=mode)
    with verdicts(False), mock.patch.object(type(benchmarker), "benchmark_gpu", side_effect=AssertionError):
        _, (code,) = run_and_get_code(run, x)
    assert "'deterministic': True" in code and "'deterministic': False" not in code


@on_stub_as_rank_0_of_8
@verdicts(True)
def test_sequence_parallelism_keeps_the_loss_at_three_products_and_no_whole_logits():
    step, batch = training(sharded(sequence_parallel=True), codegen="eager"), batch_of(4, 4096)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(batch)
    assert "head_loss_forward_backward" in last_kernels()
    assert 0 < torch.cuda.max_memory_allocated() - before < 2 * 4 * 4096 * 128256
