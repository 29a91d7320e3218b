"""Training steps on CUDA tensors with the batch, the weights or the sequence split by role."""

from collections import Counter

import pytest
import torch

from tests.stub_gpu.device import activity_of
from tests.support.pool import extended, on_stub, on_stub_as_rank_0_of_8
from tpcompile import reports

from .support import SMALL, batch_of, last_collectives, last_kernels, op_calls, sharded, training, verdicts

FUSED = {f"{name}_{phase}" for name in ("norm", "attention", "swiglu") for phase in ("forward", "backward")}
FUSED |= {"qkv_rope_forward", "qkv_backward_weight", "head_loss_forward_backward"}
FLASH = "_flash_attention_forward", "_flash_attention_backward"
EFFICIENT = "_efficient_attention_forward", "_efficient_attention_backward"
PLAIN = SMALL | {"use_cache": False}
MANY_HEADS = PLAIN | dict(num_attention_heads=8, num_key_value_heads=8, head_dim=64)
FEW_HEADS = MANY_HEADS | dict(num_key_value_heads=2)


def sent(axis):
    """The bytes of the last graph's collectives over `axis`, by phase and kind."""
    assert {note.name for note in reports()[-1].fallbacks} <= {"transport"}
    found = Counter()
    for each in last_collectives():
        if each.axis == axis:
            found[each.phase, each.kind] += each.bytes
    return found


def elements_of(model):
    return sum(p.numel() for p in model.parameters())


def mixed_bytes(model):
    """With the products' weights in 16 bits, and the embedding and the norms in 32."""
    products = sum(x.weight.numel() for x in model.modules() if isinstance(x, torch.nn.Linear))
    return 2 * products + 4 * (elements_of(model) - products)


@on_stub_as_rank_0_of_8
@verdicts(False)
def test_under_autocast_weights_are_gathered_in_16_bits_and_gradients_summed_in_32():
    model = sharded(sizes=PLAIN, dtype=torch.float32, axes={"dp": 8}, fully_shard="dp")
    with torch.autocast("cuda", torch.bfloat16):
        training(model, codegen="eager")(batch_of(8, 64))
    assert sent("dp")["forward", "all_gather"] == mixed_bytes(model)
    assert sent("dp")["backward", "reduce_scatter"] == 4 * elements_of(model)


@pytest.mark.parametrize(
    "dtype, codegen",
    [(torch.float32, "eager"), extended(torch.bfloat16, "inductor")],
    ids=["autocast", "bf16"],
)
@on_stub_as_rank_0_of_8
@verdicts(True)
def test_gathered_weights_go_to_our_kernels_and_the_host_never_waits(dtype, codegen):
    model = sharded(sizes=PLAIN, dtype=dtype, axes={"dp": 8}, fully_shard="dp")
    step, batch = training(model, codegen=codegen), batch_of(16, 128)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
        step(batch)
        activity = activity_of(lambda: step(batch))
    assert last_kernels().keys() >= FUSED
    assert {"head_loss_gradient", "mlp_backward", "projection_backward_weight"} <= activity.ours.keys()
    assert activity.synchronizations == 0
    assert {kind for phase, kind in sent("dp") if phase == "backward"} == {"all_gather", "reduce_scatter"}


@pytest.mark.extended
@on_stub_as_rank_0_of_8
@verdicts(True)
def test_data_parallelism_sends_only_the_gradients():
    model = sharded(sizes=PLAIN, axes={"dp": 8}, data_parallel="dp")
    training(model, codegen="eager")(batch_of(16, 128))
    assert last_kernels().keys() >= FUSED
    large = {key: size for key, size in sent("dp").items() if size > 64}  # not the loss
    assert large == {("backward", "all_reduce"): mixed_bytes(model)}


def context_step(sizes, padded=False, length=500, family="llama", **changes):
    """The calls of the second step. The length is a multiple of no kernel's alignment."""
    model = sharded(family, sizes, axes={"cp": 8}, context_parallel="cp", **changes)
    step, batch = training(model, codegen="eager"), batch_of(2, length)
    if padded:
        batch["attention_mask"] = batch["input_ids"] + 1
    step(batch)
    calls = op_calls(lambda: step(batch))
    assert not any(shape[-2:] == [length] * 2 for x in calls.values() for shapes, _ in x for shape in shapes)
    return calls


@on_stub_as_rank_0_of_8
@verdicts(True)
def test_with_enough_heads_our_attention_runs_on_one_head_of_the_whole_sequence():
    calls = context_step(MANY_HEADS, length=512)
    ((shapes, _),) = calls["attention_forward"]
    assert shapes[:3] == [[2, 1, 512, 64]] * 3 and "blockwise_attention" not in calls
    assert sent("cp")["forward", "all_to_all"] and "head_loss_forward_backward" in last_kernels()


