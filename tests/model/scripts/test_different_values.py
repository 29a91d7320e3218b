"""Ranks that hold different values of one shape are named, under the default options."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import tpcompile
from tests.support.checks import assert_close, assert_gradients_close, compiled, grid, new_mesh, tp_mesh
from tests.support.pool import extended, on_ranks
from tpcompile.runtime.consistency import digest_exchange, fingerprints
from tpcompile.runtime.peer.agreement import Unavailable

from .support import Mlp, assert_same_weights, from_all_ranks, loss_of, pair, refused, refused_alone


@pytest.mark.quick
@pytest.mark.parametrize("rows", [2, 5000])
@on_ranks(2)
@torch.no_grad()
def test_one_bit_or_two_swapped_rows_are_found_at_any_call(rows):
    (model, reference), x = pair(), torch.randn(rows, 4)
    run = compiled(model)
    for row in (0, rows // 2, -1):
        assert_close(run(x), reference(x))
        changed = x.clone()
        changed.view(torch.int32)[row, 1] ^= dist.get_rank()
        refused(lambda y=changed: run(y), r"the values:\n  args\[0\] is", "DistributedSampler")
    order = [1, 0, *range(2, rows)] if dist.get_rank() else list(range(rows))
    refused(lambda: run(x[order]), "the values")
    run(x)
    x[1, 1] = dist.get_rank()  # a buffer that is filled again
    refused(lambda: run(x), "the values")


@on_ranks(2)
@torch.no_grad()
def test_equal_values_may_lie_differently_in_memory():
    (model, reference), x = pair(), torch.randn(5000, 4)
    run = compiled(model)
    for _ in range(3):
        assert_close(run(x if dist.get_rank() else x.t().contiguous().t()), reference(x))


@on_ranks(2)
def test_targets_that_differ_outside_the_graph_are_found_before_any_gradient():
    model, _ = pair()
    loss = (compiled(model)(torch.ones(2, 4)) - dist.get_rank()).square().sum()
    refused(loss.backward, "the gradient of output 0 is")
    assert model.up.weight.grad is None


@on_ranks(2)
@torch.no_grad()
def test_a_layer_that_is_added_later_or_a_buffer_that_drifts():
    model, _ = pair(lambda: nn.Sequential(Mlp()))
    run, x = compiled(model), torch.ones(2, 4)
    run(x)
    torch.manual_seed(dist.get_rank())
    model.append(nn.Linear(4, 4, bias=False))
    refused(lambda: run(x), "1.weight is", "call parallelize again")
    tpcompile.parallelize(model, tp_mesh())
    model.register_buffer("scale", torch.ones(4))
    run = compiled(lambda x: model(x) * model.scale)
    run(x)
    model.scale.data[0] = dist.get_rank()
    refused(lambda: run(x), "model.scale is")


@on_ranks(2)
def test_learning_rates_that_differ():
    model, _ = pair()
    run, x = compiled(model), torch.randn(2, 4)
    loss_of(run(x)).backward()
    torch.optim.SGD(model.parameters(), lr=1 + dist.get_rank()).step()
    refused(lambda: run(x), "norm.weight is")


@on_ranks(2)
def test_uncompiled_models_are_compared_too():
    model, _ = pair()
    refused(lambda: model(torch.full((2, 4), 1.0 + dist.get_rank())), "argument 0 is")
    with pytest.warns(UserWarning, match="runs uncompiled"):
        loss = model.up(torch.full((4,), 1.0 + dist.get_rank())).sum()
    refused(loss.backward, "the gradient of an uncompiled Linear is")


@on_ranks(4)
def test_replicas_may_infer_on_their_own_rows_but_not_train_on_them():
    (model, reference), rows = pair(mesh=grid()), torch.randn(2, 3, 4)
    run, x = compiled(model), rows[grid()["dp"].get_local_rank()]
    for _ in range(1 + grid()["dp"].get_local_rank()):
        assert_close(y := run(x), reference(x))
    refused(loss_of(y).backward, "the values", "own rows as a DTensor")
    loss_of(run(DTensor.from_local(x, grid(), [Shard(0), Replicate()]))).backward()
    loss_of(reference(rows.flatten(0, 1))).backward()
    assert_gradients_close(model, reference)


@pytest.mark.parametrize("rows", [2, 5000])
@on_ranks(2)
@torch.no_grad()
@mock.patch.object(fingerprints, "is_deferred", lambda x: True)
def test_a_device_is_heard_at_the_next_call_and_may_round_differently(rows):
    (model, _), x = pair(mesh=new_mesh()), torch.rand(rows, 4)
    run = compiled(model)
    for _ in range(3):
        run(x * (1 + 1e-3 * dist.get_rank() * torch.randn_like(x)))
    run(x.roll(dist.get_rank(), 0))
    refused(lambda: run(x), r"args\[0\] in the previous call is")
    run(x)
    run(x)


@on_ranks(2)
def test_a_call_on_one_rank_alone_does_not_wait_for_the_timeout():
    (model, reference), x = pair(), torch.ones(2, 4)
    run = compiled(model)
    run(x)
    if dist.get_rank() == 0:
        refused(lambda: run(x), "rank 1, which has gone on to a barrier")
    dist.barrier()
    assert_close(run(x), reference(x))


@pytest.mark.parametrize("transport", ["auto", extended("process_group")])
@on_ranks(2)
@torch.no_grad()
def test_two_threads_are_right_or_named(transport):
    (model, reference), xs = pair(mesh=new_mesh()), torch.randn(2, 3, 4)
    run, outcomes = compiled(model, transport=transport), []
    run(xs[0])

    @torch.no_grad()
    def work(x):
        try:
            for _ in range(300):
                assert_close(run(x), reference(x))
            outcomes.append("right")
        except tpcompile.ShardingError:
            outcomes.append("named")

    threads = [threading.Thread(target=work, args=(x,)) for x in xs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outcomes) == 2 and len({tuple(sorted(x)) for x in from_all_ranks(outcomes)}) == 1
    assert_close(run(xs[1]), reference(xs[1]))


@on_ranks(2)
def test_a_mesh_in_descending_order_is_refused_for_dtensors():
    mesh, model = DeviceMesh("cpu", [1, 0], mesh_dim_names=("tp",)), Mlp()
    refused(lambda: tpcompile.parallelize(model, mesh, {"up": "colwise"}), "ascending order")
    refused(lambda: tpcompile.shard(torch.ones(3), mesh, ("tp",)), "ascending order")
    assert type(model.up.weight) is nn.Parameter


@on_ranks(2)
@torch.no_grad()
def test_ranks_that_nothing_else_connects_compare_through_the_store():
    nothing = mock.Mock(side_effect=Unavailable("no route"))
    with (
        mock.patch.multiple(digest_exchange, SharedMemory=nothing, GlooExchange=nothing),
        pytest.warns(match="the store"),
    ):
        model, reference = pair(mesh=new_mesh())
    run, x = compiled(model), torch.ones(2, 4)
    refused(lambda: run(x * dist.get_rank()), "the values")
    refused_alone(lambda: run(x), "gone on to a barrier")
    assert_close(run(x), reference(x))


@on_ranks(4)
def test_hsdps_replicas_start_from_the_same_weights():
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replica", "shard", "tp"))
    torch.manual_seed(dist.get_rank())
    model = fully_shard(pair(mesh=mesh["tp"])[0], mesh=mesh["replica", "shard"])
    torch.manual_seed(0)
    assert_same_weights(model, Mlp())


@on_ranks(2)
@torch.no_grad()
def test_strides_that_change_between_calls():
    (model, reference), wide = pair(), torch.randn(3, 12)
    run = compiled(model)
    for width in (5, 6, 4, 4, 7):
        x = wide[:, :width].clone()
        x[:, 4:] = dist.get_rank()  # between the rows
        assert_close(run(x[:, :4]), reference(wide[:, :4]))
