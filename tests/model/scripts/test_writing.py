"""Writing a split tensor does what it does on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters

from tests.support.checks import QUICK, assert_close, assert_trains_alike, compiled, grid, observed
from tests.support.pool import extended, on_ranks
from tests.support.state import one_layer

from .support import Mlp, assert_same_weights, loss_of, pair, refused, refused_alone


def swap_and_restore(w):
    backup, w.data = w.data, torch.zeros(w.shape)
    w.data = backup + w.data.sum() + 1


def write_through_an_old_view(w):
    row, flat = w.data[1], w.data.view(-1)
    w.data.mul_(2)
    row += 1
    flat[::3] -= row.sum()


def mean_of_rows(w):
    w.data[-2:] = w.data[:-2].mean(0, keepdim=True)


EDITS = [
    swap_and_restore,
    write_through_an_old_view,
    mean_of_rows,
    lambda w: w.data.copy_(torch.arange(w.numel()).view(w.shape)),
    lambda w: setattr(w, "data", w.data.flip(0)),
    lambda w: w[2].zero_(),
    lambda w: w.__setitem__((..., -1), 3.0),
    lambda w: w.__setitem__(torch.tensor([0, 3]), w[1].clone()),
    lambda w: w.__setitem__(w > 1, 0.5),
    lambda w: w.t().narrow(0, 1, 2).add_(1),
    lambda w: w[None].chunk(1)[0].mul_(torch.linspace(0, 1, w.shape[-1])),
    lambda w: w.clamp_(max=w.abs().mean()),
    lambda w: torch.add(w.detach(), 1, out=w.detach()),
    lambda w: w.index_fill_(0, torch.tensor([1]), 2.0),
    lambda w: nn.functional.relu(w, inplace=True),
    lambda w: [row.add_(i) for i, row in enumerate(w)],
]


@pytest.mark.quick
@pytest.mark.parametrize("with_fsdp", [False, True])
@on_ranks(4)
def test_edits_reach_the_shards_and_the_next_call(with_fsdp):
    model, reference = pair(mesh=grid()["tp"] if with_fsdp else None)
    if with_fsdp:
        fully_shard(model, mesh=grid()["dp"], reshard_after_forward=True)
    model.compile(backend="tpcompile", options=QUICK)
    x = torch.randn(3, 4)
    with torch.no_grad():
        for edit in EDITS:
            for w in (*model.parameters(), *reference.parameters()):
                edit(w)
            assert_same_weights(model, reference)
            assert_close(model(x), reference(x))


@on_ranks(2)
def test_a_row_is_written_without_gathering_the_rest():
    model, _ = pair(lambda: Mlp(5000))
    with torch.profiler.profile(record_shapes=True) as profile:
        model.up.weight.data[4000] = 1.0
    sizes = [
        torch.Size(shape).numel() for e in profile.events() if "c10d::" in e.name for shape in e.input_shapes
    ]
    assert 0 < max(sizes) <= 8


@on_ranks(2)
def test_vectors_gradients_and_types():
    (model, reference), x = pair(), torch.randn(3, 4)
    run = compiled(model)
    run(x)
    for m in (model, reference):
        vector_to_parameters(parameters_to_vector(m.parameters()).detach().flip(0), m.parameters())
        vector_to_parameters(torch.linspace(-1, 1, 8), m.norm.parameters())
        for p in m.parameters():
            p.data = p.data.double()
        m.up.weight.grad = torch.ones(7, 4, dtype=torch.float64)
    assert_trains_alike(run, model, reference, {"x": x.double()})


@on_ranks(2)
def test_writes_that_one_device_refuses():
    model, reference = pair()
    for write in (lambda w: w.add_(1), lambda w: w.copy_(torch.ones(7, 4)), lambda w: w[0].zero_()):
        with pytest.raises(RuntimeError, match=r"in-place|in place"):
            write(model.up.weight)
    with pytest.raises(ValueError, match="read-only"):
        model.up.weight.detach().numpy()[0] = 1
    refused(model.up.weight.data.t_, "Assign the new value")
    assert_same_weights(model, reference)


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_ranks(2)
def test_a_step_between_forward_and_backward_raises(codegen):
    (model, _), x = pair(lambda: nn.Sequential(Mlp())), torch.randn(3, 4)
    run, optimizer = compiled(model, codegen=codegen), torch.optim.AdamW([model[0].down.weight])
    loss_of(run(x)).backward()
    loss = loss_of(run(x))
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
@torch.no_grad()
def test_a_write_on_one_rank_alone_is_named():
    model, reference = pair()
    run, x = compiled(model), torch.ones(2, 4)
    run(x)
    refused_alone(lambda: model.norm.weight.copy_(torch.zeros(4)), "a call of copy_")
    assert_same_weights(model, reference)
    if dist.get_rank() == 0:
        model.up.weight.data.zero_()
    refused(lambda: run(x), "the writes to weights", "is 1 on rank 0, and 0 on rank 1")


@pytest.mark.parametrize("is_tied", [True, False])
@on_ranks(2)
def test_more_tokens(is_tied):
    ids = torch.tensor([[3, 4, 5, 6]])
    model, reference = pair(
        lambda: one_layer("llama", tie_word_embeddings=is_tied), None, example_inputs={"input_ids": ids}
    )
    size, placements = model.config.vocab_size + 3, model.lm_head.weight.placements
    for m, seed in ((model, dist.get_rank()), (reference, 0)):
        torch.manual_seed(seed)
        m.resize_token_embeddings(size, mean_resizing=is_tied)
    assert_same_weights(model, reference)
    assert model.lm_head.weight.placements == placements
    ids[0, 1] = size - 1
    assert_trains_alike(compiled(model), model, reference, {"input_ids": ids, "labels": ids})


def optimizers():
    kinds = [getattr(torch.optim, name) for name in torch.optim.__all__ if name[0].isupper()]
    for kind in kinds:
        if kind.__name__ not in ("Optimizer", "SparseAdam"):
            yield kind, {"max_iter": 3} if kind is torch.optim.LBFGS else {}
        if kind.__name__ not in ("Optimizer", "SparseAdam", "LBFGS", "Muon"):
            yield kind, {"foreach": True}
        if kind.__name__ in ("Adam", "AdamW", "SGD", "Adagrad"):
            yield kind, {"fused": True}


@pytest.mark.quick
@on_ranks(2)
def test_every_optimizer_of_pytorch():
    (model, reference), x = pair(lambda: Mlp().double()), torch.randn(3, 4).double()
    runs, start = (compiled(model), reference), copy.deepcopy(reference.state_dict())
    for kind, options in optimizers():
        for m, run in zip((model, reference), runs, strict=True):
            m.load_state_dict(start)
            optimizer = kind([p for p in m.parameters() if p.ndim == 2 or kind.__name__ != "Muon"], **options)

            def closure(m=m, run=run):
                m.zero_grad()
                (loss := loss_of(run(x))).backward()
                return loss

            for _ in range(2):
                optimizer.step(closure)
        assert_same_weights(model, reference)
        if kind.__name__ in ("AdamW", "SGD"):
            optimizer = kind(model.parameters(), **options)
            assert not observed(optimizer.step)


@pytest.mark.parametrize("backend", ["tpcompile", extended("inductor")])
@on_ranks(2)
def test_a_compiled_optimizer_step_with_clipping(backend):
    (model, reference), x, norms = pair(), torch.randn(3, 4), []
    for m, run in ((model, compiled(model)), (reference, reference)):
        optimizer, row = torch.optim.AdamW(m.parameters()), m.up.weight.data[:2]

        def update(m=m, optimizer=optimizer):
            norm = nn.utils.clip_grad_norm_(m.parameters(), 0.1)
            optimizer.step()
            return norm

        if m is model:
            update = compiled(update, False) if backend == "tpcompile" else torch.compile(update)
        for _ in range(3):
            m.zero_grad()
            loss_of(run(x)).backward()
            norms.append(update().item())
        norms.append(row.sum().item() if backend == "tpcompile" else 0)
        row[0] = 1
    assert norms[:4] == pytest.approx(norms[4:])
    assert_same_weights(model, reference)


@on_ranks(2)
def test_pruning():
    (model, reference), x = pair(), torch.randn(3, 4)
    for m, run in ((model, compiled(model, fullgraph=False)), (reference, reference)):
        prune.l1_unstructured(m.up, "weight", 0.5)
        loss_of(run(x)).backward()
        torch.optim.SGD(m.parameters(), lr=1).step()
        prune.remove(m.up, "weight")
    assert_same_weights(model, reference)
