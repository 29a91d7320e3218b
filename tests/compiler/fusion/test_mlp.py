import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.checks import assert_close, compiled

from .support import both_ways, check, kernels, reason_against

X, WEIGHT = (2, 9, 16), (16, 16)


def mlp(activate):
    def run(x, gate, up, down):
        return F.linear(activate(F.linear(x, gate / 4), F.linear(x, up / 4)), down)

    return run


def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def one_weight_for_both(x, gate, up, down):
    gate, up = F.linear(x, torch.cat([gate, up]) / 4).chunk(2, -1)
    return F.linear(up * F.silu(gate), down)


swiglu = mlp(lambda gate, up: F.silu(gate) * up)
FORMS = {
    "swiglu": ("swiglu", swiglu),
    "sigmoid by hand": ("swiglu", mlp(lambda gate, up: up * gate * gate.sigmoid())),
    "erf": ("geglu", mlp(lambda gate, up: up * F.gelu(gate))),
    "tanh by hand": ("geglu", mlp(lambda gate, up: gelu_by_hand(gate) * up)),
    "no gate": ("gelu", lambda x, first, bias, down: F.gelu(x @ first + bias[0]) @ down),
    "one weight for both": ("swiglu", one_weight_for_both),
    "checkpointed": ("swiglu", lambda *inputs: checkpoint(swiglu, *inputs, use_reentrant=False)),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    name, function = FORMS[form]
    check(function, X, WEIGHT, WEIGHT, WEIGHT)
    assert set(kernels()) >= both_ways(name)


def test_a_gate_that_is_used_again_is_kept():
    function = mlp(lambda gate, up: F.silu(gate) * up + gate.cumsum(0))
    check(function, X, WEIGHT, WEIGHT, WEIGHT)
    assert "swiglu_forward" in kernels()


@pytest.mark.parametrize(
    "activate",
    [
        lambda gate, up: gate * (1.702 * gate).sigmoid() * up,
        lambda gate, up: F.silu(gate.clamp(max=50)) * up,
        lambda gate, up: gate * (1.00001 * gate).sigmoid() * up,
        lambda gate, up: F.silu(gate) * (100 - gate).sigmoid() * up,
    ],
    ids=["quick gelu", "clamped", "nearly silu", "silu up to 100"],
)
def test_other_activations_are_left(activate):
    check(mlp(activate), X, WEIGHT, WEIGHT, WEIGHT)
    assert not {"swiglu_forward", "geglu_forward"} & set(kernels())


def test_a_custom_backward_is_kept():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return F.silu(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * 1

    check(mlp(lambda gate, up: StraightThrough.apply(gate) * up), X, WEIGHT, WEIGHT, WEIGHT)
    assert "swiglu_forward" in kernels()
    assert "not just the activation's" in reason_against("swiglu_backward")


def test_two_different_inputs_are_declined():
    check(lambda x, y, gate, up: F.silu(x @ gate) * (y @ up) / 16, X, X, WEIGHT, WEIGHT, train=False)
    assert not kernels()
    assert "one input" in reason_against("swiglu")


def saved_elements(option):
    torch.compiler.reset()
    inputs = [torch.randn(size, requires_grad=True) for size in [(18, 16), (40, 16), (40, 16), (16, 40)]]
    run, saved = compiled(swiglu, kernels=option), []
    run(*inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        run(*inputs)
    return sum(x.numel() for x in saved if x.shape == (18, 40))


def test_a_third_less_is_saved_for_backward():
    assert (saved_elements("triton"), saved_elements("torch")) == (2 * 18 * 40, 3 * 18 * 40)


def test_compiling_inside_an_eager_checkpoint():
    torch.compiler.reset()
    run = compiled(swiglu, kernels="triton")
    check(swiglu, X, WEIGHT, WEIGHT, WEIGHT, run=lambda *xs: checkpoint(run, *xs, use_reentrant=False))
    assert "swiglu_backward" in kernels()


@pytest.mark.parametrize(
    "option, expected", [("auto", set()), ("torch", set()), ("triton", {"swiglu_forward", "skinny_forward"})]
)
def test_the_kernels_option_on_a_cpu(option, expected):
    torch.compiler.reset()
    inputs = [torch.randn(size) for size in [(3, 16), WEIGHT, WEIGHT, WEIGHT]]
    with torch.inference_mode():
        assert_close(compiled(swiglu, kernels=option)(*inputs), swiglu(*inputs))
    assert set(kernels()) == expected
