"""Runs a program on real processes through the public API, and so through Dynamo and AOTAutograd too."""

import dataclasses
import functools
import itertools

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import tpcompile
from tests.support.checks import compiled
from tests.support.pool import on_ranks

from .reference import references


def run_on_processes(program, codegen="eager"):
    """Fails unless each rank computes what one process does."""
    references(program)  # an invalid program is refused here, and not on the ranks
    ranks = None if program.roles else program.ranks  # `fully_shard` makes DTensors, which need them in order
    program = dataclasses.replace(program, ranks=ranks)
    on_ranks(program.size)(_check.__wrapped__)(program=program, codegen=codegen)


@on_ranks(2)
def _check(program, codegen):
    mesh = _mesh(tuple(program.mesh.items()), program.ranks or tuple(range(program.size)))
    place = program.places[torch.distributed.get_rank()]
    weights = {name: x.spec for name, x in program.inputs.items() if x.weight}
    model = tpcompile.parallelize(
        _Model(program, mesh),
        mesh,
        weights,
        sequence_parallel=program.sequence_parallel,
        **program.roles or {},
    )
    run = compiled(model, dynamic=bool(program.lengths[0]), overlap=program.overlap, codegen=codegen)
    # A rank that compared between the calls, and failed, would leave the others waiting.
    calls = [(reference, _call(run, model, reference, place)) for reference in references(program)]
    for reference, results in calls:
        reference.assert_matches(results, place)


@functools.cache
def _mesh(axes, ranks):
    names, sizes = zip(*axes, strict=True)
    return DeviceMesh("cpu", torch.tensor(ranks).view(sizes), mesh_dim_names=names)


class _Model(nn.Module):
    def __init__(self, program, mesh):
        super().__init__()
        self.function, self.names, self.specs = (
            program.function,
            list(program.inputs),
            list(program.outputs.values()),
        )
        subsets = (axes for n in range(1, mesh.ndim) for axes in itertools.combinations(program.mesh, n))
        self.meshes = {None: mesh} | {axes: mesh[axes] for axes in subsets}
        for name, x in program.inputs.items():
            if x.weight:
                self.register_parameter(
                    name, nn.Parameter(references(program)[0].inputs[name].clone(), x.grad)
                )

    def mark(self, x, *spec, axes=None):
        tpcompile.mark_sharding(x, self.meshes.get(axes, self.meshes[None]), spec)

    def forward(self, **given):
        outputs = self.function(
            self.mark, *[given[n] if n in given else getattr(self, n) for n in self.names]
        )
        pairs = zip(outputs, self.specs, strict=True)
        return [x if spec is None else tpcompile.shard(x, self.meshes[None], spec) for x, spec in pairs]


def _call(run, model, reference, place):
    program, leaves, given = reference.program, dict(model.named_parameters()), {}
    model.zero_grad()
    for name, x in program.inputs.items():
        full = reference.inputs[name].clone()
        if x.weight:
            _local(leaves[name].detach()).copy_(program.shard(full, x.spec, place))
            continue
        leaf = full if x.spec is None else tpcompile.shard(full, model.meshes[None], x.spec)
        leaves[name] = leaf.requires_grad_(x.grad)
        given[name] = leaf.clone() if name in reference.written else leaf
    results = dict(zip(program.outputs, run(**given), strict=True))
    results |= {f"input {name}": given[name] for name in reference.written}
    if reference.tangents:
        tangents = [
            x.clone()
            if reference.spec_of(n) is None
            else tpcompile.shard(x, model.meshes[None], reference.spec_of(n))
            for n, x in reference.tangents.items()
        ]
        torch.autograd.backward([results[name] for name in reference.tangents], tangents)
    results |= {f"gradient {name}": x.grad for name, x in leaves.items() if x.grad is not None}
    return {name: _local(x.detach()) for name, x in results.items()}


def _local(x):
    return x.to_local() if isinstance(x, DTensor) else x