@pytest.mark.parametrize("window", [100, extended(None)])
@pytest.mark.quick
@on_stub_as_rank_0_of_8
@verdicts(False)
def test_a_band_over_gathered_keys_goes_to_flash_attention(window):
    calls = context_step(FEW_HEADS, length=512, family="mistral", sliding_window=window)
    assert sent("cp")["backward", "all_gather"] == 2 * (2 * 512 * 2 * 64 * 2)  # k and v again
    assert not calls.keys() & EFFICIENT
    # The first and the last 32 queries, each with the keys that end at its last one.
    lengths = [(32, 32), (32, 512 if window is None else 32 + window - 1)]
    for name, q in zip(FLASH, (0, 1), strict=True):
        assert [(shapes[q][1], shapes[q + 1][1]) for shapes, _ in calls[name]] == lengths
        parameters = [each.name for each in getattr(torch.ops.aten, name).default._schema.arguments]
        given = [dict(zip(parameters, others, strict=True)) for _, others in calls[name]]
        assert [each["window_size_left"] for each in given] == [None, window and window - 1]
        assert all(each["is_causal"] for each in given)


@pytest.mark.parametrize(
    "sizes, exchange, changes",
    [
        (FEW_HEADS, "all_gather", {}),
        extended(MANY_HEADS, "all_to_all", {}),
        extended(FEW_HEADS, "all_gather", {"family": "mistral", "sliding_window": 100}),
        extended(FEW_HEADS, "all_gather", {"dtype": torch.float32}),
    ],
    ids=["keys", "heads", "a window too", "fp32"],
)
@pytest.mark.quick
@on_stub_as_rank_0_of_8
@verdicts(False)
def test_padding_goes_to_the_memory_efficient_kernels_block_by_block(sizes, exchange, changes):
    calls = context_step(sizes, padded=True, **changes)
    assert sent("cp")["forward", exchange] and not calls.keys() & FLASH
    forward, backward = (calls[name] for name in EFFICIENT)
    assert len(forward) == len(backward) > 1


@pytest.mark.extended
@pytest.mark.parametrize(
    "axes, roles",
    [
        ({"dp": 4, "tp": 2}, {"fully_shard": "dp"}),
        ({"dp": 4, "tp": 2}, {"fully_shard": "dp", "sequence_parallel": True}),
        ({"dp": 4, "tp": 2}, {"data_parallel": "dp", "sequence_parallel": True}),
        ({"cp": 4, "tp": 2}, {"context_parallel": "cp", "sequence_parallel": True}),
        ({"dp": 2, "cp": 2, "tp": 2}, {"fully_shard": ("dp", "cp"), "context_parallel": "cp"}),
    ],
    ids=lambda x: "+".join(x),
)
@on_stub_as_rank_0_of_8
@verdicts(True)
def test_the_fusions_hold_beside_a_tensor_axis(axes, roles):
    step, batch = training(sharded(sizes=MANY_HEADS, axes=axes, **roles), codegen="eager"), batch_of(8, 128)
    step(batch)
    assert last_kernels().keys() >= FUSED
    assert bool(sent("tp")["forward", "reduce_scatter"]) == ("sequence_parallel" in roles)
    gathered = sum(sent(axis)["forward", "all_gather"] for axis in axes if axis != "tp")
    assert bool(gathered) == ("fully_shard" in roles)
    assert activity_of(lambda: step(batch)).synchronizations == 0


@pytest.mark.extended
@pytest.mark.parametrize("role", ["fully_shard", "data_parallel", "context_parallel"])
@on_stub(2)
@verdicts(False)
def test_two_ranks_train_over_peer_memory(role):
    model = sharded(sizes=PLAIN | {"num_key_value_heads": 1}, axes={"x": 2}, **{role: "x"})
    training(model, codegen="eager", transport="peer")(batch_of(2, 128))
    kind = "reduce_scatter" if role == "fully_shard" else "all_reduce"
    assert sent("x")["backward", kind] >= 2 * elements_of(model)


@pytest.mark.parametrize("mode", [extended(None), extended("reduce-overhead")])
@on_stub(2)
@verdicts(True)
def test_dispatched_tokens_go_to_the_experts_kernels(mode):
    roles = dict(data_parallel="dp", expert_parallel="dp")
    model = sharded("mixtral", PLAIN | {"num_local_experts": 4}, axes={"dp": 2}, **roles)
    loss_of = torch.compile(lambda **batch: model(**batch).loss, backend="tpcompile", mode=mode)

    def step():
        loss_of(**batch_of(8, 64)).backward()
        model.zero_grad()

    for _ in range(3):
        step()
    assert last_kernels().keys() >= {"experts_forward", "experts_backward", "experts_outer"}
    assert sum(each.kind == "all_to_all" for each in last_collectives()) == 9
    assert any(note.name == "CUDA graphs" for note in reports()[-1].declined) == bool(mode)
