"""PyTorch's own checkpoints and state dicts, between meshes and one process."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

import tpcompile
from tests.support.checks import assert_close, compiled, sharded_copy, tp_mesh, whole
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_ranks
from tests.support.state import assert_same_values, five_rows, losses, mesh_of, on_meta, one_layer, with_fsdp
from tpcompile.testing.families import batch_for


class Trainer:
    """`layout` is "one" for a model that tpcompile never sees."""

    def __init__(self, family, layout, plan, compile_it=False):
        self.model, self.alone = one_layer(family, intermediate_size=75), layout == "one"
        if not self.alone:
            tpcompile.parallelize(self.model, mesh_of(layout), plan)
        if layout == "2x2":
            with_fsdp(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.run = compiled(self.model) if compile_it else self.model

    def state(self, api):
        if api == "get_state_dict":
            model, optimizer = states.get_state_dict(self.run, self.optimizer)
            return {"model": model, "optimizer": optimizer}
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def resume(self, folder, api, batch):
        if api == "state_dict":
            losses(self.run, self.optimizer, batch, steps=1)  # a new optimizer has no tensors to load into
        dcp.load(state := self.state(api), checkpoint_id=folder, no_dist=self.alone)
        if api == "get_state_dict":
            model, optimizer = state["model"], state["optimizer"]
            states.set_state_dict(
                self.run, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
            )
        else:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])


@pytest.mark.parametrize(
    "family, api, compile_on",
    [
        ("phi3", "get_state_dict", ()),
        extended("phi3", "state_dict", ()),
        extended("gpt2", "get_state_dict", ("tp2",)),
    ],
)
@on_ranks(4)
def test_training_resumes_on_another_mesh(family, api, compile_on, tmp_path):
    batch, layouts = batch_for(family), ["tp4", "2x2", "tp2", "one", "2x2", "tp4"]
    plan = tpcompile.infer_plan(one_layer(family, intermediate_size=75), tp_mesh(), example_inputs=batch)
    torch.manual_seed(0)
    reference = Trainer(family, "one", None)
    for stage, layout in enumerate(layouts):
        torch.manual_seed(stage)
        trainer = Trainer(family, layout, plan, layout in compile_on)
        if stage:
            trainer.resume(tmp_path / str(stage - 1), api, batch)
        got, want = (losses(each.run, each.optimizer, batch) for each in (trainer, reference))
        assert_close(got, want, f"the losses on {layout}")
        dcp.save(trainer.state(api), checkpoint_id=tmp_path / str(stage))
        assert b"tpcompile." not in (tmp_path / str(stage) / ".metadata").read_bytes()


@pytest.mark.parametrize("layout", ["tp4", "2x2"])
@on_ranks(4)
def test_full_state_dicts_go_in_and_out(layout):
    reference, model = five_rows("one"), five_rows(layout)
    state = reference.state_dict()
    model.load_state_dict(state)
    assert_same_values(model, reference)
    assert all(type(t) is torch.Tensor for t in state.values())
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.bias"):
        model.load_state_dict(state | {"0.bias": torch.zeros(2)})

    full = states.StateDictOptions(full_state_dict=True)
    torch.testing.assert_close(states.get_model_state_dict(model, options=full), state, rtol=0, atol=0)
    reference, model = Tower(depth=1), sharded_copy(Tower(depth=1), PLAN, mesh_of(layout))
    model = with_fsdp(model) if layout == "2x2" else model
    states.set_model_state_dict(model, reference.state_dict(), options=full)
    assert_same_values(model, reference)


@on_ranks(2)
def test_a_full_state_dict_is_assigned_to_a_meta_model():
    reference, x = Tower(depth=1), torch.randn(1, 3, 64)
    model = tpcompile.parallelize(on_meta(Tower, depth=1), tp_mesh(), PLAN)
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=True)
    assert tpcompile.plan_of(model) == tpcompile.plan_of(sharded_copy(reference, PLAN))
    assert_close(model(x), reference(x))


@on_ranks(4)
def test_torchs_own_safetensors_writer_and_reader(tmp_path):
    model = five_rows("tp4")
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True, enable_consolidation=True)
    dcp.save(model.state_dict(), storage_writer=writer)
    ours, theirs = tpcompile.materialize(five_rows("2x2"), tmp_path), five_rows("tp2")
    dcp.load(theirs.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
    for name, want in model.state_dict().items():
        assert all(torch.equal(whole(m.state_dict()[name]), whole(want)) for m in (ours, theirs)), name
