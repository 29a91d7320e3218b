"""A user's mistake raises ShardingError, says how to fix it, and changes nothing."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, SequenceParallel

import tpcompile
from tests.support.checks import assert_close, compiled, grid, sharded_copy, tp_mesh
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile import ShardingError

pytestmark = pytest.mark.quick


def assert_refused(model, match, *args, **kwargs):
    before = [(type(module), dict(vars(module)), list(module.parameters())) for module in model.modules()]
    with pytest.raises(ShardingError, match=match):
        tpcompile.parallelize(model, tp_mesh(), *args, **kwargs)
    for module, (kind, attributes, parameters) in zip(model.modules(), before, strict=True):
        assert type(module) is kind
        assert vars(module).keys() == attributes.keys()
        assert all(a is b for a, b in zip(module.parameters(), parameters, strict=True))


class Quantized(ColwiseParallel):
    pass


BAD_PLANS = [
    ({"blocks.*.dwon": "rowwise"}, r"dwon.*Did you mean 'blocks\.\*\.down'"),
    ({"blocks.7.up": "colwise"}, r"matches no module.*blocks\.\d\.up"),
    ({"blocks.*.up": "colwsie"}, "colwsie.*Did you mean 'colwise'"),
    ({"blocks.*.up.weight": ("tpp", None)}, "'tpp'.*Did you mean 'tp'"),
    ({"blocks.*.up.weight": (1, None)}, "axis 1"),
    ({"blocks.*.up.weight": ("tp",)}, "1 entries for a tensor of 2"),
    ({"blocks.*.up.weight": ("tp", 0)}, "'tp' twice"),
    ({"blocks.*.up.weight": [Shard(0), Replicate()]}, "2 entries for a mesh of 1"),
    ({"blocks.*.up.weight": [Shard(2)]}, "does not fit"),
    ({"blocks.*.up.weight": [Partial()]}, "cannot be stored"),
    ({"blocks.*.up": 3}, "not a style"),
    ({"blocks.0": "colwise"}, "no weight of their own"),
    ({"blocks.*.up": Quantized()}, "The style Quantized is not supported"),
    ({"blocks.*.up": ColwiseParallel(input_layouts=Partial("max"))}, "ColwiseParallel has the layout"),
    ({"blocks": SequenceParallel()}, "SequenceParallel has layouts for a ModuleList"),
    (
        {"blocks.0": PrepareModuleInput(input_layouts=(None, Shard(0)), desired_input_layouts=(None, None))},
        "layout for input 1, but Block.forward takes only",
    ),
    (
        {
            "blocks.0": PrepareModuleInput(
                input_kwarg_layouts={"xs": Shard(0)}, desired_input_kwarg_layouts={"xs": Replicate()}
            )
        },
        "'xs', which Block.forward lacks. Did you mean 'x'",
    ),
    ({"blocks.0.up.weight": (None, "tp")}, r"contradict.*blocks\.0\.up\.weight.*'blocks\.\*\.up'"),
]


@pytest.mark.parametrize("entries, match", BAD_PLANS, ids=[match for _, match in BAD_PLANS])
@on_ranks(2)
def test_bad_plans(entries, match):
    assert_refused(Tower(), match, PLAN | entries)


@on_ranks(2)
def test_contradictions_through_marks_and_tied_weights():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    assert_refused(model, r"0\.weight = 1\.weight", {"0": "colwise", "1": "colwise"})
    tpcompile.mark_sharding(model[0].weight, tp_mesh(), ("tp", None))
    assert_refused(model, "the mark on", {"1": "rowwise"})
    with pytest.raises(ShardingError, match="marked twice"):
        tpcompile.mark_sharding(model[0].weight, tp_mesh(), (None, "tp"))


@on_ranks(2)
def test_bad_arguments():
    assert_refused(Tower(), "example_inputs")
    assert_refused(Tower(), "must be a dict", "plan.json")
    assert_refused(Tower(), "True or False", PLAN, sequence_parallel="yes")
    assert_refused(sharded_copy(Tower(), PLAN), "DTensor already", PLAN)
    assert_refused(torch.compile(Tower()), "compiled already", PLAN)
    with pytest.raises(ShardingError, match="DeviceMesh"):
        tpcompile.parallelize(Tower(), 2, PLAN)


class Failing(Tower):
    def forward(self, x):
        self.seen = x
        return super().forward(x) if x.sum().item() == x.new_zeros(2).item() else x


@on_ranks(2)
def test_models_that_cannot_be_traced():
    x = torch.randn(1, 2, 64)
    assert_refused(Failing(), "cannot be traced", example_inputs=(x,))
    assert_refused(Tower(), "cannot be traced", example_inputs=(x[..., :5],))
    assert_refused(Tower(), "unexpected keyword argument 'y'", example_inputs={"y": x})
    assert_refused(Tower(), "tuple of the model's arguments", example_inputs=3)


@pytest.mark.parametrize("function", [tpcompile.mark_sharding, tpcompile.shard])
@pytest.mark.parametrize("compile_it", [False, True])
@pytest.mark.parametrize(
    "spec, match", [(("tp",), "1 entries"), (("dp", None), "'dp'"), ("tp", "not a tuple")]
)
@on_ranks(2)
def test_bad_specs(function, compile_it, spec, match):
    mesh = tp_mesh()

    def annotate(x):
        return function(x * 2, mesh, spec)

    with pytest.raises(ShardingError, match=match):
        (compiled(annotate) if compile_it else annotate)(torch.ones(2, 2))


@on_ranks(4)
def test_meshes_that_do_not_form_a_grid():
    a, b = tp_mesh(), grid()
    with pytest.raises(ShardingError, match="do not form a grid"):
        compiled(lambda x: tpcompile.mark_sharding(tpcompile.mark_sharding(x, a, (0,)) * 2, b, (0,)))(
            torch.ones(4)
        )


@pytest.mark.parametrize(
    "options, match",
    [
        ({"kernel": "torch"}, "Did you mean 'kernels'"),
        ({"codegen": "c"}, "'inductor', 'eager'"),
        ({"overlap": 1}, "True"),
        ({"dump": 3}, "path"),
    ],
    ids=str,
)
def test_bad_options(options, match):
    torch.compiler.reset()
    with pytest.raises(ShardingError, match=match):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


def assign_data(weight):
    weight.data = weight * 0


def write_after_a_break(weight):
    torch._dynamo.graph_break()
    weight.zero_()


WRITES = {
    "method": lambda weight: weight.zero_(),
    "view": lambda weight: weight.t()[0].zero_(),
    "data": lambda weight: weight.data.zero_(),
    "out": lambda weight: torch.mul(weight, 0, out=weight),
    "assigned data": assign_data,
    "after a break": write_after_a_break,
}


class Writing(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            WRITES[self.write](self.weight)
        return super().forward(x)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("compile_it", [False, True])
@on_ranks(2)
def test_a_write_to_a_split_weight_is_never_lost(write, compile_it):
    reference = Writing(4, 4)
    reference.write = write
    model = sharded_copy(reference, {"": "colwise"})
    with pytest.raises(ShardingError, match="writes to a split weight"):
        (compiled(model, fullgraph=False) if compile_it else model)(torch.ones(2, 4))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("compile_it", [False, True])
@on_ranks(2)
def test_a_write_to_a_replicated_weight_is_never_lost(write, compile_it):
    reference, x = Writing(4, 4), torch.ones(2, 4)
    reference.write = write
    model = sharded_copy(reference, {"": "replicate"})
    run = compiled(model, fullgraph=False) if compile_it else model
    if write == "assigned data":
        with pytest.raises(ShardingError, match="writes to"):
            run(x)
    else:
        assert_close(run(x), reference(x))
        assert_close(model.weight, reference.weight)
