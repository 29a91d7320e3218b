"""Mixtures of experts in the spellings that models use."""

import importlib

import torch
from torch import nn
from torch.nn import functional as F

from tpcompile.testing.families import hugging_face

IN_THE_OP = "aten::embedding_bag"  # the profiler does not show a custom op itself
MOE = {
    "qwen3_moe": dict(num_key_value_heads=2, head_dim=16, num_experts=8, moe_intermediate_size=32),
    "gpt_oss": dict(num_key_value_heads=2, head_dim=16, num_local_experts=4, sliding_window=4),
    "qwen2_moe": dict(num_key_value_heads=2, num_experts=6, moe_intermediate_size=32),
}
MOE["qwen2_moe"] |= dict(shared_expert_intermediate_size=48)


def mixture_model(family, **changes):
    attention = "eager" if family == "gpt_oss" else "sdpa"
    sizes = MOE[family] | dict(num_experts_per_tok=2, num_hidden_layers=1) | changes
    model = hugging_face(family, attention, **sizes)
    for name, parameter in model.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, std=0.1)
    return model


def grouped(rows, weights, offsets):
    """torch's own op cannot be traced in fp32."""
    return torch.ops.transformers.grouped_mm_fallback(rows, weights.transpose(1, 2), offsets)


class Mixture(nn.Module):
    """`spelling` names the method that runs the experts. `favourites` are chosen by every token."""

    def __init__(self, spelling="unsorted", experts=6, choices=2, width=24, favourites=(), shared=False):
        super().__init__()
        importlib.import_module("transformers.integrations.moe")  # for its grouped product
        self.spelling, self.experts, self.choices = spelling, experts, choices
        self.before, self.router = nn.Linear(16, 16), nn.Linear(16, experts, bias=False)
        self.gate, self.up = (nn.Parameter(torch.randn(experts, width, 16) / 4) for _ in range(2))
        self.down = nn.Parameter(torch.randn(experts, 16, width) / 4)
        self.shared = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) if shared else None
        self.register_buffer(
            "preference", torch.zeros(experts).index_fill(0, torch.tensor(favourites).long(), 9)
        )

    def forward(self, x):
        tokens = self.before(x).flatten(0, -2)
        chances = self.router(tokens).softmax(-1)
        ids = (chances + self.preference).topk(self.choices).indices
        y = getattr(self, self.spelling)(tokens, ids, chances.gather(1, ids))
        return x + (y + self.shared(tokens) if self.shared else y).view(x.shape)

    def mlp(self, rows, offsets):
        hidden = F.silu(grouped(rows, self.gate, offsets)) * grouped(rows, self.up, offsets)
        return grouped(hidden, self.down, offsets)

    def sorted(self, ids):
        counts = torch.histc(ids.view(-1).float(), self.experts, 0, self.experts)
        return ids.view(-1).argsort(stable=True), counts.cumsum(0, dtype=torch.int32)

    def unsorted(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        rows = self.mlp(x[order // self.choices], offsets)[order.argsort()]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1)

    def scattered(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        tokens = (order // self.choices).reshape(-1, 1).expand(-1, 16)
        rows = self.mlp(x.gather(0, tokens), offsets).float() * scores.view(-1)[order].reshape(-1, 1)
        return x.tanh().scatter_add(0, tokens, rows)

    def added_in_place(self, x, ids, scores):
        sorted_ids, order = ids.flatten().sort()
        offsets = torch.searchsorted(sorted_ids, torch.arange(self.experts), right=True).int()
        tokens = torch.div(order, self.choices, rounding_mode="floor")
        rows = x.index_select(0, tokens)
        hidden = F.gelu(grouped(rows, self.up, offsets), approximate="tanh") * scores.flatten()[order, None]
        y = torch.zeros_like(x)
        y.index_add_(0, tokens, grouped(hidden, self.down, offsets))
        return y

    def by_product(self, x, ids, scores):
        order = ids.flatten().argsort()
        counts = ids.new_zeros(self.experts).scatter_add(0, ids.flatten(), torch.ones_like(order))
        rows = self.mlp(x.repeat_interleave(self.choices, 0)[order], counts.cumsum(0).int())
        restored = rows.new_zeros(rows.shape)
        restored[order] = rows
        return torch.bmm(scores.unsqueeze(1), restored.view(-1, self.choices, 16)).squeeze(1)

    def masked_as_in_transformers(self, x, ids, scores):
        sorted_ids, order = torch.sort(ids.reshape(-1))
        rows, scores = x[order // self.choices], scores.reshape(-1)[order]
        offsets = torch.histc(sorted_ids.float(), self.experts, 0, self.experts - 1).cumsum(0).int()
        mask = (sorted_ids >= self.experts).unsqueeze(-1)
        sorted_ids.clamp_(max=self.experts - 1)
        rows.masked_fill_(mask, 0.0)
        hidden = grouped(rows, self.up, offsets).masked_fill(mask, 0.0).relu().square()
        rows = grouped(hidden, self.down, offsets).add_(self.gate[:, 0][sorted_ids]).masked_fill(mask, 0.0)
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(order.shape[0])
        return (rows * scores.unsqueeze(-1))[inverse].view(-1, self.choices, 16).sum(dim=1)

    def counted_by_one_hot(self, x, ids, scores):
        return self.with_activation(x, ids, scores, torch.tanh)

    def all_on_all(self, x, ids, scores):
        rows = (
            x.expand(self.experts, -1, -1)
            * x.new_zeros(len(x), self.experts).scatter(1, ids, scores).T[..., None]
        )
        return torch.bmm(F.silu(torch.bmm(rows, self.up.mT)), self.down.mT).sum(0)

    # These compute something else, however alike they look.

    def scaled_before(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        rows = self.mlp(x[order // self.choices] * scores.view(-1, 1)[order], offsets)
        return rows[order.argsort()].view(-1, self.choices, 16).sum(1)

    def with_capacity(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        rows = self.mlp(x[order // self.choices], offsets.clamp(max=20))[order.argsort()]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1)

    def not_restored(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        rows = self.mlp(x[order // self.choices], offsets)[order]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1)

    def scores_unsorted(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        rows = self.mlp(x[order // self.choices], offsets) * scores.view(-1, 1)
        return torch.zeros_like(x).index_add(0, order // self.choices, rows)

    def overwritten(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        x = 2 * x
        rows = x[order // self.choices]
        x[0] = 1
        rows = self.mlp(rows, offsets)[order.argsort()]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1) + x

    def changed_through_a_view(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        rows = x[order // self.choices]
        rows[:, 0].zero_()
        return (self.mlp(rows, offsets)[order.argsort()].view(-1, self.choices, 16) * scores[..., None]).sum(
            1
        )

    def normalised(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        hidden = F.rms_norm(grouped(x[order // self.choices], self.up, offsets), self.up.shape[1:2])
        rows = grouped(hidden, self.down, offsets)[order.argsort()]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1)

    def partly_without_autograd(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        with torch.no_grad():
            rows = x[order // self.choices]
        rows = self.mlp(rows, offsets)[order.argsort()]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1)

    def with_activation(self, x, ids, scores, activation):
        order = ids.flatten().argsort()
        offsets = F.one_hot(ids.flatten(), self.experts).sum(0).cumsum(0).int()
        hidden = activation(grouped(x[order // self.choices], self.up, offsets))
        rows = grouped(hidden, self.down, offsets)[order.argsort()]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1)

    def with_a_trained_slope(self, x, ids, scores):
        return self.with_activation(x, ids, scores, lambda h: h * (h * self.gate[0, 0, 0]).sigmoid())

    def with_counted_steps(self, x, ids, scores):
        return self.with_activation(x, ids, scores, lambda h: h * ((h > 0).float() + (h > 0.1).float()))

    def detached(self, x, ids, scores):
        order, offsets = self.sorted(ids)
        rows = self.mlp(x[order // self.choices].detach(), offsets)[order.argsort()]
        return (rows.view(-1, self.choices, 16) * scores[..., None]).sum(1)


def runs_the_op(step):
    with torch.profiler.profile() as profile:
        step()
    return IN_THE_OP in {event.name for event in profile.events()}
