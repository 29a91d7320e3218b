"""What is remembered of a mesh is shared with its slices, and ends with its process groups."""

import gc
import weakref

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tpcompile.compat import join_fake_world
from tpcompile.runtime.context import PROCESS, group_context, mesh_context, writes_among
from tpcompile.runtime.mesh import axes_of


@pytest.fixture(autouse=True)
def world():
    join_fake_world(0, 4)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def contexts_of(mesh):
    return [group_context(axis.group.name) for axis in axes_of(mesh)]


def test_a_slice_shares_the_state_of_its_axis():
    mesh = grid()
    dp, tp = contexts_of(mesh)
    assert contexts_of(mesh["tp"]) == [tp] and tp is not dp


def test_writes_count_for_every_group_within_the_mesh_and_outlast_it():
    mesh, pair, everyone = grid(), frozenset({0, 1}), frozenset(range(4))
    before = writes_among(pair), writes_among(everyone)
    mesh_context(mesh).writes.count += 1
    mesh_context(tp := mesh["tp"]).writes.count += 2
    del mesh, tp
    gc.collect()
    assert (writes_among(pair), writes_among(everyone)) == (before[0] + 3, before[1] + 1)


def test_a_new_group_with_an_old_name_starts_afresh():
    old = grid()
    name, old_group = axes_of(old)[1].group.name, old.get_group("tp")
    group_context(name).votes["a fusion"] = True
    dist.destroy_process_group()
    join_fake_world(0, 4)
    assert axes_of(grid())[1].group.name == name and not group_context(name).votes
    group_context(name).votes["a fusion"] = False
    del old, old_group
    gc.collect()
    assert group_context(name).votes == {"a fusion": False}


def test_contexts_end_with_their_mesh_and_its_groups():
    mesh = grid()
    tp = axes_of(mesh)[1]
    held = [mesh, mesh.get_group("tp"), mesh_context(mesh), group_context(tp.group.name)]
    references = list(map(weakref.ref, held))
    dist.destroy_process_group()
    del mesh, held
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert tp.group.name not in PROCESS.groups
