import pytest
import torch
from torch.nn import functional as F

from .support import check, kernels, reason_against

X, HEAD = (2, 9, 16), 16
ANGLES = torch.randn(9, HEAD // 2)


def halves(x, angles=ANGLES):
    angles = torch.cat([angles, angles], -1)
    low, high = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()


def halves_apart(x):
    low, high = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    return torch.cat([low * ANGLES.cos() - high * ANGLES.sin(), high * ANGLES.cos() + low * ANGLES.sin()], -1)


def interleaved(x):
    angles = ANGLES.repeat_interleave(2, -1)
    return x * angles.cos() + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * angles.sin()


def pairs(x):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = ANGLES.cos(), ANGLES.sin()
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3)


def as_complex(x):
    turns = torch.polar(torch.ones_like(ANGLES), ANGLES)[:, None]
    numbers = torch.view_as_complex(x.transpose(1, 2).unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * turns).flatten(3).transpose(1, 2)


def partial(x):
    return torch.cat([halves(x[..., :8], ANGLES[:, :4]), x[..., 8:]], -1)


def per_sequence(x):
    return halves(x, torch.stack([ANGLES, -2 * ANGLES])[:, None])


def projections(rotate_q, rotate_k):
    def run(x, wq, wk, wv, bias):
        q, k, v = (
            y.unflatten(-1, (-1, HEAD)).transpose(1, 2) for y in (F.linear(x, wq, bias), x @ wk.T, x @ wv.T)
        )
        return torch.cat([v, rotate_q(q), rotate_k(k)], 1)

    return run


INPUTS = [X, (2 * HEAD, 16), (HEAD, 16), (HEAD, 16), (2 * HEAD,)]


@pytest.mark.parametrize(
    "rotate", [halves, halves_apart, interleaved, pairs, as_complex, partial, per_sequence]
)
def test_rope_conventions(rotate):
    check(projections(rotate, rotate), *INPUTS)
    assert set(kernels()) == {"qkv_rope_forward", "qkv_backward_input", "qkv_backward_weight"}
    assert not reason_against("rope")


@pytest.mark.parametrize(
    "rotate_q, rotate_k, reason",
    [(halves, interleaved, "rotated differently"), (*[lambda x: halves(x.cumsum(2))] * 2, "lie between")],
    ids=["two conventions", "an op between"],
)
def test_rope_is_declined_and_the_projections_still_join(rotate_q, rotate_k, reason):
    check(projections(rotate_q, rotate_k), *INPUTS)
    assert "qkv_forward" in kernels()
    assert reason in reason_against("rope")


def test_angles_that_differ_by_head_are_declined():
    def rotate(x):
        return halves(x, torch.stack([ANGLES, -ANGLES])) if x.shape[1] == 2 else x

    check(projections(rotate, rotate), *INPUTS)
    assert "head to head" in reason_against("rope")


def test_learned_angles_are_declined():
    def run(x, weight, angles):
        return halves(F.linear(x, weight).unflatten(-1, (-1, HEAD)).transpose(1, 2), angles)

    check(run, X, (2 * HEAD, 16), (9, HEAD // 2))
    assert "need a gradient" in reason_against("rope")


def test_a_weight_made_from_another_projection_is_declined():
    check(lambda x, weight: x @ (x @ weight)[:16].cos(), (18, 16), (16, 16))
    assert "computed from one of its results" in reason_against("qkv")
