"""Compares compiled, sharded code with the same code on one process."""

import copy
import functools
import math
import re
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

import tpcompile

# tests/runtime covers peer memory. Elsewhere, collectives are the ones that the profiler knows.
QUICK = {"codegen": "eager", "transport": "process_group"}
if torch.cuda.is_available():
    QUICK["kernels"] = "torch"  # as on a CPU, where nothing is tuned
_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w+_attention(_for_cpu)?")
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
}


def device_type():
    """Of this rank's new tensors."""
    return torch.get_default_device().type


@functools.cache
def tp_mesh():
    return init_device_mesh(device_type(), (dist.get_world_size(),), mesh_dim_names=("tp",))


@functools.cache
def grid():
    return init_device_mesh(device_type(), (2, 2), mesh_dim_names=("dp", "tp"))


def new_mesh():
    """All ranks, in a process group of their own."""
    group = dist.new_group()  # DTensor's caches would mix up meshes with equal names
    return DeviceMesh.from_group(group, device_type(), mesh_dim_names=(f"group{group.group_name}",))


def compiled(function, fullgraph=True, dynamic=None, **options):
    return torch.compile(
        function, backend="tpcompile", fullgraph=fullgraph, dynamic=dynamic, options=QUICK | options
    )


def last_report():
    return tpcompile.reports()[-1]


def planned(report=None):
    return Counter((c.phase, c.kind) for c in (report or last_report()).collectives)


def observed(step):
    """The collectives of one call, as PyTorch's profiler sees them."""
    with torch.profiler.profile() as profile:
        step()
    names = [event.name.partition("::") for event in profile.events()]
    ours = [name for space, _, name in names if space == "tpcompile_peer" and name != "wait_tensor"]
    theirs = [name for space, _, name in names if space == "c10d"]
    return Counter(ours + [next(kind for word, kind in _KINDS.items() if word in name) for name in theirs])


def products(step):
    """The multiplications in one call's matrix products and fused attention, on this rank."""
    with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
        step()
    total = sum(e.flops // 2 for e in profile.events() if e.name in ("aten::mm", "aten::addmm", "aten::bmm"))
    attention = [e.input_shapes for e in profile.events() if _FUSED_ATTENTION.fullmatch(e.name)]
    return total + sum(2 * math.prod(query) * key[-2] for query, key, *_ in attention)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_close(got, want, what="value", tolerance=2e-5):
    got, want = whole(got).detach(), want.detach()
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: {got.shape} {got.dtype}"
    error = (got.double() - want.double()).norm() / want.double().norm().clamp_min(1e-2)
    assert error <= tolerance, f"{what}: relative error {error:.2e}"


def assert_same_on_all_ranks(x):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, x)
    assert all(torch.equal(x, other) if torch.is_tensor(x) else x == other for other in copies)


def sharded_copy(reference, plan=None, mesh=None, **how):
    return tpcompile.parallelize(copy.deepcopy(reference), mesh or tp_mesh(), plan, **how)


def train_step(model, inputs):
    output = model(**inputs)
    (output.loss if hasattr(output, "loss") else output.sin().mean()).backward()
    return output.logits if hasattr(output, "logits") else output


def assert_gradients_close(model, reference, tolerance=2e-5):
    pairs = zip(model.named_parameters(), reference.parameters(), strict=True)
    for (name, got), want in pairs:
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            assert got.grad.placements == got.placements, name
            assert_close(got.grad, want.grad, f"gradient of {name}", tolerance)


def assert_trains_alike(run, model, reference, inputs, tolerance=2e-5):
    copies = {name: x.detach().requires_grad_(x.requires_grad) for name, x in inputs.items()}
    assert_close(train_step(run, inputs), train_step(reference, copies), "output", tolerance)
    assert_gradients_close(model, reference, tolerance)
    for name, leaf in copies.items():
        if leaf.grad is not None:
            assert_close(inputs[name].grad, leaf.grad, f"gradient of {name}", tolerance)


def check_model(reference, inputs, plan=None, options=None, **how):
    model = sharded_copy(reference, plan, **how)
    run = compiled(model, **(options or {}))
    assert_trains_alike(run, model, reference, inputs)
    return run


def check_function(function, *inputs, mesh=None, run=None, **options):
    """`function(mark, *inputs)` has the same values and gradients with its marks as without."""
    mesh = mesh or tp_mesh()

    def mark(x, *spec):
        return tpcompile.mark_sharding(x, mesh, spec)

    ours, theirs = ([x.clone().requires_grad_(x.is_floating_point()) for x in inputs] for _ in range(2))
    run = run or compiled(functools.partial(function, mark), **options)
    got, want = run(*ours), function(lambda x, *spec: x, *theirs)
    for mine, right in zip(*(y if isinstance(y, tuple) else (y,) for y in (got, want)), strict=True):
        assert_close(mine, right)
    mine, right = (y[0] if isinstance(y, tuple) else y for y in (got, want))
    if right.requires_grad:
        weights = torch.randn_like(right)
        mine.backward(weights.clone())  # Inductor may overwrite it
        right.backward(weights)
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if b.grad is not None:
                assert_close(a.grad, b.grad, f"gradient of input {i}")
    return run
