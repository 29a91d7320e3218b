"""The head's loss kernels against fp64, and their ops."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tpcompile_kernels import loss
from tpcompile_kernels.loss.backward import launch_backward
from tpcompile_kernels.loss.forward import launch_forward
from tpcompile_kernels.loss.forward_backward import launch_forward_backward
from tpcompile_kernels.loss.workloads import HeadLossWorkload
from tpcompile_kernels.precision import widened

from .support import (
    DTYPES,
    PLACES,
    STORAGES,
    TARGETS,
    NthCandidate,
    assert_adds_no_guard,
    assert_as_accurate,
    assert_equals_reference_and_repeats,
    assert_fused_matches_plain,
    assert_passes_opcheck,
    assert_refuses_wrong_shapes,
    assert_same_bits,
    far_apart,
    in_fp64,
    meta,
    random_tensor,
    runner_at,
)

BF16, FP32 = torch.bfloat16, torch.float32
SMOOTHING = 0.2


def operands(place, dtype, tokens, vocabulary, width):
    """x, the weight, the bias, targets of which some are ignored, and a gradient for each token's loss."""
    shapes = (tokens, width), (vocabulary, width), (vocabulary,)
    x, weight, bias = (random_tensor(place, dtype, *shape) for shape in shapes)
    target = torch.randint(max(1, vocabulary), (tokens,), device=x.device)
    target[1::5], target[:1] = -100, vocabulary - 1
    return x, weight * width**-0.5, bias, target, random_tensor(place, FP32, tokens)


def fused(runner, x, weight, bias, target, grad, softcap=0.0, ranks=1):
    """Smoothed cross-entropy and its gradients, merged over the slices of `ranks` ranks."""
    vocabulary, counted = weight.shape[0], target != -100
    share = -(-vocabulary // ranks)
    slices = [
        (x, weight[first:][:share], None if bias is None else bias[first:][:share], target - first)
        for first in range(0, share * ranks, share)
    ]
    statistics = [launch_forward(runner, *operands, softcap) for operands in slices]
    peak, total, picked, logit_sum = (torch.stack(terms) for terms in zip(*statistics, strict=True))
    lse = peak.amax(0) + (total * (peak - peak.amax(0)).exp()).sum(0).log()
    losses = lse - (1 - SMOOTHING) * picked.sum(0) - SMOOTHING / vocabulary * logit_sum.sum(0)
    scales = [factor * grad * counted for factor in (1, SMOOTHING - 1, -SMOOTHING / vocabulary)]
    gradients = [launch_backward(runner, *operands, lse, *scales, softcap, True) for operands in slices]
    grad_x, grad_weight, grad_bias = zip(*gradients, strict=True)
    results = [losses * counted, sum(grad_x), torch.cat(grad_weight), torch.cat(grad_bias)]
    return results[: 3 if bias is None else 4]


def pytorch(x, weight, bias, target, grad, softcap=0.0):
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias) if tensor is not None]
    logits = widened(functional.linear(*leaves))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    losses = functional.cross_entropy(logits, target, reduction="none", label_smoothing=SMOOTHING)
    return [losses.detach(), *torch.autograd.grad(losses, leaves, grad.to(losses.dtype))]


