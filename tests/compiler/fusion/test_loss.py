import functools
import math
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.checks import check_function, last_report, observed, planned
from tests.support.pool import extended, on_ranks
from tpcompile.compiler.fusion.fuser import Fuser
from tpcompile.compiler.fusion.matching import FusionDeclined
from tpcompile.runtime import votes
from tpcompile_kernels.loss.workloads import MeanLossWorkload

from .support import both_ways, check, kernels, reason_against

TARGETS = torch.tensor([0, -100, 36, 3, 3, 18, 19] * 3)
IN_FORWARD = {"head_loss_forward_backward"}
X, WEIGHT = (21, 16), (37, 16)


def head_loss(x, weight, bias, targets, cap=0, **settings):
    logits = F.linear(x, weight, bias)
    return F.cross_entropy((logits / cap).tanh() * cap if cap else logits, targets, **settings)


SETTINGS = [{}, {"reduction": "none", "cap": 3}, {"label_smoothing": 0.2, "reduction": "sum"}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_settings(settings):
    check(functools.partial(head_loss, **settings), X, WEIGHT, (37,), TARGETS)
    is_reduced = settings.get("reduction") != "none"
    assert set(kernels()) == (IN_FORWARD if is_reduced else both_ways("head_loss"))


def clipping(x):
    x.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return x


@pytest.mark.parametrize(
    "ending, is_in_forward",
    [
        (lambda losses: losses.mean().exp() * 3, True),
        (lambda losses: (losses * torch.arange(21.0)).sum() / 7, True),
        (lambda losses: losses.mean() - losses.sum() ** 2, False),
        (lambda losses: losses.square().mean(), False),
        (lambda losses: clipping(losses).sum(), False),
    ],
    ids=["a function of the mean", "weighted tokens", "two factors", "a function of each token", "a hook"],
)
def test_gradients_are_made_in_forward_only_if_backward_just_scales_them(ending, is_in_forward):
    check(lambda *xs: ending(head_loss(*xs, reduction="none")), X, WEIGHT, (37,), TARGETS)
    assert set(kernels()) == (IN_FORWARD if is_in_forward else both_ways("head_loss"))


def test_one_graph_serves_any_number_of_tokens():
    run = None
    for tokens in (21, 7, 2):
        run = check(head_loss, (tokens, 16), WEIGHT, (37,), TARGETS[:tokens].clone(), run=run, dynamic=None)
        assert set(kernels()) == IN_FORWARD


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x, w, t: head_loss(x, w, None, t) + head_loss(x.sin(), w, None, t), "several losses"),
        (
            lambda *xs: checkpoint(lambda x, w, t: head_loss(x, w, None, t), *xs, use_reentrant=False),
            "checkpointed",
        ),
    ],
    ids=["two losses", "checkpoint"],
)
def test_no_gradient_is_kept_where_that_would_cost_memory(function, reason):
    check(function, X, WEIGHT, TARGETS)
    assert reason in reason_against("head_loss_forward_backward")


def test_a_frozen_head_stored_inputs_first():
    check(lambda x, weight, t: F.cross_entropy(x @ weight, t), X, torch.randn(16, 37), TARGETS)
    assert set(kernels()) == IN_FORWARD
    check(lambda x, weight, t: F.cross_entropy(x @ weight, t), X, (16, 37), TARGETS)
    assert set(kernels()) == IN_FORWARD


@pytest.mark.parametrize(
    "settings, words",
    [
        (SETTINGS[0], 38),
        (SETTINGS[1], 37),
        (SETTINGS[2], 37),
        extended(SETTINGS[0], 37),
        extended(SETTINGS[2], 38),
    ],
    ids=str,
)
@on_ranks(2)
def test_a_split_vocabulary_adds_only_a_gather_for_each_chunk(settings, words):
    def loss(mark, x, weight, bias, targets):
        return head_loss(x, mark(weight, "tp", None), mark(bias, "tp"), targets, **settings)

    inputs = [torch.randn(X), torch.randn(words, 16), torch.randn(words), TARGETS]
    check_function(loss, *inputs, kernels="torch")
    unfused = planned()
    run = check_function(loss, *inputs, kernels="triton")
    is_reduced = settings.get("reduction") != "none"
    assert set(kernels()) == (IN_FORWARD if is_reduced else both_ways("head_loss")), last_report().declined
    assert planned() == unfused + Counter({("forward", "all_gather"): 5 * is_reduced})
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    assert observed(lambda: run(*leaves).sum().backward()) == Counter(
        c.kind for c in last_report().collectives
    )


@pytest.mark.parametrize("words, declining", [(40, 1), (1, None)], ids=["a verdict", "no words"])
@on_ranks(2)
def test_no_rank_makes_gradients_in_forward_unless_all_do(words, declining):
    def loss(mark, x, weight, targets):
        return head_loss(x, mark(weight, "tp", None), None, targets)

    def require(fuser, x, declines, kind, **sizes):
        if kind is MeanLossWorkload and dist.get_rank() == declining:
            raise FusionDeclined("planted")

    with mock.patch.object(Fuser, "require", require), mock.patch.object(votes, "PATIENCE", math.inf):
        check_function(
            loss, torch.randn(7, 16), torch.randn(words, 16), TARGETS[:7] % words, kernels="triton"
        )
    assert IN_FORWARD.isdisjoint(kernels())


@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.extended)])
def test_a_target_out_of_range_still_fails(codegen):
    inputs = [torch.randn(X), torch.randn(WEIGHT), torch.randn(37)]
    run = check(head_loss, *inputs, TARGETS, train=False, codegen=codegen)
    assert "head_loss_forward" in kernels()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        run(*inputs, TARGETS.clamp(min=37))


def test_targets_may_have_32_bits():
    targets = TARGETS.clamp(min=0).int()[:, None]
    check(lambda x, w, t: (x @ w.T).log_softmax(1).gather(1, t), X, WEIGHT, targets, train=False)
    assert "head_loss_forward" in kernels()


def also_returns_logits(x, weight, targets):
    logits = F.linear(x, weight)
    return logits + F.cross_entropy(logits, targets)


@pytest.mark.parametrize(
    "function, reason",
    [
        (also_returns_logits, "logits are returned"),
        (lambda x, w, t: F.cross_entropy(x @ w.T / 2, t), "not just a projection"),
        (lambda x, w, t: F.cross_entropy(x @ w.T, t, torch.arange(1.0, 38)), "class weights"),
    ],
    ids=["logits", "temperature", "class weights"],
)
def test_it_declines_with_a_reason(function, reason):
    check(function, X, WEIGHT, TARGETS)
    assert reason in reason_against("head_loss")
