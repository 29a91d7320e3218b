"""A language model in the shape of PyTorch's tensor parallel tutorial, and the tutorial's plans for it."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F

from tests.support.checks import assert_close, last_report, observed, planned, tp_mesh, whole
from tpcompile.tools.demo.model import rotated

WIDTH, HEAD_SIZE = 64, 16


class Attention(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(4))

    def forward(self, x):
        q, k, v = (w(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.w1, self.w2, self.w3 = (
            nn.Linear(WIDTH, 96, bias),
            nn.Linear(96, WIDTH, bias),
            nn.Linear(WIDTH, 96, bias),
        )

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention(bias)
        self.ffn_norm, self.feed_forward = nn.RMSNorm(WIDTH), FeedForward(bias)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(self, depth=1, vocabulary=50, bias=False):
        super().__init__()
        self.tok_embeddings = nn.Embedding(vocabulary, WIDTH)
        self.layers = nn.Sequential(*(Layer(bias) for _ in range(depth)))
        self.norm, self.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, vocabulary, bias=False)

    def forward(self, tokens):
        return self.output(self.norm(self.layers(self.tok_embeddings(tokens))))


def tokens(batch=2, length=8):
    return torch.randint(50, (batch, length))


def plain_plan(**head):
    return {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate()),
        "layers.*.attention.w[qkv]": ColwiseParallel(),
        "layers.*.attention.wo": RowwiseParallel(),
        "layers.*.feed_forward.w[13]": ColwiseParallel(),
        "layers.*.feed_forward.w2": RowwiseParallel(),
        "output": ColwiseParallel(**head or {"output_layouts": Replicate()}),
    }


def sequence_plan(**head):
    gather = PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),))
    return plain_plan() | {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "layers.*.*_norm": SequenceParallel(),
        "layers.*.attention": gather,
        "layers.*.attention.wo": RowwiseParallel(output_layouts=Shard(1)),
        "layers.*.feed_forward": gather,
        "layers.*.feed_forward.w2": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "output": ColwiseParallel(input_layouts=Shard(1), **head or {"output_layouts": Replicate()}),
    }


def unprepared_sequence_plan():
    """Each column-parallel layer gathers its input for itself."""
    plan = {name: x for name, x in sequence_plan().items() if not isinstance(x, PrepareModuleInput)}
    columns = ("layers.*.attention.w[qkv]", "layers.*.feed_forward.w[13]")
    return plan | dict.fromkeys(columns, ColwiseParallel(input_layouts=Shard(1)))


def by_dtensor(reference, plan, mesh=None):
    return parallelize_module(copy.deepcopy(reference), mesh or tp_mesh(), plan)


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def step(run, batch):
    loss = loss_of(logits := run(batch), batch)
    loss.backward()
    return logits


def assert_same_gradients(model, reference, tolerance=2e-5):
    """DTensor leaves some gradients partial, so their placements are not compared."""
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(whole(got.grad), want.grad, f"gradient of {name}", tolerance)


def assert_steps_alike(run, model, reference, batch, tolerance=2e-5):
    model.zero_grad()
    reference.zero_grad()
    assert_close(step(run, batch), step(reference, batch), "logits", tolerance)
    assert_same_gradients(model, reference, tolerance)


def assert_report_is_true(call):
    kinds = Counter(collective.kind for collective in last_report().collectives)
    assert observed(call) == kinds, planned()


def transports():
    return {collective.transport for collective in last_report().collectives}


@torch.no_grad()
def assert_infers_alike(run, reference, batch):
    assert_close(run(batch), reference(batch))