def check(runner, x, weight, bias, *others):
    assert_as_accurate(
        fused(runner, x, weight, bias, *others),
        pytorch(x, weight, bias, *others),
        pytorch(*in_fp64(x, weight, bias), *others),
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("softcap", "vocabulary"), [(0.0, 601), (2.0, 4100)])
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("place", [place for place in PLACES if place in ("cpu", "cuda")])
def test_gradients_in_forward(place, dtype, softcap, vocabulary):
    x, weight, bias, target, grad = inputs = operands(
        place, dtype, 2600 if place == "cuda" else 70, vocabulary, 44
    )
    counted = target != -100
    scales = tuple(factor * grad * counted for factor in (1, SMOOTHING - 1, -SMOOTHING / vocabulary))
    peak, total, picked, logit_sum, *gradients = loss.head_loss_forward_backward(
        x, weight, bias, target, target, *scales, softcap, True, None, 1, None
    )
    losses = peak + total.log() - (1 - SMOOTHING) * picked - SMOOTHING / vocabulary * logit_sum
    exact = pytorch(*in_fp64(x, weight, bias), target, grad, softcap)
    assert_as_accurate([losses * counted, *gradients], pytorch(*inputs, softcap), exact)
    reference = loss.head_loss_forward_backward_reference(
        *in_fp64(x, weight, bias), target, target, *scales, softcap, True
    )
    torch.testing.assert_close(reference[4:], tuple(exact[1:]), rtol=1e-5, atol=1e-5)


def test_a_rank_with_no_words_still_gathers_for_each_chunk():
    x, weight, bias, target, grad = operands("cpu", FP32, 11, 0, 8)
    sent = []
    results = launch_forward_backward(
        runner_at("cpu"),
        x,
        weight,
        bias,
        target,
        target,
        (grad,) * 3,
        0.0,
        True,
        lambda lse: sent.append(lse) or lse,
    )
    assert torch.cat(sent).tolist() == [-math.inf] * 11 and len(sent) == 4 and not results[4].any()


@pytest.mark.parametrize("softcap", [0.0, 2.0, 30.0])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", [place for place in PLACES if place in ("cpu", "cuda")])
def test_accuracy(place, dtype, softcap):
    check(runner_at(place), *operands(place, dtype, 70, 601, 44), softcap)


@pytest.mark.parametrize(
    ("dtype", "tokens", "vocabulary", "width"),
    [
        pytest.param(BF16, 20, 2501, 64, id="words", marks=pytest.mark.quick),
        pytest.param(BF16, 2501, 37, 72, id="tokens"),
        pytest.param(torch.float16, 20, 1301, 20, id="words-fp16"),
        pytest.param(FP32, 1301, 37, 21, id="tokens-fp32"),
    ],
)
def test_chunks(dtype, tokens, vocabulary, width):
    check(runner_at("cpu"), *operands("cpu", dtype, tokens, vocabulary, width))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize(
    ("target", "dtype", "rank"),
    [
        *(("sm90", BF16, rank) for rank in range(3)),
        ("sm80", BF16, 0),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [("sm80", BF16, 1), ("sm80", FP32, 0), ("sm90", FP32, 0)]
        ),
    ],
)
def test_every_tile(target, dtype, rank, softcap):
    runner = NthCandidate(replace(TARGETS[target], l2_cache=0), rank)
    x, weight, bias, *others = operands("cpu", dtype, 20 if softcap else 130, 1101, 72)
    check(runner, x, weight, bias if softcap else None, *others, softcap)
    assert [name for name, _ in runner.launches].count("head_loss_accumulate_kernel") == 2


@pytest.mark.parametrize(("vocabulary", "ranks"), [(51, 2), (5, 4)], ids=["ragged", "empty"])
def test_slices_merge_to_the_whole_loss(vocabulary, ranks):
    tensors = operands("cpu", FP32, 20, vocabulary, 16)
    torch.testing.assert_close(fused(runner_at("cpu"), *tensors, ranks=ranks), pytorch(*tensors))


def test_a_loss_worked_by_hand():
    weight = torch.tensor([[0.0], [0.0], [math.log(3)], [math.log(3)]])
    target, one = torch.tensor([0]), torch.ones(1)
    losses, *_ = fused(runner_at("cpu"), one[None], weight, None, target, one, ranks=2)
    assert losses.item() == pytest.approx(math.log(8) - 0.1 * math.log(3))


