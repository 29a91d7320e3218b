"""What held a parameter before `parallelize` keeps working, or is named. Other models are left alone."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

import tpcompile
from tests.support.checks import assert_close, assert_trains_alike, compiled, observed, tp_mesh
from tests.support.pool import on_ranks

from .support import PLAN, Mlp, assert_same_weights, loss_of, pair, refused


@pytest.mark.quick
@on_ranks(2)
def test_an_optimizer_that_has_stepped_already_goes_on():
    reference, x = Mlp(), torch.randn(3, 4)
    model = copy.deepcopy(reference)
    for m in (model, reference):
        optimizer, run, held = torch.optim.Adagrad(m.parameters()), m, (m.up.weight,)
        for step in range(4):
            loss_of(run(x)).backward()
            if step == 1 and m is model:
                run = compiled(tpcompile.parallelize(model, tp_mesh(), PLAN))
            nn.utils.clip_grad_norm_(held, 0.01)
            optimizer.step()
            optimizer.zero_grad()
        assert torch.equal(held[0], m.up.weight)
        assert isinstance(
            get_optimizer_state_dict(m, optimizer)["state"]["up.weight"]["sum"], type(m.up.weight.data)
        )
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_tie_to_a_module_outside():
    reference = nn.Sequential(Mlp(), nn.Linear(4, 7, bias=False))
    reference[1].weight = reference[0].up.weight
    model = copy.deepcopy(reference)
    tpcompile.parallelize(model[0], tp_mesh(), PLAN)
    assert_trains_alike(compiled(model), model, reference, {"input": torch.randn(3, 4)})


class Borrowing(Mlp):
    def __init__(self):
        super().__init__()
        self.borrowed = {"nested": [(self.up.weight,)]}

    def forward(self, x):
        (weight,) = self.borrowed["nested"][0]
        return F.linear(super().forward(x), weight) + x @ weight.t() / weight.shape[0]


@pytest.mark.quick
@on_ranks(2)
def test_a_parameter_in_nested_containers():
    (model, reference), inputs = pair(Borrowing), {"x": torch.randn(3, 4)}
    duplicate = copy.deepcopy(model)
    for m, run in ((model, compiled(model)), (duplicate, duplicate)):
        reference.zero_grad()
        assert_trains_alike(run, m, reference, inputs)


@on_ranks(2)
def test_a_buffer_keeps_its_identity():
    model = Mlp()
    model.register_buffer("steps", steps := torch.zeros(2))
    assert tpcompile.parallelize(model, tp_mesh(), PLAN).steps is steps


@on_ranks(2)
def test_shared_memory_is_refused_before_anything_changes():
    def tied_memory(model):
        model.down.weight = nn.Parameter(model.up.weight.t())

    def view(model):
        model.rows = [[model.up.weight.detach()[2:4]]]

    def outsider(model):
        return nn.Parameter(model.up.weight.data)

    for share, name in (
        (tied_memory, "down.weight"),
        (view, "rows"),
        (outsider, "a parameter outside the model"),
    ):
        model = Mlp()
        kept = share(model)
        refused(
            lambda m=model: tpcompile.parallelize(m, tp_mesh(), PLAN),
            f"up.weight shares its memory with {name}",
        )
        assert type(model.up.weight) is nn.Parameter
        tpcompile.parallelize(model.requires_grad_(False), tp_mesh(), PLAN)
        del kept
    model, fused = Mlp(), torch.randn(4, 2)
    model.norm.weight, model.norm.bias = map(nn.Parameter, fused.unbind(1))
    snapshot = model.state_dict()
    assert_close(tpcompile.parallelize(model, tp_mesh(), PLAN).up.weight, snapshot["up.weight"])


@on_ranks(2)
def test_another_model_is_left_to_pytorch():
    compiled(pair()[0])(torch.ones(2, 4)).sum().backward()
    other = fully_shard(Mlp(), mesh=tp_mesh())
    assert type(other.up.weight) is DTensor and "data" not in vars(DTensor)
    assert not observed(lambda: nn.init.normal_(other.up.weight))
    handlers = DTensor._op_dispatcher._custom_op_handlers.values()
    assert not [handler for handler in handlers if handler.__module__.startswith("tpcompile")]
