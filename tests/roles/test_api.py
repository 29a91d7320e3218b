"""The keywords that give mesh axes their roles, and the models that they make."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

import tpcompile
from tests.model.scripts.support import shared_folder
from tests.support.checks import assert_close, assert_trains_alike, compiled, sharded_copy, train_step
from tests.support.models import PLAN, Tower
from tests.support.pool import on_devices, on_ranks
from tpcompile.api.roles import Roles, assign_roles

from .support import kinds, mesh_of, share_held, with_roles


def test_the_tensor_axis_is_tp_or_else_the_last_with_no_role():
    roles = assign_roles(["a", "b", "c"], {"fully_shard": ["c", "a"], "context_parallel": "c"})
    assert roles == Roles(fully_shard=("a", "c"), context_parallel=("c",))
    assert (roles.batch_axes, roles.token_axes) == (("a",), ("a", "c"))
    meshes = (["a", "b", "c"], ["tp", "a", "b", "c"], ["a", "c"])
    assert [roles.tensor_axis(names) for names in meshes] == ["b", "tp", None]


@on_ranks(2)
def test_a_wrong_role_is_refused_before_anything_changes():
    for sizes, how, message in [
        ({"dp": 2}, {"fully_shard": "pd"}, "'pd', which the mesh lacks. Choose from 'dp'"),
        ({"dp": 2}, {"data_parallel": True}, "takes the name of a mesh axis"),
        ({"dp": 2}, {"data_parallel": ("dp", "dp")}, "twice"),
        ({"dp": 2}, {"data_parallel": "dp", "fully_shard": "dp"}, "cannot share the axis 'dp'"),
        ({"dp": 2}, {"data_parallel": "dp", "context_parallel": "dp"}, "cannot share the axis 'dp'"),
        ({"dp": 2}, {"fully_shard": "dp", "context_parallel": "dp"}, "cannot share the axis 'dp'"),
        ({"tp": 2}, {"fully_shard": "tp"}, "is the tensor axis"),
        ({"dp": 2}, {"fully_shard": "dp", "plan": PLAN}, "needs a tensor axis"),
    ]:
        model = Tower()
        for call in (tpcompile.parallelize, tpcompile.infer_plan):
            with pytest.raises(tpcompile.ShardingError, match=message):
                call(model, mesh_of(**sizes), example_inputs=model.inputs(), **how)
        assert type(model) is Tower and not any(isinstance(p, DTensor) for p in model.parameters())


@on_ranks(2)
def test_ranks_that_name_different_roles_are_told():
    role = ("data_parallel", "context_parallel")[torch.distributed.get_rank()]
    with pytest.raises(tpcompile.ShardingError, match="the roles"):
        tpcompile.parallelize(Tower(), mesh_of(dp=2), **{role: "dp"})


@on_ranks(2)
def test_a_later_call_keeps_the_roles():
    model = tpcompile.parallelize(Tower(), mesh_of(dp=2), fully_shard="dp")
    model.head = torch.nn.Linear(64, 8)
    with pytest.raises(tpcompile.ShardingError, match="Name all roles in the first call"):
        tpcompile.parallelize(model, mesh_of(dp=2), data_parallel="dp")
    assert share_held(tpcompile.parallelize(model, mesh_of(dp=2))) == 0.5


@on_ranks(4)
def test_fully_shard_takes_the_dimension_that_the_plan_leaves():
    reference, mesh = Tower(bias=True), mesh_of(dp=2, tp=2)
    plan = tpcompile.infer_plan(reference, mesh, example_inputs=reference.inputs(), fully_shard="dp")
    specs = [plan[f"blocks.*.{name}"] for name in ("up.weight", "up.bias", "down.weight", "mlp_norm.weight")]
    assert specs == [("tp", "dp"), (("tp", "dp"),), ("dp", "tp"), ("dp",)]
    for given in (plan, PLAN):
        assert tpcompile.plan_of(sharded_copy(reference, given, mesh, fully_shard="dp")) == plan


@on_devices(4)
def test_a_meta_model_trains_and_resumes_on_another_mesh():
    reference = Tower(depth=1, bias=True, hidden=77)
    inputs = reference.inputs(3)

    def build(sizes):
        with torch.device("meta"):
            model = Tower(depth=1, bias=True, hidden=77)
        model = with_roles(model, inputs, sizes)
        tpcompile.materialize(model)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def update(run, model, optimizer):
        train_step(run, inputs)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step(), optimizer.zero_grad()

    first, second = build({"fsdp": 2, "tp": 2}), build({"fsdp": 4})
    first[0].load_state_dict(reference.state_dict())
    update(compiled(first[0]), *first)
    with shared_folder() as folder:
        dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
        state = dict(zip("mo", get_state_dict(*second), strict=True))
        dcp.load(state, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    update(compiled(second[0]), *second)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-3)
    for _ in range(2):
        update(reference, reference, optimizer)
    for got, want in zip(second[0].parameters(), reference.parameters(), strict=True):
        assert_close(got, want)


@on_devices(2)
def test_a_copy_and_a_pickle_keep_the_roles():
    reference = Tower(depth=1)
    model = with_roles(reference, reference.inputs(), {"cp": 2})
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_trains_alike(compiled(loaded), loaded, reference, reference.inputs())
    assert "all_to_all" in kinds()
