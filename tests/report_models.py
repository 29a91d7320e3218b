"""Language models for `tpcompile explain`, as `file.py:function`. Each returns its loss."""

import torch

from tpcompile.demo.model import LanguageModel


def _built(batch, length, **sizes):
    return LanguageModel(**sizes), torch.randint(sizes["vocabulary"], (batch, length + 1))


def small(batch, length):
    return _built(batch, length, vocabulary=512, depth=1, heads=4, head_size=16, hidden=192)


def uneven_heads(batch, length):
    return _built(batch, length, vocabulary=131, depth=1, heads=3, head_size=16, hidden=80)


def wide(batch, length):
    return _built(batch, length, vocabulary=2048, depth=1, heads=8, head_size=64, hidden=1536)


def deep(batch, length):
    return _built(batch, length, vocabulary=64, depth=4, heads=4, head_size=32, hidden=448)


def very_deep(batch, length):
    return _built(batch, length, vocabulary=64, depth=16, heads=2, head_size=16, hidden=96)
