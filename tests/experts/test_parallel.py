"""Experts under each role, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.roles.support import check_roles, kept_bytes, kinds, mesh_of, share_held, with_roles
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    assert_trains_alike,
    compiled,
    last_report,
    observed,
    products,
    train_step,
)
from tests.support.pool import extended, on_devices, on_ranks
from tpcompile.testing.families import batch_for

from .support import IN_THE_OP, Mixture, mixture_model


def tokens(*shape):
    return {"x": torch.randn(*shape, 16, requires_grad=True)}


def causes():
    return [c.cause for c in last_report().collectives]


def dispatches(reference, inputs, sizes, axes, **how):
    model, run = check_roles(reference, inputs, sizes, expert_parallel=axes, **how)
    assert any("tokens go to the experts" in cause for cause in causes())
    assert not last_report().moved_weights
    return model, run


@pytest.mark.quick
@pytest.mark.parametrize("favourites", [(), (0, 1), extended((4, 5))], ids=str)
@on_devices(2)
def test_tokens_go_to_their_experts(favourites):
    inputs = tokens(3, 5)
    model, run = dispatches(Mixture(favourites=favourites), inputs, {"dp": 2}, "dp")
    assert model.down.to_local().shape == (3, 16, 24)
    assert observed(lambda: train_step(run, inputs))["all_to_all"] == 9


@pytest.mark.parametrize("transport", ["peer", extended("process_group")])
@on_ranks(2)
def test_under_inductor(transport):
    reference = Mixture(experts=5, favourites=(1,), shared=True)
    options = {"codegen": "inductor", "transport": transport}
    model, run = dispatches(reference, tokens(4, 5), {"dp": 2}, "dp", options=options)
    assert {c.transport for c in last_report().collectives} == {transport}
    for favourites in ([3, 4], [0, 1]):  # so that each rank in turn gets nothing
        for each in (model, reference):
            each.preference.zero_()[favourites] = 9
        assert_trains_alike(run, model, reference, tokens(4, 5))


@pytest.mark.extended
@pytest.mark.parametrize("experts, batch", [(2, 4), (5, 2), (7, 1)])
@on_devices(3)
def test_ranks_without_experts_or_without_tokens(experts, batch):
    check_roles(Mixture(experts=experts), tokens(batch, 5), {"dp": 3}, expert_parallel="dp")


@pytest.mark.extended
@on_ranks(2)
def test_more_rows_than_peer_memory_holds_at_once():
    reference = Mixture(width=4, favourites=(0, 1))
    dispatches(reference, tokens(2, 150_000), {"dp": 2}, "dp", options={"transport": "peer"}, tolerance=2e-4)


@pytest.mark.parametrize("axis", ["dp", extended("cp")])
@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_devices(2)
def test_padding_goes_to_no_expert(axis, codegen):
    reference = Mixture()
    model = with_roles(reference, tokens(4, 6), {axis: 2}, expert_parallel=axis)
    run = compiled(model, codegen=codegen)
    for shape in [(4, 6), (5, 7), (3, 3)]:
        assert_trains_alike(run, model, reference, tokens(*shape))


@pytest.mark.parametrize("axis", ["dp", extended("fsdp"), extended("cp")])
@on_devices(2)
def test_each_replica_routes_its_own_tokens(axis):
    reference, batch = mixture_model("qwen3_moe", output_router_logits=True), batch_for("qwen3_moe", 4, 12)
    reference.router_aux_loss_coef = 1.0
    batch["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [9], [11], [12]])).long()
    _, run = check_roles(reference, batch, {axis: 2})
    assert "all_to_all" not in kinds() or axis == "cp"
    work = torch.tensor(products(lambda: train_step(run, batch)), device="cpu")
    dist.all_reduce(work)
    assert work <= 1.05 * products(lambda: train_step(reference, batch))


@pytest.mark.parametrize("family", ["gpt_oss", extended("qwen2_moe")])
@pytest.mark.parametrize("axes", ["tp", None])
@on_devices(2)
def test_on_the_tensor_axis_one_sum_follows(family, axes):
    model, _ = check_roles(mixture_model(family), batch_for(family), {"tp": 2}, expert_parallel=axes)
    experts = model.model.layers[0].mlp.experts
    assert (experts.down_proj.to_local().shape[0] < experts.down_proj.shape[0]) == (axes == "tp")
    assert sum("mlp" in c.cause and c.phase == "forward" for c in last_report().collectives) == 1
    assert "all_to_all" not in kinds() and not last_report().moved_weights


@pytest.mark.parametrize(
    "sizes, axes",
    [
        ({"fsdp": 2, "tp": 2}, "fsdp"),
        *(
            extended(*case)
            for case in [
                ({"dp": 2, "tp": 2}, ("dp", "tp")),
                ({"dp": 2, "cp": 2}, ("dp", "cp")),
                ({"dp": 2, "cp": 2}, "cp"),
                ({"dp": 2, "fsdp": 2}, "dp"),
            ]
        ),
    ],
    ids=str,
)
@on_devices(4)
def test_on_a_grid(sizes, axes):
    reference, batch = mixture_model("gpt_oss", num_local_experts=6), batch_for("gpt_oss", 4, 8)
    dispatches(reference, batch, sizes, axes, sequence_parallel="tp" in sizes)


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_devices(2)
def test_in_parts_one_travels_while_the_other_runs(codegen):
    inputs, options = tokens(4, 5), {"overlap": "always", "codegen": codegen}
    _, run = dispatches(Mixture(), inputs, {"dp": 2}, "dp", options=options)
    assert in_flight_during(IN_THE_OP, lambda: run(**inputs))[:2] == [True, True]


@on_ranks(2)
def test_the_shared_expert_runs_while_tokens_travel():
    inputs = tokens(4, 5)
    _, run = dispatches(Mixture(shared=True), inputs, {"dp": 2}, "dp")
    assert sum(in_flight_during("aten::addmm", lambda: run(**inputs))) == 2


def in_flight_during(name, step):
    """For each call of the op, whether an all-to-all has been started and not waited for."""
    with torch.profiler.profile() as profile:
        step()
    found, pending = [], 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        pending += (event.name == "c10d::alltoall_base_") - (
            event.name.endswith("::wait_tensor") and pending > 0
        )
        found += [pending > 0] * (event.name == name)
    return found


class Checkpointed(Mixture):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_devices(2)
def test_in_a_checkpoint(codegen):
    kept = []
    for kind in (Mixture, Checkpointed):
        inputs = tokens(4, 32)
        model, run = dispatches(kind(width=64), inputs, {"dp": 2}, "dp", options={"codegen": codegen})
        kept.append(kept_bytes(lambda: run(**inputs), model))  # noqa: B023
    assert kept[1] < kept[0] / 3


@on_devices(2)
def test_backward_keeps_no_copy_of_the_tokens():
    inputs = tokens(4, 64)
    model, run = dispatches(Mixture(experts=4, choices=4, width=2), inputs, {"dp": 2}, "dp")
    own = 128 * 16 * 4
    assert kept_bytes(lambda: run(**inputs), model) < 6 * own  # the model spells out 8 copies more


@on_devices(2)
def test_rows_travel_to_experts_that_run_in_one_batched_product():
    model, _ = check_roles(Mixture("all_on_all"), tokens(4, 5), {"dp": 2}, expert_parallel="dp")
    assert model.down.to_local().shape[0] == 3 and not last_report().moved_weights


@on_devices(2)
def test_experts_that_are_not_recognised_are_right_and_their_cost_is_named():
    reference, inputs = Mixture("normalised"), tokens(4, 5)
    model = with_roles(reference, inputs, {"dp": 2}, expert_parallel="dp")
    assert_trains_alike(compiled(model), model, reference, inputs)
    report = last_report()
    assert len(report.moved_weights) == 2 and len(report.repeated_work) == 2
    assert "moved weights" in str(report) and "2 ranks along dp" in report.repeated_work[0].reason


@pytest.mark.parametrize("axis", ["tp", "dp"])
@on_devices(2)
def test_hugging_faces_styles_split_by_expert(axis):
    reference, batch = mixture_model("qwen3_moe"), batch_for("qwen3_moe", 4)
    roles = {"data_parallel": "dp"} if axis == "dp" else {}
    model = tpcompile.parallelize(copy.deepcopy(reference), mesh_of(**{axis: 2}), reference.ep_plan, **roles)
    assert share_held(model.model.layers[0].mlp.experts) == 0.5
    assert_close(train_step(compiled(model), batch), train_step(reference, batch))
    assert_gradients_close(model, reference)
    assert ("all_to_all" in kinds()) == (axis == "dp") and not last_report().moved_weights


@on_devices(2)
def test_the_role_finds_the_experts_or_says_how():
    mesh, roles = mesh_of(dp=2), dict(data_parallel="dp", expert_parallel="dp")
    model = tpcompile.parallelize(mixture_model("qwen3_moe"), mesh, **roles)
    assert share_held(model.model.layers[0].mlp.experts) == 0.5
    plan = tpcompile.infer_plan(Mixture(), mesh, example_inputs=tokens(2, 3), **roles)
    assert [key for key, spec in plan.items() if "dp" in spec] == ["gate", "up", "down"]
    with pytest.raises(tpcompile.ShardingError, match="example_inputs"):
        tpcompile.parallelize(Mixture(), mesh, **roles)
    with pytest.raises(tpcompile.ShardingError, match="finds no experts"):
        tpcompile.parallelize(torch.nn.Linear(4, 4), mesh, example_inputs=torch.ones(2, 4), **roles)


@pytest.mark.extended
@pytest.mark.parametrize("axis", ["tp", "dp"])
@on_devices(2)
def test_generation(axis):
    reference, ids = mixture_model("qwen3_moe", use_cache=True), batch_for("qwen3_moe", 2, 5)["input_ids"]
    model = with_roles(reference, {"input_ids": ids}, {axis: 2}, expert_parallel=axis)
    model.forward = compiled(model.forward)
    settings = dict(max_new_tokens=4, do_sample=False)
    assert torch.equal(model.generate(ids, **settings), reference.generate(ids, **settings))
