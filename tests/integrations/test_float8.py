"""Float8 products split as others do, and their operands travel in 8 bits."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    compiled,
    last_report,
    sharded_copy,
    tp_mesh,
)
from tests.support.pool import on_ranks

FP8, TOKENS, WIDTH, HIDDEN = torch.float8_e4m3fn, 32, 64, 96


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


class ScaledLinear(nn.Linear):
    def forward(self, x):
        def quantized(x):
            scale = x.abs().amax(1, keepdim=True) / 448
            return (x / scale).to(FP8), scale

        (x, rows), (weight, columns) = quantized(x), quantized(self.weight)
        return torch._scaled_mm(x, weight.t(), rows, columns.t(), self.bias, out_dtype=torch.float32)


def gathered_bytes(report, *phases):
    return sorted(c.bytes for c in report.collectives if c.kind == "all_gather" and c.phase in phases)


@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.extended)])
@on_ranks(2)
def test_an_inferred_plan_sums_once_beside_the_scales(codegen):
    reference, x = Mlp().requires_grad_(False), torch.randn(TOKENS, WIDTH)
    reference.up.__class__ = reference.down.__class__ = ScaledLinear
    model = sharded_copy(reference, example_inputs=(x,))
    assert_close(compiled(model, codegen=codegen)(x), reference(x))
    large = [each.kind for each in last_report().collectives if each.bytes >= TOKENS * WIDTH]
    assert large == ["all_reduce"] and not last_report().fallbacks


@pytest.mark.parametrize("transport", ["process_group", "peer"])
@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.extended)])
@on_ranks(2)
def test_moves_send_the_bits(transport, codegen):
    def moved(x):
        rows = tpcompile.mark_sharding(x.clone(), mesh, ("tp", None))
        return tpcompile.mark_sharding(rows.clone(), mesh, (None, "tp")).clone()

    mesh, bits = tp_mesh(), torch.arange(256).to(torch.uint8).view(16, 16)
    run = compiled(moved, transport=transport, codegen=codegen)
    assert torch.equal(run(bits.view(FP8)).view(torch.uint8), bits)
    with torch.profiler.profile(record_shapes=True) as profile:
        run(bits.view(FP8))
    sent = [e for e in profile.events() if e.name.startswith(("gloo:", "tpcompile_peer::all_"))]
    assert sent and {e.input_dtypes[0] for e in sent} == {"unsigned char"}


def converted(model, recipe, emulate):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    return convert_to_float8_training(model, config=config)


def check_training(recipe, is_converted_first, emulate, mesh=None, depth=1, **how):
    plain = nn.Sequential(*(Mlp() for _ in range(depth)))
    inputs = {"input": torch.randn(2, TOKENS // 2, WIDTH, requires_grad=True)}
    reference = converted(copy.deepcopy(plain), recipe, emulate)
    model = sharded_copy(reference if is_converted_first else plain, None, mesh, example_inputs=inputs, **how)
    model = model if is_converted_first else converted(model, recipe, emulate)
    assert_trains_alike(compiled(model), model, reference, inputs)
    assert not last_report().fallbacks
    return last_report()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


# A CPU's rowwise product is rounded to 16 bits, and a rank's part of a sum then rounds differently.
RECIPES = [("tensorwise", False), ("rowwise", True), slow("tensorwise", True)]


@pytest.mark.parametrize("is_converted_first", [slow(True), False], ids=["before", "after"])
@pytest.mark.parametrize("recipe, emulate", RECIPES)
@on_ranks(2)
def test_torchao_trains_alike(recipe, emulate, is_converted_first):
    assert not gathered_bytes(check_training(recipe, is_converted_first, emulate), "forward", "backward")


@pytest.mark.parametrize("recipe, emulate", [("tensorwise", False), slow("rowwise", True)])
@on_ranks(2)
def test_tokens_are_gathered_after_their_cast(recipe, emulate):
    report = check_training(recipe, True, emulate, depth=2, sequence_parallel=True)
    large = [size for size in gathered_bytes(report, "forward") if size > 4 * TOKENS]  # not their scales
    assert large == [TOKENS * WIDTH, TOKENS * WIDTH, 4 * TOKENS * WIDTH]  # the last is the output


@pytest.mark.extended
@pytest.mark.parametrize("recipe, emulate", RECIPES)
@on_ranks(2)
def test_weights_are_gathered_after_their_cast(recipe, emulate):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    report = check_training(recipe, False, emulate, mesh=mesh, fully_shard="dp")
    weights = sum(gathered_bytes(report, "forward")) - 4 * TOKENS * WIDTH
    assert 2 * WIDTH * HIDDEN <= weights < 3 * WIDTH * HIDDEN  # with the scales and the biases


class Quantized(nn.Module):
    """Its weight is stored in 8 bits, with a scale for each row."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs).to(FP8), requires_grad=False)
        self.scale = nn.Parameter(torch.rand(outputs, 1) / 8, requires_grad=False)

    def forward(self, x):
        rows = x.new_ones(x.shape[0], 1)
        return torch._scaled_mm(x.to(FP8), self.weight.t(), rows, self.scale.t(), out_dtype=x.dtype)


@on_ranks(2)
def test_stored_weights_split_unaligned_and_serve_any_length():
    reference = nn.Sequential(Quantized(WIDTH, 272), nn.SiLU(), Quantized(272, WIDTH))
    model = sharded_copy(reference, example_inputs=(torch.randn(TOKENS, WIDTH),))
    run = compiled(model, dynamic=True)
    for x in torch.randn(7, WIDTH), torch.randn(10, WIDTH):
        assert_close(run(x), reference(x))
    assert [each.kind for each in last_report().collectives] == ["all_reduce"]
