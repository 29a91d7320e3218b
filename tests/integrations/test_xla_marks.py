"""`torch.ops.tpcompile.dynamo_mark_sharding`."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.support.checks import assert_close, check_function, compiled, last_report, planned, tp_mesh
from tests.support.pool import on_ranks
from tpcompile import ShardingError

xla_mark = torch.ops.tpcompile.dynamo_mark_sharding
NAMES = "('data', 'model')"


def check(function, *inputs, **options):
    """`function(mark, *inputs)` has the same values and gradients with the op as without."""
    run = compiled(functools.partial(function, xla_mark), **options)
    return check_function(function, *inputs, run=run)


def shapes_of(op, step):
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    return [event.input_shapes[0] for event in profile.events() if event.name == op]


@pytest.mark.quick
@pytest.mark.parametrize("ids", [[0, 1], [1, 0]], ids=str)
@on_ranks(2)
def test_the_first_device_gets_the_first_rows_and_their_gradient(ids):
    def function(mark, x):
        mark(h := x * 2, ids, [1, 2], NAMES, "('model', 'data')")
        return h.sin().sum(0)

    x = torch.randn(5, 3, requires_grad=True)
    run, mine = check(function, x.detach()), [[3, 3], [2, 3]][ids.index(dist.get_rank())]
    assert shapes_of("aten::sin", lambda: run(x)) == [mine]
    assert planned() == {("forward", "all_reduce"): 1, ("backward", "all_gather"): 1}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.extended)])
@on_ranks(2)
def test_two_orders_in_one_graph(dynamic):
    def function(mark, x):
        x = mark(x, [0, 1], [2], "None", "(0, None)").sin()
        return mark(x, [1, 0], [2], "('x')", "['x', None]").cumsum(1)

    check(function, torch.randn(5, 3), dynamic=dynamic)
    assert planned()["forward", "all_to_all"] == 1


@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.extended)])
@on_ranks(4)
def test_groups_are_made_when_the_graph_first_runs(codegen):
    ids = [2, 1, 3, 0] if codegen == "eager" else [3, 1, 0, 2]  # with groups that no mesh of the tests has

    def function(x, w):
        x = xla_mark(x, ids, [2, 2], NAMES, NAMES).sin()
        return (x @ xla_mark(w, ids, [2, 2], NAMES, "('model', None)")).relu()

    def compile_only(module, inputs):
        tpcompile.backend.compile_graph(module, inputs, options={"codegen": codegen})
        return module

    (x, w), rank = (torch.randn(shape, requires_grad=True) for shape in ((5, 7), (7, 4))), dist.get_rank()
    run = compiled(function, codegen=codegen, transport="auto")
    if rank == 0:
        torch.compile(function, backend=compile_only)(x, w)
        assert {each.axis for each in last_report().collectives} == {"data", "model"}
    dist.barrier()  # which rank 0 would miss if it waited for the others
    check_function(lambda mark, x, w: (x.sin() @ w).relu(), x.detach(), w.detach(), run=run)
    if codegen == "eager":
        row, column = divmod(ids.index(rank), 2)
        assert shapes_of("aten::sin", lambda: run(x, w)) == [[(3, 2)[row], (4, 3)[column]]]
    dist.barrier(dist.new_group())  # the ranks still agree on the names of new groups


@on_ranks(2)
def test_in_a_checkpoint_with_keywords_and_changing_ids():
    def function(x, ids):
        def region(x):
            return xla_mark(x.sin(), ids, [2], axis_names="('x',)", partition_spec="('x',)").exp().sum()

        return checkpoint(region, x, use_reentrant=False)

    run, x = compiled(function), torch.randn(3, requires_grad=True)
    for ids in ([0, 1], [1, 0]):
        assert_close(torch.autograd.grad(run(x, ids), x)[0], x.sin().exp() * x.cos())
        assert shapes_of("aten::exp", functools.partial(run, x, ids)) == [[2 - ids.index(dist.get_rank())]]


@on_ranks(2)
def test_uncompiled_it_records_the_mark():
    model, x = nn.Linear(3, 4), torch.randn(5, 3, requires_grad=True)
    assert xla_mark(model.weight, [0, 1], [1, 2], NAMES, "('model', None)") is model.weight
    assert tpcompile.plan_of(tpcompile.parallelize(model, tp_mesh()))["weight"] == ("tp", None)
    xla_mark(x, [1, 0], [2], "None", "(0, None)").sum().backward()
    assert_close(x.grad, torch.ones(5, 3))
    assert_close(compiled(torch.sum)(x), x.sum())
    assert planned()["forward", "all_reduce"] == 1


@on_ranks(2)
def test_none_replicates():
    def function(mark, x):
        x = mark(x, [0, 1], [2], "None", "(0,)").sin()
        return mark(x, [0, 1], [2], "None", "None").sum()

    check(function, torch.randn(4))
    assert [each.kind for each in last_report().collectives if each.phase == "forward"] == ["all_gather"]


GOOD = {"device_ids": [0, 1], "mesh_shape": [1, 2], "axis_names": NAMES, "partition_spec": NAMES}
MISTAKES = [
    ({"partition_spec": "(data, model)"}, r"""partition_spec .* Write "\('data', 'model'\)"\."""),
    ({"axis_names": "data, 'model'"}, r"""axis_names .* Write "\('data', 'model'\)"\."""),
    ({"partition_spec": "((data, model), none)"}, r"""Write "\(\('data', 'model'\), None\)"\."""),
    ({"partition_spec": "(1 / 0, None)"}, "not a literal"),
    ({"partition_spec": "tuple(['data', None])"}, "not a literal"),
    ({"partition_spec": "(True, None)"}, "not a literal"),
    ({"partition_spec": "('data', "}, "not a literal"),
    ({"partition_spec": ""}, "not a literal"),
    ({"partition_spec": "(" * 400 + ")" * 400}, "not a literal"),
    ({"partition_spec": "-" * 10**6}, "1,000,000 characters"),
    ({"partition_spec": "('modle', None)"}, "Did you mean 'model'"),
    ({"partition_spec": "('data',)"}, "1 entries for a tensor of 2"),
    ({"partition_spec": "('data', 'data')"}, "'data' twice"),
    ({"axis_names": "('data',)"}, "1 names for the 2 axes"),
    ({"axis_names": "('data', 'data')"}, "a quoted name of its own"),
    ({"axis_names": "('data', 1)"}, "a quoted name of its own"),
    ({"mesh_shape": [2, 2]}, "4 places for the 2 device_ids"),
    ({"mesh_shape": [-1, -2]}, "positive size"),
    ({"device_ids": [1, 1]}, "each once"),
]


@pytest.mark.parametrize("change, match", MISTAKES, ids=[match for _, match in MISTAKES])
def test_mistakes_are_named(change, match):
    with pytest.raises(ShardingError, match=match):
        xla_mark(torch.ones(2, 2), **GOOD | change)


@on_ranks(2)
def test_mistakes_in_compiled_code_name_their_line():
    for change, match in (MISTAKES[0], ({"device_ids": [0, 2]}, "there are 2 ranks")):
        with pytest.raises(ShardingError, match=f"{match}.*test_xla_marks.py"):
            compiled(lambda x, given: xla_mark(x + 1, **given))(torch.ones(2, 2), GOOD | change)


def test_with_no_process_group_it_runs_uncompiled_and_refuses_to_shard():
    x = torch.ones(2, 2)
    assert xla_mark(x, **GOOD) is x
    with pytest.raises(ShardingError, match="init_process_group"):
        compiled(lambda x: xla_mark(x + 1, **GOOD))(x)
