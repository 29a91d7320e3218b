"""Runs a function fused and eagerly on one process, where fusion also applies."""

import copy
from collections import Counter

import torch

from tests.support.checks import assert_close, compiled, last_report


def kernels():
    return Counter(kernel.name for kernel in last_report().kernels)


def both_ways(*families):
    return {f"{family}_{phase}" for family in families for phase in ("forward", "backward")}


def reason_against(name):
    return "; ".join(note.reason for note in last_report().declined if note.name == name)


def check(function, *inputs, train=True, run=None, tolerance=2e-5, **options):
    """Shapes stand for random tensors that need gradients. Returns the compiled function."""
    ours = [torch.randn(x, requires_grad=train) if isinstance(x, tuple) else x for x in inputs]
    theirs = copy.deepcopy(ours)
    if run is None:
        torch.compiler.reset()
        run = compiled(function, kernels="triton", **options)
    got, want = run(*ours), function(*theirs)
    assert_close(got, want, tolerance=tolerance)
    if train:
        weights = torch.randn_like(want)
        got.backward(weights.clone())
        want.backward(weights)
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if b.grad is not None:
                assert_close(a.grad, b.grad, f"gradient of input {i}", tolerance)
    return run
