"""Ranks that disagree all get an error that names the difference, and ranks that agree are left alone."""

import copy
import functools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_same_on_all_ranks,
    compiled,
    grid,
    new_mesh,
    observed,
    tp_mesh,
)
from tests.support.pool import extended, on_ranks
from tpcompile import ShardingError
from tpcompile.compiler import pipeline
from tpcompile.compiler.dynamo.consistency import calls
from tpcompile.runtime.consistency import compare, digest_exchange
from tpcompile.runtime.peer.agreement import Unavailable

PLAN = {"up": "colwise", "down": "rowwise"}
TRANSPORTS = ["process_group", extended("auto")]


class Mlp(nn.Module):
    def __init__(self, hidden=6, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(4, hidden, bias=False), nn.Linear(hidden, 4, bias=False)
        self.dropout, self.activation = nn.Dropout(dropout), F.relu

    def forward(self, x):
        return self.down(self.dropout(self.activation(self.up(x))))


def pair(mesh=None, dropout=0.0, **how):
    reference = Mlp(dropout=dropout)
    return tpcompile.parallelize(copy.deepcopy(reference), mesh or tp_mesh(), PLAN, **how), reference


def pick(*values):
    """The last is for all further ranks."""
    return values[min(dist.get_rank(), len(values) - 1)]


def refused(step, *words, topic=None):
    with pytest.raises(ShardingError) as error:
        step()
    message = str(error.value)
    assert topic is None or error.value.topic == topic
    for word in words:
        assert re.search(word, message), message
    return message


@pytest.mark.quick
@on_ranks(2)
def test_parallelize_names_a_different_plan_or_model_and_changes_nothing():
    def tied():
        model = Mlp(4)
        model.down.weight = model.up.weight
        return model

    swapped = {"up": "rowwise", "down": "rowwise"}
    for model, plan, how, words in (
        (
            Mlp(),
            swapped,
            {},
            "up.weight is split by tp on dim 0 on rank 0, and split by tp on dim 1 on rank 1",
        ),
        (
            Mlp(),
            PLAN,
            {"sequence_parallel": True},
            "sequence_parallel is False on rank 0, and True on rank 1",
        ),
        (Mlp(8), PLAN, {}, r"up.weight is float32\[6, 4\] on rank 0, and float32\[8, 4\] on rank 1"),
        (Mlp().bfloat16(), PLAN, {}, "bfloat16"),
        (Mlp().requires_grad_(False), PLAN, {}, "frozen on rank 1"),
        (Mlp().to("meta"), PLAN, {}, "on meta on rank 1"),
        (tied(), {"up": "colwise"}, {}, "tied to up.weight"),
        (nn.ModuleDict({"up": nn.Linear(4, 6), "down": Mlp().down}), PLAN, {}, "up.bias is absent on rank 0"),
        (Mlp(), {"upp": "colwise"}, {}, "Rank 1 could not parallelize, .*'upp'"),
    ):
        model, plan, how = pick((Mlp(), PLAN, {}), (model, plan, how))
        step = functools.partial(tpcompile.parallelize, model, tp_mesh(), plan, **how)
        assert_same_on_all_ranks(refused(step, words))
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


@pytest.mark.parametrize(
    "name, other",
    [
        ("transport", "auto"),
        ("checks", False),
        extended("checks", "values"),
        extended("overlap", False),
        extended("kernels", "torch"),
        extended("dynamic", True),
    ],
)
@on_ranks(2)
def test_a_different_option_is_named(name, other):
    run = compiled(pair()[0].requires_grad_(False), **pick({}, {name: other}))
    refused(lambda: run(torch.ones(2, 4)), f"the options:\n  {name} is .* on rank 0, and {other!r} on rank 1")


@pytest.mark.extended
@on_ranks(2)
def test_a_different_mode_is_named():
    mesh, mode = tp_mesh(), pick(None, "max-autotune-no-cudagraphs")
    run = torch.compile(
        lambda x: tpcompile.mark_sharding(x, mesh, ("tp",)) + 1, backend="tpcompile", mode=mode
    )
    refused(lambda: run(torch.ones(4)), "mode is 'default' on rank 0, and 'max-autotune")


@pytest.mark.quick
@pytest.mark.parametrize("transport", TRANSPORTS)
@on_ranks(2)
@torch.no_grad()
def test_shapes_that_differ_at_any_step(transport):
    model, reference = pair()
    run, sizes = compiled(model, transport=transport), {0: (2, 6), 1: (3, 4)}

    def step(*shape):
        assert_close(run(x := torch.ones(*shape, 4)), reference(x))

    words = r"args\[0\] is float32\[2, 6, 4\] on rank 0, and float32\[3, 4, 4\] on rank 1"
    step(2, 6)
    # The collectives are equally large. First one rank recompiles alone, and then both have their graphs.
    for _ in range(2):
        assert_same_on_all_ranks(refused(lambda: step(*sizes[dist.get_rank()]), words))
        step(2, 6)  # static on one rank, and dynamic on the other
    step(5, 7)
    refused(lambda: step(5, pick(7, 8)), r"float32\[5, 8, 4\] on rank 1")
    step(5, 9)


@pytest.mark.parametrize("transport", [extended("process_group"), "auto"])
@on_ranks(2)
@torch.no_grad()
def test_lengths_that_are_padded_alike(transport):
    def centred(x):
        return tpcompile.mark_sharding(x, mesh, ("tp", None)).sin().mean(0)

    mesh, run = tp_mesh(), compiled(centred, dynamic=True, transport=transport)
    refused(lambda: run(torch.ones(pick(7, 8), 3)), r"\[7, 3\] on rank 0", r"\[8, 3\] on rank 1")
    assert_close(run(x := torch.randn(7, 3)), x.sin().mean(0))


@on_ranks(2)
@torch.no_grad()
def test_a_branch_on_the_rank():
    def marked(x):
        return tpcompile.mark_sharding(x, mesh, spec).sum()

    mesh, spec, x = tp_mesh(), pick(("tp", None), (None, None)), torch.randn(4, 4)
    words = r"collective 1 is a forward all_reduce over tp of float32\[\] on rank 0 \(.*consistency.py:\d+"
    refused(lambda: compiled(marked)(x), words, "absent on rank 1", topic="the collectives")
    model, _ = pair()
    model.activation = pick(F.relu, F.silu)
    refused(lambda: compiled(model)(x), r"is relu\(%\d\) on rank 0 \(.*consistency.py:\d+\), and silu")


@pytest.mark.extended
@on_ranks(2)
def test_other_modes_and_modules():
    (model, _), x = pair(dropout=0.5), torch.ones(2, 4)
    run = compiled(model)
    model.train(pick(True, False))
    refused(lambda: run(x), "collective 1", r"train\(\) or eval\(\)")
    model.eval()
    with torch.set_grad_enabled(pick(True, False)):
        refused(lambda: run(x), "gradients is on on rank 0, and off on rank 1", "no_grad")
    with torch.autocast("cpu", enabled=pick(True, False)):
        refused(lambda: run(x), "autocast")
    refused(lambda: compiled(lambda y: model(y.float()))(x.to(pick(torch.half, torch.double))), "float64")
    both = nn.ModuleList([model, pair()[0].eval()])
    refused(
        lambda: compiled(lambda y, i: both[i](y))(x, dist.get_rank()), "the parameters:\n  both.0.up.weight"
    )


@pytest.mark.parametrize("transport", TRANSPORTS)
@on_ranks(2)
def test_a_backward_that_is_skipped_or_out_of_order(transport):
    (model, reference), x = pair(), torch.randn(2, 4, requires_grad=True)
    run = compiled(model, transport=transport)
    loss = run(x).sum()
    refused(
        pick(loss.backward, lambda: run(x)), "the backward of call \\d+ on rank 0, and a call of a compiled"
    )
    losses = run(x).sum(), run(2 * x).sum()
    refused(
        pick(*losses).backward, r"the backward of call \d+ on rank 0, and the backward of call \d+ on rank 1"
    )
    run(x).sum().backward()
    reference(x).sum().backward()
    assert_close(model.up.weight.grad, reference.up.weight.grad)
    if transport == "process_group":
        assert observed(lambda: run(x).sum().backward()) == {"all_reduce": 2}


@on_ranks(2)
@torch.no_grad()
def test_a_compile_that_fails_on_one_rank():
    def full_disk(program):
        raise OSError("the disk is full")

    (model, reference), x = pair(), torch.ones(2, 4)
    run = compiled(model)
    failing = [pipeline.on_joint(full_disk) if x.name == "localize" else x for x in pipeline.STAGES]
    with mock.patch.object(pipeline, "STAGES", pick(pipeline.STAGES, failing)):
        refused(lambda: run(x), r"Rank 1 could not compile, .* OSError: the disk is full")
    assert_close(run(x), reference(x))
    refused(lambda: (run if dist.get_rank() else compiled(model, overlp=True))(x), "Rank 0 .*'overlp'")


@on_ranks(2)
@torch.no_grad()
def test_a_rank_may_recompile_alone_dump_and_do_more_with_the_results(tmp_path):
    def logging(x, is_logging):
        y = model(x)
        return y, (y.norm() if is_logging else None)

    (model, reference), x = pair(), torch.ones(2, 4)
    run = compiled(logging, **pick({}, {"dump": tmp_path}))
    for is_logging in (False, pick(True, False)):
        assert_close(run(x, is_logging)[0], reference(x))


@on_ranks(2)
@torch.no_grad()
@torch._inductor.config.patch({"triton.cudagraphs": True})
@mock.patch.object(calls, "_uses_nccl", lambda group: True)
def test_no_rank_may_recompile_alone_where_nccl_is_captured():
    (model, reference), x = pair(), torch.ones(2, 4)
    run = compiled(lambda x, is_logging: (model(x), str(is_logging)))
    for is_logging in (False, True, False):
        assert_close(run(x, is_logging)[0], reference(x))
    refused(lambda: run(x, pick(False, None)), r"the CUDA graphs:\n.* first ran in call \d+ on rank 1")


@pytest.mark.parametrize("transport", [extended("process_group"), "auto"])
@on_ranks(2)
@torch.no_grad()
def test_a_model_that_dtensor_sharded(transport):
    reference = Mlp()
    styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference), new_mesh(), styles)
    run = compiled(model, transport=transport)
    refused(lambda: run(torch.ones(*pick((2, 6), (3, 4)), 4)), r"x is float32\[2, 6, 4\] on rank 0")
    assert_close(run(x := torch.ones(2, 6, 4)), reference(x))


