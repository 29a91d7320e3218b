"""Mixtures of experts on real ranks, whose experts run as kernels."""

from unittest import mock

import pytest
from torch.distributed.device_mesh import init_device_mesh

from tests.support.checks import assert_close, assert_gradients_close, compiled, sharded_copy
from tests.support.pool import on_ranks
from tpcompile.compiler.fusion import experts, registry
from tpcompile.testing.families import batch_for, hugging_face

from .support import kernels

_SIZES = {"num_hidden_layers": 1, "num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 24},
}
ROLES = {
    "by width": ("tp", {}),
    "by expert": ("tp", {"expert_parallel": "tp"}),
    "dispatched": ("dp", {"data_parallel": "dp", "expert_parallel": "dp"}),
}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "roles", "how"),
    [
        *((family, roles, "") for family in FAMILIES for roles in ROLES),
        *(("qwen3_moe", "dispatched", how) for how in ("checkpointed", "inductor")),
        ("gpt_oss", "dispatched", "a rank gets no token"),
    ],
)
@on_ranks(2)
def test_loss_and_gradients_are_those_of_one_process(family, roles, how):
    reference, batch = hugging_face(family, "eager", **_SIZES, **FAMILIES[family]), batch_for(family)
    layer = reference.model.layers[0].mlp
    for parameter in layer.experts.parameters():  # biases start at zero
        parameter.data.normal_(std=0.2)
    if how == "a rank gets no token":
        layer.router.bias.data[:2] = 10
    if how == "checkpointed":
        reference.train().gradient_checkpointing_enable()
    axis, given = ROLES[roles]
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    model = sharded_copy(reference, mesh=mesh, example_inputs=batch, **given)
    options = {"codegen": "inductor"} if how == "inductor" else {}
    with mock.patch.object(registry, "FUSIONS", [experts.fuse]):  # the others only take time
        got = compiled(lambda: model(**batch).loss, kernels="triton", **options)()
    want = reference(**batch).loss
    for loss in (got, want):
        loss.backward()
    assert_close(got, want)
    assert_gradients_close(model, reference)
    assert set(kernels()) == {"experts_forward", "experts_backward", "experts_outer"}
