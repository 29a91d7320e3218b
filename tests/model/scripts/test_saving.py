"""A save gives a file of full tensors, a file for each rank, or a refusal at once."""

import copy
import io
import pickle
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import tpcompile
from tests.support.checks import compiled, grid, observed
from tests.support.pool import on_ranks
from tests.support.state import one_layer
from tpcompile.runtime import boundary

from .support import (
    Mlp,
    assert_same_weights,
    from_all_ranks,
    loss_of,
    pair,
    refused,
    refused_alone,
    shared_folder,
)


def trained(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.1, **options)
    run = compiled(model) if isinstance(model.up.weight, DTensor) else model
    loss_of(run(torch.linspace(-1, 1, 12).view(3, 4) ** 3)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


@on_ranks(2)
def test_a_save_on_one_rank_alone_is_refused():
    model, _ = pair()
    optimizer = trained(model)
    with shared_folder() as folder:
        refused_alone(lambda: torch.save(optimizer.state_dict(), folder / "a"), "a save of", "on every rank")
        refused_alone(lambda: pickle.dumps(model), "a save of", rank=1)
        llama, _ = pair(lambda: one_layer("llama"), None)
        refused_alone(lambda: llama.save_pretrained(folder / "llama"), "Before save_pretrained")
        assert not (folder / "llama").exists()
        if dist.get_rank() == 0:  # it needs no other rank
            torch.save(model.norm.state_dict(), folder / "norm")
            assert type(torch.load(folder / "norm")["weight"]) is torch.Tensor


@on_ranks(2)
@mock.patch.object(boundary, "SAVE_SECONDS", 0.2)
def test_the_first_rank_waits_only_so_long_for_busy_peers():
    model, _ = pair()
    if dist.get_rank():
        time.sleep(1)
    else:
        refused(lambda: torch.save(model.state_dict(), io.BytesIO()), "waited for rank 1 for 0.2 s")
    dist.barrier()
    time.sleep(0.5 * (dist.get_rank() == 0))
    torch.save(model.state_dict(), io.BytesIO())


@pytest.mark.quick
@pytest.mark.parametrize("files", ["one", "one each"])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_ranks(2)
def test_training_resumes_from_torch_save(files, kind):
    model, reference = pair()
    optimizer, wanted = trained(model, **{kind: True}), trained(reference)
    with shared_folder() as folder:
        path = folder / str(dist.get_rank() if files == "one each" else "all")
        torch.save([model.state_dict(), optimizer.state_dict()], path)
        dist.barrier()
        weights, moments = torch.load(path)
        assert (b"tpcompile\n_load_shard" if files == "one each" else b"_rebuild_tensor") in path.read_bytes()
    assert type(weights["up.weight"]) is (type(model.up.weight) if files == "one each" else torch.Tensor)
    model, _ = pair()
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    for _ in range(2):
        trained(model, optimizer), trained(reference, wanted)
    assert_same_weights(model, reference, 1e-4)
    for p, state in optimizer.state.items():
        assert type(state["exp_avg"]) is type(p) and state["exp_avg"].placements == p.placements


@on_ranks(2)
def test_only_torchs_own_save_writes_shards_whatever_a_caller_is_called():
    def save(obj, f):
        f.write_bytes(pickle.dumps(obj))

    def write(obj, f):
        torch.save(obj, f)

    model, _ = pair()
    with shared_folder() as folder:
        for function, has_shards in ((save, False), (write, True)):
            (path := folder / str(dist.get_rank())).touch()
            function(model.state_dict(), path)
            assert (b"_load_shard" in path.read_bytes()) == has_shards


@on_ranks(2)
def test_a_shard_never_loads_into_another_rank():
    model, reference = pair(lambda: Mlp(8))
    optimizer = trained(copy.deepcopy(model))
    with shared_folder() as folder:
        torch.save([model.state_dict(), optimizer.state_dict()], folder / str(dist.get_rank()))
        dist.barrier()
        weights, moments = torch.load(folder / str(1 - dist.get_rank()))
    weights["norm.weight"] += 1
    words = f"is the shard that rank {1 - dist.get_rank()} saved"
    refused(lambda: model.load_state_dict(weights), "up.weight " + words)
    refused(lambda: model.up.weight.data.copy_(weights["up.weight"]), words)
    assert_same_weights(model, reference)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(moments)
    refused(lambda: trained(model, optimizer), words)


@on_ranks(2)
def test_copies_send_nothing_and_are_their_own():
    (model, reference), copies = pair(), []
    assert not observed(lambda: copies.append(copy.deepcopy(model)))
    trained(copies[0])
    assert_same_weights(model, reference)
    trained(reference)
    assert_same_weights(copies[0], reference, 1e-4)


def split_twice(rows, mesh, seed):
    torch.manual_seed(seed)
    reference = nn.Sequential(nn.Linear(2, rows))
    model = tpcompile.parallelize(copy.deepcopy(reference), mesh["tp"], {"0": "colwise"})
    return fully_shard(model, mesh=mesh["dp"]), reference


def check_uneven_checkpoints(mesh, sizes):
    for rows in sizes:
        (saved, reference), (loaded, _) = split_twice(rows, mesh, 0), split_twice(rows, mesh, 1)
        optimizers = [torch.optim.AdamW(model.parameters()) for model in (saved, loaded)]
        with shared_folder() as folder:
            dcp.save(dict(enumerate(get_state_dict(saved, optimizers[0]))), checkpoint_id=folder)
            dcp.load(state := dict(enumerate(get_state_dict(loaded, optimizers[1]))), checkpoint_id=folder)
            dcp.load(plain := {0: {"0.weight": torch.empty(rows, 2)}}, checkpoint_id=folder)
        set_state_dict(loaded, optimizers[1], model_state_dict=state[0], optim_state_dict=state[1])
        assert torch.equal(plain[0]["0.weight"], reference[0].weight)
        assert_same_weights(loaded, reference, 0)
        loaded, _ = split_twice(rows, mesh, 2)
        loaded.load_state_dict(reference.state_dict())
        assert_same_weights(loaded, reference, 0)


@on_ranks(4)
def test_checkpoints_of_sizes_that_both_axes_split_unevenly():
    check_uneven_checkpoints(grid(), [1, 2, 3, 5, 7, 10])


@pytest.mark.extended
@on_ranks(8)
def test_checkpoints_of_gpt2s_vocabulary_on_four_by_two():
    check_uneven_checkpoints(init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp")), [9, 11, 50257])


@on_ranks(2)
def test_an_asynchronous_save():
    (model, reference), (other, _) = pair(), pair()
    with shared_folder() as folder:
        saving = dcp.async_save(model.state_dict(), checkpoint_id=folder)
        model.up.weight.data.zero_()
        saving.result()
        dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_same_weights(other, reference)


@on_ranks(2)
def test_a_pickled_model_is_split_again_on_any_rank():
    reference = nn.Sequential(Mlp(), Mlp())
    reference[1].up.weight = reference[0].up.weight
    model, _ = pair(lambda: reference)
    loaded = pickle.loads(from_all_ranks(pickle.dumps(model))[0])
    assert (
        tpcompile.plan_of(loaded) == tpcompile.plan_of(model) and loaded[1].up.weight is loaded[0].up.weight
    )
    assert_same_weights(loaded, reference)
