"""A Llama-style language model, written for one device. Nothing here knows about sharding."""

import torch
from torch import nn
from torch.nn import functional as F


def rotated(x: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding of `[batch, heads, length, head size]`."""
    length, half = x.shape[-2], x.shape[-1] // 2
    frequency = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angle = torch.arange(length, device=x.device)[:, None] * frequency
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, head_size: int, hidden: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.query = nn.Linear(width, heads * head_size, bias=False)
        self.key = nn.Linear(width, kv_heads * head_size, bias=False)
        self.value = nn.Linear(width, kv_heads * head_size, bias=False)
        self.out = nn.Linear(heads * head_size, width, bias=False)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.attention_norm(x)
        projections = (self.query(h), self.key(h), self.value(h))
        q, k, v = (p.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for p in projections)
        grouped = q.shape[1] != k.shape[1]
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=grouped)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, depth: int, heads: int, head_size: int, hidden: int) -> None:
        super().__init__()
        width = heads * head_size
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, heads, heads, head_size, hidden) for _ in range(depth)))
        self.norm, self.head = nn.RMSNorm(width, 1e-5), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        logits = self.head(self.norm(self.blocks(self.embedding(tokens[:, :-1]))))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