def test_the_gradient_of_the_bias_is_rounded_once():
    x, weight, bias, target, _ = operands("cpu", BF16, 2501, 5, 8)
    zeros, uniform = torch.zeros(2501), torch.zeros(2501)
    uniform[0], uniform[1250], uniform[2500] = 256, 1, 1  # in three chunks; in bf16, 256 + 1 is 256
    *_, grad_bias = loss.head_loss_backward(x, weight, bias, target, zeros, zeros, zeros, uniform, 0.0, True)
    assert grad_bias.tolist() == [258] * 5


def test_a_target_is_not_cut_to_32_bits():
    x, weight, *_ = operands("cpu", FP32, 4, 5, 16)
    target = torch.tensor([2**32 + 1, 1 - 2**32, 5, -1])
    assert_same_bits([loss.head_loss_forward(x, weight, None, target, 0.0)[2]], [torch.zeros(4)])


@pytest.mark.parametrize("level", [-1000.0, 1000.0])
def test_extreme_and_masked_logits_stay_finite(level):
    x, weight, bias, target, grad = operands("cpu", FP32, 4, 1101, 16)
    bias += level
    bias[:600] = -torch.inf
    peak, total, *_ = loss.head_loss_forward(x, weight, bias, target, 0.0)
    lse = peak + total.log()
    torch.testing.assert_close(lse, functional.linear(x, weight, bias).logsumexp(1))
    gradients = loss.head_loss_backward(x, weight, bias, target, lse, grad, -grad, None, 0.0, True)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("storage", STORAGES)
def test_strides(storage):
    x, weight, *vectors = operands("cpu", BF16, 9, 1101, 24)
    spaced = [vector.repeat_interleave(2)[::2] for vector in vectors]
    check(runner_at("cpu"), STORAGES[storage](x), STORAGES[storage](weight), *spaced)


def test_rows_past_element_2_to_the_31():
    x, weight, bias, target, _ = operands("cpu", BF16, 3, 601, 16)
    weights = far_apart(weight, 0, 2**22), weight
    assert_same_bits(*(launch_forward(runner_at("sm80"), x, w, bias, target, 0.0) for w in weights))


def sample(name, tokens=9, vocabulary=37, needs_weight=True):
    x, weight, bias, target, grad = operands("cpu", FP32, tokens, vocabulary, 24)
    if name == "head_loss_forward":
        return x, weight, bias, target, 3.0
    return x, weight, bias, target, grad + 5, grad, grad.cos(), grad / 50, 3.0, needs_weight


each_op = pytest.mark.parametrize("name", ["head_loss_forward", "head_loss_backward"])


@each_op
@pytest.mark.quick
@pytest.mark.parametrize("problem", [(9, 37), (0, 37), (9, 0), (1100, 5, False)])
def test_op_equals_its_reference_and_repeats_its_bits(name, problem):
    assert_equals_reference_and_repeats(
        getattr(loss, name), getattr(loss, f"{name}_reference"), sample(name, *problem)
    )


@each_op
def test_registration(name):
    op, arguments = getattr(loss, name), sample(name)
    assert_passes_opcheck(op, arguments)
    assert_adds_no_guard(op, arguments)
    assert_refuses_wrong_shapes(op, arguments, name)


def test_domain():
    x, weight = meta(3, 8), meta(2**23, 8)
    assert loss.head_loss_declines(x, weight[:0], weight[:0, 0]) is None
    assert loss.head_loss_declines(x, weight, None) == "weight has a dimension longer than 4194304"
    assert loss.head_loss_declines(x[:, :0], x[:, :0], None) == "x has no features"
    assert loss.head_loss_declines(x, x[:, 1:], None) == "weight has shape [3, 7], not [3, 8]"
    assert "bias is torch.float16" in loss.head_loss_declines(x, x, x[:, 0].half())


@pytest.mark.parametrize(
    ("training", "options"), [(False, {}), (True, {}), (True, {"softcap": 2.0, "bias": True})]
)
def test_workload(training, options):
    workload = HeadLossWorkload(training=training, tokens=20, width=16, vocabulary=33, **options)
    assert_fused_matches_plain(workload, runner_at("cpu"))
