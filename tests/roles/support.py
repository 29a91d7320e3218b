"""Meshes with roles, and what a step sends, keeps and builds."""

import functools
import math

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from tests.support.checks import assert_trains_alike, compiled, device_type, last_report, sharded_copy

ROLES = {"dp": "data_parallel", "fsdp": "fully_shard", "cp": "context_parallel"}


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh(device_type(), tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def with_roles(reference, inputs, sizes, plan=None, **how):
    """The axes' names give their roles."""
    roles = {role: name for name, role in ROLES.items() if name in sizes}
    return sharded_copy(reference, plan, mesh_of(**sizes), example_inputs=inputs, **(roles | how))


def check_roles(reference, inputs, sizes, options=None, tolerance=2e-5, **how):
    model = with_roles(reference, inputs, sizes, **how)
    run = compiled(model, **(options or {}))
    assert_trains_alike(run, model, reference, inputs, tolerance)
    assert not [note for note in last_report().fallbacks if note.name != "transport"]
    return model, run


def kinds(axis=None, phase=None):
    chosen = (c for c in last_report().collectives if axis in (None, c.axis) and phase in (None, c.phase))
    return [c.kind for c in chosen]


def share_held(model):
    return sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())


def kept_bytes(forward, model):
    """What autograd holds after `forward`, apart from the parameters."""
    held = {}

    def storage_of(x):
        return (x.to_local() if isinstance(x, DTensor) else x).untyped_storage()

    def note(x):
        held[storage_of(x).data_ptr()] = storage_of(x)
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = forward()
    output.sum().backward()
    for parameter in model.parameters():
        held.pop(storage_of(parameter.detach()).data_ptr(), None)
    return sum(storage.nbytes() for storage in held.values())


def largest_operand(step):
    """The most elements of any tensor that an op reads in one call, also inside custom ops."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    shapes = (shape for event in profile.events() for shape in event.input_shapes)
    return max(math.prod(shape) for shape in shapes if all(isinstance(size, int) for size in shape))
