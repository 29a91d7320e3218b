"""Runs a function of a `mark` and some tensors."""

import functools

import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import compiled, planned, tp_mesh


def run_marked(function, *inputs, mesh=None, **options):
    """The result of `function(mark, *inputs)`, compiled."""
    mesh = mesh or tp_mesh()

    def mark(x, *spec):
        return tpcompile.mark_sharding(x, mesh, spec)

    return compiled(functools.partial(function, mark), **options)(*inputs)


def check_owners(function, owners):
    """With the checks off, each rank passes its own number, so the result shows who computed what."""
    assert run_marked(function, torch.full((16,), float(dist.get_rank())), checks=False).tolist() == owners
    assert planned() == {("forward", "all_gather"): 1}
    x = torch.arange(16.0)
    assert torch.equal(run_marked(function, x), function(lambda x, *spec: x, x))
