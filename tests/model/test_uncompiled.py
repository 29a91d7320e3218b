"""Weights are right across graph breaks, in frames that Dynamo skips, and with no compiler."""

import copy
import threading
import warnings

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    check_model,
    compiled,
    sharded_copy,
    train_step,
    whole,
)
from tests.support.models import PLAN, Checkpointed, Product, Tower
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


class Noting(torch.nn.Linear):
    """Notes whether its weight reads as a DTensor, in a method with any name and in another thread."""

    def note(self):
        self.seen.append(isinstance(self.weight, DTensor))

    @torch.compiler.disable
    def compute(self, x):
        self.note()
        (thread := threading.Thread(target=self.note)).start()
        thread.join()
        return x @ self.weight.T

    forward = compute


@pytest.mark.parametrize("compile_it", [False, True])
@on_ranks(2)
def test_what_a_weight_reads_as_depends_on_no_functions_name(compile_it):
    def forward():
        return model.weight

    model = sharded_copy(Noting(4, 4), {"": "colwise"})
    model.seen, run = [], compiled(model, fullgraph=False) if compile_it else model
    with pytest.warns(UserWarning, match="Noting runs uncompiled"):
        run(torch.ones(4))
    assert model.seen == [False, True]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run(torch.ones(2, 3))
    assert forward() is next(model.parameters())


class Probing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if hasattr(self, "weight") else x


@on_ranks(2)
def test_dynamos_guards_gather_nothing():
    run, x = compiled(sharded_copy(Probing(4, 4), {"": "colwise"})), torch.ones(2, 4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs uncompiled")
        assert_close(run(x), run(x))


class Parent(torch.nn.Module):
    def __init__(self, child, how):
        super().__init__()
        self.child, self.how = child, how

    def head(self, x):
        return x @ self.child.weight.tanh()

    def forward(self, x):
        if self.how == "function":
            return Product.apply(x, self.child.weight)
        x = self.child(x)
        if self.how == "plain":
            return self.head(x)
        return checkpoint(self.head, x, use_reentrant=self.how == "reentrant")


@pytest.mark.parametrize("how", ["plain", "function", "checkpoint", "reentrant"])
@pytest.mark.parametrize("parallelized", ["child", "parent"])
@on_ranks(2)
def test_a_parent_reads_its_childs_weight(parallelized, how):
    reference = Parent(torch.nn.Linear(5, 5), how)
    if parallelized == "parent":
        model = sharded_copy(reference, {"child": "colwise"})
    else:
        model = Parent(sharded_copy(reference.child, {"": "colwise"}), how)
    x = torch.randn(3, 5)
    for _ in range(2):
        assert_close(*(train_step(each, {"x": x.clone().requires_grad_()}) for each in (model, reference)))
    assert_close(model.child.weight.grad, reference.child.weight.grad)


@pytest.mark.quick
@on_ranks(2)
def test_layers_that_are_compiled_apart_do_not_make_each_other_dynamic():
    layers = torch.nn.Sequential(torch.nn.Embedding(6, 4), torch.nn.Linear(4, 4))
    model, sizes = sharded_copy(layers, {"0": "rowwise", "1": "colwise"}), []

    def backend(module, inputs):
        sizes.append([x for x in inputs if isinstance(x, torch.SymInt)])
        return module

    for layer in model:
        layer.compile(backend=backend, fullgraph=True)
    model(torch.zeros(2, 3, dtype=torch.long))
    assert sizes == [[], []]
