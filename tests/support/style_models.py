"""A Llama with the names of torch's tensor-parallel tutorial."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH, VOCABULARY = 16, 21


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, scale):
        q, k, v = (w(x).view(*x.shape[:2], 4, 4).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = F.scaled_dot_product_attention(q * scale, k, v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH), nn.Linear(WIDTH, 24)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.feed_forward = Attention(), FeedForward()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x, scale):
        x = x + self.attention(self.attention_norm(x), scale)
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(nn.Module):
    def __init__(self, depth=1, recomputes=False):
        super().__init__()
        self.tok_embeddings, self.recomputes = nn.Embedding(VOCABULARY, WIDTH), recomputes
        self.layers = nn.ModuleDict({str(i): Layer() for i in range(depth)})
        self.norm, self.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x, scale = self.tok_embeddings(tokens), torch.arange(4.0)
        for layer in self.layers.values():
            x = checkpoint(layer, x, scale, use_reentrant=False) if self.recomputes else layer(x, scale)
        return self.output(self.norm(x)).double()
