"""Models written for one device."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

PLAN = {
    "blocks.*.[qkv]": "colwise",
    "blocks.*.out": "rowwise",
    "blocks.*.gate": "colwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
}


class Block(nn.Module):
    def __init__(self, heads, kv_heads, head_size, hidden, bias, dropout):
        super().__init__()
        width, self.head_size, self.dropout = heads * head_size, head_size, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.out = nn.Linear(width, width, bias), nn.Linear(width, width, bias)
        self.k, self.v = (nn.Linear(width, kv_heads * head_size, bias) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x):
        h = self.attention_norm(x)
        q, k, v = (p(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for p in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        h = self.mlp_norm(x)
        return x + self.down(self.dropout(F.silu(self.gate(h)) * self.up(h)))


class Tower(nn.Module):
    def __init__(self, heads=4, kv_heads=2, head_size=16, hidden=80, depth=2, bias=False, dropout=0.0):
        super().__init__()
        self.width = heads * head_size
        self.blocks = nn.ModuleList(
            Block(heads, kv_heads, head_size, hidden, bias, dropout) for _ in range(depth)
        )

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def inputs(self, batch=2, length=10):
        return {"x": torch.randn(batch, length, self.width, requires_grad=True)}


class Checkpointed(Tower):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x
