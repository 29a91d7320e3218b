"""Linear attention splits by head, however it is written. Mixers take `[batch, heads, length, size]`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.families.tiny import tiny_batch, tiny_model
from tests.support.checks import (
    assert_trains_alike,
    check_model,
    compiled,
    last_report,
    planned,
    sharded_copy,
)
from tests.support.pool import extended, on_ranks


def by_cumsum(q, k, v, gate):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    states = torch.einsum("bhtd,bhte->bhtde", k, v * gate).cumsum(2)
    return torch.einsum("bhtd,bhtde->bhte", q, states) / (q * k.cumsum(2)).sum(-1, keepdim=True)


def by_recurrence(q, k, v, gate):
    state, out = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), torch.empty_like(v)
    for t in range(q.shape[2]):
        state = state * gate[:, :, t, None] + k[:, :, t, :, None] * v[:, :, t, None]
        out[:, :, t] = (q[:, :, t, None] @ state).squeeze(2)
    return out


def by_chunks(q, k, v, gate):
    state, outs = 0, []
    for qs, ks, vs in zip(*(x.chunk(2, 2) for x in (q, k, v * gate)), strict=True):
        outs.append((qs @ ks.mT).tril() @ vs + (qs @ state if outs else 0))
        state = state + ks.mT @ vs
    return torch.cat(outs, 2)


def _delta_system(k, gate):
    system = (k * gate @ k.mT).tril()
    system.diagonal(dim1=-2, dim2=-1).fill_(1)
    return system


def by_inverse(q, k, v, gate):
    return (q @ k.mT).tril() @ torch.linalg.inv_ex(_delta_system(k, gate)).inverse @ v


def by_solve(q, k, v, gate):
    return (q @ k.mT).tril() @ torch.linalg.solve_ex(_delta_system(k, gate), v).result


def by_substitution(q, k, v, gate):
    system = -(k * gate @ k.mT).tril(-1)
    for i in range(1, q.shape[2]):
        row = system[..., i, :i].clone()
        system[..., i, :i] = row + (row[..., None] * system[..., :i, :i].clone()).sum(-2)
    return (q @ k.mT).tril() @ (system + torch.eye(q.shape[2])) @ v


def by_windows(q, k, v, gate):
    windows = F.pad(k * v, (0, 0, 2, 0)).unfold(2, 3, 1)
    return q * gate * windows.mean(-1) + v.roll(1, 2)


class LinearAttention(nn.Module):
    def __init__(self, mixer, width=32, heads=4):
        super().__init__()
        self.mixer, self.heads = mixer, heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate = nn.Linear(width, heads)
        self.conv = nn.Conv1d(width, width, 3, padding=2, groups=width)

    def forward(self, x):
        values = self.conv(self.v(x).mT)[..., : x.shape[1]].mT
        features = self.q(x), self.k(x) / 2, values, self.gate(x).sigmoid()
        heads = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in features)
        return self.out(self.mixer(*heads).transpose(1, 2).flatten(2))


SLOWER = (by_cumsum, by_chunks, by_inverse, by_substitution, by_windows)


@pytest.mark.parametrize("mixer", [by_recurrence, by_solve, *map(extended, SLOWER)])
@on_ranks(2)
def test_a_layer_takes_one_sum_each_way(mixer):
    inputs = {"x": torch.randn(2, 4, 32, requires_grad=True)}
    check_model(LinearAttention(mixer), inputs, example_inputs=inputs)
    assert planned() == {("forward", "all_reduce"): 1, ("backward", "all_reduce"): 1}
    assert not last_report().fallbacks


@pytest.mark.parametrize("family", ["qwen3_5_text", *map(extended, ["qwen3_next", "minimax", "mamba2"])])
@on_ranks(2)
def test_hugging_faces_layers_send_only_sums(family):
    reference, batch = tiny_model(family), tiny_batch()
    model = sharded_copy(reference, example_inputs=batch)
    inputs = {name: batch[name] for name in ("input_ids", "labels")}
    assert_trains_alike(functools.partial(compiled(model), use_cache=False), model, reference, inputs, 2e-4)
    (logits,) = [each for each in last_report().collectives if each.kind != "all_reduce"]
    assert "lm_head" in logits.cause
    assert not last_report().fallbacks
