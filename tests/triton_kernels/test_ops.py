"""The registered ops: schemas, fakes, guards and domains."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.triton_kernels.support import assert_same_bits
from tpcompile_kernels import attention, mlp

FAMILIES = {
    "attention_forward": attention,
    "attention_backward": attention,
    "swiglu_forward": mlp,
    "swiglu_backward": mlp,
    "swiglu_backward_input": mlp,
    "swiglu_backward_weight": mlp,
}


def sample(name, length=9):
    q, k, v = torch.randn(2, 4, length, 16), torch.randn(2, 2, length, 16), torch.randn(2, 2, length, 16)
    out, lse = attention.attention_forward_twin(q, k, v, 0.25, True)
    x, w_gate, w_up = torch.randn(length, 24), torch.randn(24, 40).T / 5, torch.randn(24, 40).T / 5
    wide = [torch.randn(length, 40) for _ in range(3)]
    return {
        "attention_forward": (q, k, v, 0.25, True),
        "attention_backward": (torch.randn_like(q), q, k, v, out, lse, 0.25, True),
        "swiglu_forward": (x, w_gate, w_up, torch.randn(40), None, True),
        "swiglu_backward": tuple(wide),
        "swiglu_backward_input": (*wide[:2], w_gate, w_up),
        "swiglu_backward_weight": (*wide[:2], x),
    }[name]


def op(name):
    return getattr(FAMILIES[name], name)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("name", FAMILIES)
def test_opcheck(name):
    assert set(torch.library.opcheck(op(name), sample(name)).values()) == {"SUCCESS"}


@pytest.mark.quick
@pytest.mark.parametrize("name", FAMILIES)
def test_op_equals_its_twin_and_repeats_its_bits(name):
    arguments = sample(name)
    results = op(name)(*arguments)
    torch.testing.assert_close(
        results, getattr(FAMILIES[name], f"{name}_twin")(*arguments), check_stride=True
    )
    assert_same_bits(as_tuple(op(name)(*arguments)), as_tuple(results))


@pytest.mark.quick
@pytest.mark.parametrize("name", FAMILIES)
def test_fake_adds_no_guard_on_the_length(name):
    arguments = sample(name, length=9)
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    graph = make_fx(lambda *fakes: op(name)(*fakes, *arguments[len(fakes) :]), tracing_mode="symbolic")(
        *tensors
    )
    first = next(iter(graph.graph.nodes)).meta["val"]
    length = first.shape[-2].node
    assert length.expr.is_Symbol
    assert [guard.expr for guard in length.shape_env.guards if guard.expr.has(length.expr)] == []


@pytest.mark.quick
def test_attention_results_are_token_major():
    out, _ = attention.attention_forward(*sample("attention_forward"))
    gradients = attention.attention_backward(*sample("attention_backward"))
    assert all(result.transpose(1, 2).is_contiguous() for result in (out, *gradients))


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


HEADS = meta(1, 4, 8, 32)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("q", "k", "v", "reason"),
    [
        (*[meta(1, 4, 8, 8)] * 3, "head size 8 is outside 16 to 256"),
        (*[meta(1, 4, 8, 512)] * 3, "head size 512 is outside 16 to 256"),
        (*[HEADS.double()] * 3, "torch.float64 is not bfloat16, float16 or float32"),
        (HEADS, HEADS.half(), HEADS, "k is torch.float16 but q is torch.float32"),
        (HEADS, torch.zeros(HEADS.shape), HEADS, "k is on cpu but q is on meta"),
        (HEADS[0], HEADS, HEADS, "q has 3 dimensions, not 4"),
        (HEADS, HEADS[:, :3], HEADS[:, :3], "4 query heads are not a multiple of 3 key heads"),
        (HEADS, HEADS, HEADS[..., :16], "v has shape [1, 4, 8, 16], not [1, 4, 8, 32]"),
        (meta(1, 4, 2**31, 32), HEADS, HEADS, "q has a dimension longer than 1073741824"),
        (HEADS, HEADS[:, :2], HEADS[:, :2], None),
    ],
)
def test_attention_domain(q, k, v, reason):
    assert attention.attention_declines(q, k, v) == reason


@pytest.mark.quick
@pytest.mark.parametrize(
    ("x", "w_gate", "w_up", "reason"),
    [
        (meta(2, 3, 4), meta(5, 4), meta(5, 4), "x has 3 dimensions, not 2"),
        (meta(3, 4), meta(4, 5), meta(4, 5), "w_gate has shape [4, 5], not [4, 4]"),
        (meta(3, 4), meta(5, 4), meta(6, 4), "w_up has shape [6, 4], not [5, 4]"),
        (meta(3, 4), meta(2**23, 4), meta(2**23, 4), "w_gate has more than 4194304 features"),
        (meta(2**23, 4), meta(5, 4), meta(5, 4), None),
    ],
)
def test_swiglu_domain(x, w_gate, w_up, reason):
    assert mlp.swiglu_declines(x, w_gate, w_up) == reason


@pytest.mark.quick
@pytest.mark.parametrize("name", FAMILIES)
def test_every_tensor_of_the_wrong_shape_is_refused(name):
    arguments = sample(name)
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            smaller = argument[(slice(1, None),) * argument.ndim]
            with pytest.raises(ValueError, match=f"^{name}: "):
                op(name)(*arguments[:index], smaller, *arguments[index + 1 :])
