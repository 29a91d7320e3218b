"""Weights are right across graph breaks, in frames that Dynamo skips, and with no compiler."""

import copy

import pytest
import torch

from tests.support.checks import assert_trains_alike, check_model, sharded_copy, whole
from tests.support.models import PLAN, Checkpointed, Tower
from tests.support.pool import on_ranks


class Broken(Tower):
    def forward(self, x):
        x = self.blocks[0](x)
        weight = self.blocks[1].up.weight
        torch._dynamo.graph_break()
        return self.blocks[1](x) * weight.mean()


@on_ranks(2)
def test_graph_breaks():
    reference = Broken()
    check_model(reference, reference.inputs(), PLAN, {"fullgraph": False})


class Skipped(torch.nn.Linear):
    """Dynamo leaves this frame alone, as it does one that it cannot trace, but looks at all that it calls."""

    @torch.compiler.disable(recursive=False)
    def forward(self, x):
        weight = self.weight
        return x @ weight.T + x @ weight.real + copy.deepcopy(weight.detach())[weight.ndim] / weight.itemsize


@pytest.mark.parametrize("style", ["colwise", "replicate"])
@on_ranks(2)
def test_a_frame_that_dynamo_skips_reads_each_attribute_of_a_weight(style):
    check_model(Skipped(4, 4, bias=False), {"x": torch.randn(3, 4)}, {"": style}, {"fullgraph": False})


class Penalised(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + sum(whole(p).square().sum() for p in self.parameters())


@on_ranks(2)
def test_a_penalty_on_all_weights():
    check_model(Penalised(4, 5), {"x": torch.randn(3, 4)}, {"": "colwise"})


class Recurrent(torch.nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@on_ranks(2)
def test_a_recurrent_layer_runs_on_gathered_weights():
    plan = {"weight_*": ("tp", None)}
    check_model(Recurrent(4, 5), {"x": torch.randn(3, 2, 4)}, plan, {"fullgraph": False})


@pytest.mark.parametrize("model_type", [Tower, Checkpointed])
@on_ranks(2)
def test_uncompiled_code_is_right_too(model_type):
    reference = model_type(hidden=33)
    model = sharded_copy(reference, PLAN)
    assert_trains_alike(model, model, reference, reference.inputs())