@pytest.mark.extended
@on_ranks(2)
def test_dynamic_dtensor_graphs_and_their_values():
    styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    run = compiled(parallelize_module(Mlp(), tp_mesh(), styles), checks="values")
    for length in (3, 5):
        run(torch.ones(length, 4)).sum().backward()
    refused(lambda: run(torch.ones(pick(6, 7), 4)), r"float32\[7, 4\] on rank 1")
    refused(lambda: run(torch.full((3, 4), pick(1.0, 2.0))), "the values:\n  x is")
    if dist.get_rank():
        torch.compiler.reset()
    run(torch.ones(5, 4)).sum().backward()


@on_ranks(2)
def test_the_debug_level_compares_what_is_replicated():
    model = nn.Sequential(nn.LayerNorm(4, bias=False), nn.Linear(4, 6, bias=False))
    model.register_buffer("scale", torch.ones(6))
    tpcompile.parallelize(model, tp_mesh(), {"1": "colwise"})
    run, x = compiled(lambda x: model(x) * model.scale, checks="values"), torch.ones(2, 4)
    x[0, 0] = pick(torch.nan, -torch.nan)
    y = run(x)
    refused(lambda: y.backward(torch.full((2, 6), pick(1.0, 2.0))), "the gradient of output 0 is")
    for name, t in (("x", x), ("model.scale", model.scale), ("model.0.weight", model[0].weight.to_local())):
        flat = t.detach().view(-1)
        flat[-1] = pick(1.0, 1.0 + 2**-23)
        refused(lambda: run(x), f"the values:\n  {name} is a tensor with the checksum \\w+ on rank 0, and")
        flat[-1] = 1.0
    run(x)


