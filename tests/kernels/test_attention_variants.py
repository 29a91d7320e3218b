"""Attention with sinks, and with values of another size than the keys."""

from dataclasses import replace

import pytest
import torch

from tests.support.pool import extended
from tpcompile_kernels import attention
from tpcompile_kernels.tuning.tuner import workload_key

from .attention_support import CAUSAL, additive, check, check_decoded, inputs, left_padded
from .support import PLACES, TARGETS, NthCandidate, random_tensor, runner_at

BF16, FP32 = torch.bfloat16, torch.float32
ELSEWHERE = [place if place in ("sm90", "cuda") else extended(place) for place in PLACES]


@pytest.mark.parametrize(
    "sizes, dtype",
    [
        ((192, 128), BF16),
        ((80, 20), FP32),  # several slices of the keys, and one of the values
        extended((32, 160), FP32),
        extended((192, 128), FP32),
        extended((20, 100), BF16),
        extended((96, 64), BF16),
    ],
    ids=str,
)
@pytest.mark.parametrize("place", ELSEWHERE)
def test_values_of_another_size(place, sizes, dtype):
    head_size, value_size = sizes
    tensors = inputs(place, dtype, q_length=35, head_size=head_size, value_size=value_size)
    check(runner_at(place), tensors, **CAUSAL)
    check_decoded(runner_at(place), [x[:, :, :16] for x in tensors[:2]] + tensors[2:])


MASKS = {
    "window": {"lowest": -9, "highest": 0},
    "rows with no key": {"mask": left_padded(40, 0, 7)},
    "rows of the lowest float": {"mask": additive(left_padded(40, 0, 7), FP32)},
    "bias": {"mask": torch.arange(40.0).view(1, 1, 1, 40) / 8},
    "capped": {"softcap": 2.0},
}


@pytest.mark.parametrize("name", [*list(MASKS)[::2], *map(extended, list(MASKS)[1::2])])
@pytest.mark.parametrize("place", ["cpu", *map(extended, PLACES[1:])])
def test_sinks(place, name):
    tensors, sinks = inputs(place, FP32, batch=2), 2 + random_tensor(place, FP32, 1, 2, 1)
    *_, of_sinks = check(runner_at(place), tensors, sinks=sinks, **MASKS[name])
    assert of_sinks.shape == (2, 2, 40) and of_sinks.any()


@pytest.mark.parametrize("rank", [extended(0), extended(1), 2])
def test_every_hopper_candidate_takes_a_sink_for_each_row(rank):
    tensors = inputs("cpu", BF16, batch=2, q_length=20, head_size=128, value_size=64)
    sinks = random_tensor("cpu", BF16, 20, 2, 2).permute(2, 1, 0)
    check(NthCandidate(TARGETS["sm90"], rank), tensors, sinks=sinks, **CAUSAL)


def test_a_sink_counts_once_however_a_cache_is_split():
    runner = NthCandidate(replace(TARGETS["sm90"], multiprocessors=4), 0)
    tensors = inputs("cpu", BF16, heads=4, q_length=2, kv_length=530, value_size=16)
    check_decoded(runner, tensors, sinks=6 + torch.randn(1, 4, 1), highest=528)
    assert runner.launches[-1][0] == "attention_merge_kernel"


def test_with_no_keys_the_sinks_take_all_weight():
    _, q, k, v = inputs("cpu", FP32, kv_length=0)
    arguments = (q, k, v, None, None, 1.0, 0.0, None, None, 0.0, torch.randn(1, 2, 1))
    got, want = attention.attention_forward(*arguments), attention.attention_forward_reference(*arguments)
    torch.testing.assert_close(got, want)


def test_only_a_workload_that_has_them_names_them_in_its_key():
    plain = attention.DecodeWorkload(
        batch=1, heads=2, kv_heads=1, q_length=1, kv_length=8, head_size=32, causal=True
    )
    assert "sinks" not in workload_key(plain) and "value_size" not in workload_key(plain)
    variants = [plain, replace(plain, sinks="float32"), replace(plain, value_size=16)]
    assert len(set(map(workload_key, variants))) == 3