@pytest.mark.extended
@on_ranks(2)
def test_checks_can_be_turned_off():
    model, _ = pair()
    model.activation = pick(F.relu, F.silu)
    run = compiled(model, checks=False)
    run(x := torch.ones(2, 4))
    turn = compare.digest_exchange_of(tp_mesh().get_group().group_name).turn
    run(x).sum().backward()
    assert compare.digest_exchange_of(tp_mesh().get_group().group_name).turn == turn
    refused(lambda: compiled(model)(x), "silu")


@on_ranks(2)
@torch.no_grad()
def test_uncompiled_code_is_checked_too():
    model, _ = pair()
    with pytest.warns(UserWarning, match="runs uncompiled"):
        step = pick(lambda: model.up(torch.ones(4)), lambda: model.down(torch.ones(6)))
        refused(step, r"a gather of float32\[6, 4\] split by tp on dim 0 on rank 0")


@on_ranks(4)
@torch.no_grad()
def test_each_group_of_a_mesh_may_have_its_own_shapes_but_the_whole_mesh_hears():
    def total(x, mesh, spec):
        return tpcompile.mark_sharding(x, mesh, spec).sum()

    run, x = compiled(total), torch.ones(4 + grid()["dp"].get_local_rank(), 2)
    assert run(x, grid()["tp"], ("tp", None)) == x.numel()
    step = functools.partial(run, torch.ones(pick(6, 6, 6, 8), 2), grid(), ("dp", "tp"))
    words = r"\[6, 2\] on rank 2, and float32\[8, 2\] on rank 3"
    assert_same_on_all_ranks(refused(step, words, topic="the inputs"))  # ranks 0 and 1 hear it from others


@on_ranks(2)
@torch.no_grad()
def test_ranks_without_shared_memory_compare_over_gloo():
    with mock.patch.object(digest_exchange, "SharedMemory", side_effect=Unavailable("another host")):
        model, reference = pair(mesh := new_mesh())
    assert isinstance(compare.digest_exchange_of(mesh.get_group().group_name), digest_exchange.GlooExchange)
    run, x = compiled(model, dynamic=True), torch.ones(2, 4)
    refused(lambda: run(torch.ones(pick(2, 3), 4)), r"float32\[3, 4\] on rank 1")
    assert_close(run(x), reference(x))
    assert observed(lambda: run(x)) == {"all_reduce": 1}
