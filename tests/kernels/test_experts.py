import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pool import extended
from tpcompile_kernels import experts
from tpcompile_kernels.experts import Activation
from tpcompile_kernels.experts.backward import launch_backward
from tpcompile_kernels.experts.forward import launch_forward
from tpcompile_kernels.experts.outer import launch_outer
from tpcompile_kernels.experts.packing import PACKINGS
from tpcompile_kernels.experts.workloads import ExpertsWorkload
from tpcompile_kernels.operands import MAX_ROW_STRIDE

from .experts_support import GPT_OSS, Layer
from .support import (
    PLACES,
    STORAGES,
    TARGETS,
    NthCandidate,
    assert_fused_matches_plain,
    assert_same_bits,
    far_apart,
    runner_at,
)

EXPERTS = ExpertsWorkload(training=True, tokens=37, choices=2, experts=3, width=72, hidden=40, bias=True)
FORMS = {
    "halves": EXPERTS,
    "separate": replace(EXPERTS, separate=True, function="gelu"),
    "interleaved": replace(EXPERTS, packing="interleaved", transposed=True, **GPT_OSS._asdict()),
    "plain": replace(EXPERTS, packing="plain", function="relu_squared", bias=False),
}
# The kernels' logic is the same for all, so the default run takes the CPU's large tiles and any real GPU.
USUAL_PLACES = [place if place in ("cpu", "cuda") else extended(place) for place in PLACES]


def assert_matches_reference(layer, runner):
    """In fp32. Each op gets the reference's inputs, with NaN in the rows that do not count."""

    def check(results, expected, by_row=()):
        for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            counted = slice(layer.total if index in by_row else None)
            torch.testing.assert_close(result[counted], wanted[counted], rtol=1e-4, atol=1e-4)

    _, hidden = expected = experts.experts_forward_reference(*layer.forward_arguments())
    check(launch_forward(runner, *layer.forward_arguments()), expected, by_row=[1])
    hidden[layer.total :] = math.nan
    expected = experts.experts_backward_reference(*layer.backward_arguments(hidden))
    check(launch_backward(runner, *layer.backward_arguments(hidden)), expected, by_row=[2, 3])
    for transposed in (False, True):
        arguments = layer.outer_arguments(hidden, transposed)
        check([launch_outer(runner, *arguments)], [experts.experts_outer_reference(*arguments)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["bfloat16", extended("float16"), extended("float32")])
@pytest.mark.parametrize("place", USUAL_PLACES)
def test_matches_fp64(place, dtype, form):
    assert_fused_matches_plain(replace(FORMS[form], dtype=dtype), runner_at(place))


@pytest.mark.quick
def test_hoppers_tiles_for_a_few_tokens():
    assert_fused_matches_plain(
        replace(FORMS["interleaved"], tokens=12, width=40, hidden=24), runner_at("sm90")
    )


@pytest.mark.parametrize(
    ("place", "rank", "form", "tokens"),
    [
        ("sm80", 1, "separate", 70),
        *(
            extended(place, rank, form, tokens)
            for place, rank in [("sm90", 0), ("sm90", 1), ("sm90", 2), ("sm80", 0), ("sm80", 1)]
            for form, tokens in [("halves", 140), ("interleaved", 140), ("interleaved", 5)]
        ),
    ],
)
def test_every_tile(place, rank, form, tokens):
    sizes = {"width": 264, "hidden": 264} if place == "sm90" else {"width": 136, "hidden": 72}
    workload = replace(FORMS[form], tokens=tokens, experts=2, bias=False, **sizes)
    assert_fused_matches_plain(workload, NthCandidate(TARGETS[place], rank))


@pytest.mark.parametrize(
    "counts",
    [(0, 0, 0, 50, 0), (17, 1, 0, 17, 17), (16, 32), (0, 0), (), extended((1,) * 17)],
    ids=["one takes all", "most tiles", "whole tiles", "no rows", "no experts", "17 experts"],
)
@pytest.mark.parametrize("place", USUAL_PLACES)
def test_any_routing(place, counts):
    assert_matches_reference(Layer(counts, place=place), runner_at(place))


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("counts", [(5, 0, 9), (0, 0)], ids=["some", "none"])
@pytest.mark.parametrize("place", USUAL_PLACES)
def test_other_ranks_slots_add_exactly_zero(place, counts, listed):
    layer = Layer(counts, foreign=20, place=place)
    foreign = layer.order[layer.total :].long()
    layer.scores.view(-1)[foreign] = math.nan
    idle = layer.scores.isnan().all(1)
    layer.x[idle] = layer.grad_y[idle] = math.nan
    layer.order = layer.order if listed else layer.order[: layer.total + 1]
    layer.order[layer.total :] = 2**30
    assert_matches_reference(layer, runner_at(place))
    y, hidden = experts.experts_forward(*layer.forward_arguments())
    grad_x, grad_scores, *_ = experts.experts_backward(*layer.backward_arguments(hidden))
    assert idle.any() and not (y[idle].any() or grad_x[idle].any() or grad_scores.view(-1)[foreign].any())


def test_places_left_by_another_call_do_no_harm():
    class Littering(NthCandidate):
        def launch(self, kernel, programs, **arguments):
            if kernel.__name__ == "experts_product_kernel":
                arguments["places"].copy_(left)
            super().launch(kernel, programs, **arguments)

    layer = Layer((3, 4), foreign=9)
    # Rows of other slots, rows that do not count, and no rows at all.
    for left in (torch.arange(16) % 7, layer.order.argsort(), torch.tensor([-5, 99] * 8)):  # noqa: B007
        assert_matches_reference(layer, Littering(TARGETS["cpu"], 0))


@pytest.mark.parametrize("place", USUAL_PLACES)
def test_an_experts_overflow_stays_with_it(place):
    layer = Layer((3, 4, 5), place=place)
    rows = torch.ones(12, 8, device=layer.x.device)
    rows[3:7] = math.inf
    result = launch_outer(runner_at(place), *layer.outer_arguments(rows, False))
    assert result.isfinite().flatten(1).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "activation",
    [*map(Activation, experts.FUNCTIONS), Activation(limit=0.5), Activation("gelu", 2.0, 0.5, -1.0)],
    ids=str,
)
@pytest.mark.parametrize("packing", ["halves", extended("plain"), extended("interleaved")])
def test_activations(packing, activation):
    assert_matches_reference(Layer((9,), packing=packing, activation=activation), runner_at("cpu"))


@pytest.mark.parametrize("activation", [Activation("relu"), Activation("relu_squared"), GPT_OSS], ids=str)
@pytest.mark.parametrize("column", [0, -1], ids=["gate", "up"])
def test_no_clamp_hides_a_nan(column, activation):
    layer = Layer((2,), activation=activation)
    layer.b_in[0, column] = math.nan
    assert experts.experts_forward(*layer.forward_arguments())[0].isnan().all()


@pytest.mark.extended
@settings(max_examples=25)
@given(
    place=st.sampled_from(PLACES),
    counts=st.lists(st.integers(0, 70), min_size=1, max_size=4),
    foreign=st.integers(0, 9),
    choices=st.integers(1, 5),
    width=st.integers(1, 70),
    out_width=st.integers(1, 70),
    features=st.integers(1, 70),
    packing=st.sampled_from(PACKINGS),
)
def test_any_shape(place, **fields):
    assert_matches_reference(Layer(place=place, **fields), runner_at(place))


@pytest.mark.parametrize("packing", PACKINGS)
def test_sizes_that_no_vector_divides(packing):
    layer = Layer((4, 3), choices=3, width=7, out_width=5, features=3, packing=packing)
    assert_matches_reference(layer, runner_at("cpu"))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("place", USUAL_PLACES)
def test_strides(place, storage):
    layer = Layer((5, 6), place=place)
    for name in ("x", "grad_y", "scores", "w_in", "b_in", "w_out", "b_out"):
        setattr(layer, name, STORAGES[storage](getattr(layer, name)))
    layer.order, layer.offsets = (x.repeat_interleave(2)[::2] for x in (layer.order, layer.offsets))
    assert_matches_reference(layer, runner_at(place))


@pytest.mark.parametrize("place", ["sm80", extended("sm90")])
def test_tokens_and_experts_past_element_2_to_the_31(place):
    layer = Layer((2, 0, 4), foreign=1022)
    layer.order = torch.tensor([0, 1027, 1, 1024, 1025, 1026], dtype=torch.int32)
    layer.x, layer.grad_y = (far_apart(x, 0, MAX_ROW_STRIDE) for x in (layer.x, layer.grad_y))
    layer.w_in, layer.w_out = (far_apart(x, 0, 2**30) for x in (layer.w_in, layer.w_out))
    runner = NthCandidate(TARGETS[place], 0)
    launch = runner.launch

    def launch_in_few_programs(kernel, programs, **arguments):
        if kernel.__name__ == "experts_combine_kernel":
            programs, arguments = 1, arguments | {"ROWS": 1024, "COLUMNS": 16}
        elif kernel.__name__ == "experts_scores_kernel":
            programs, arguments = 1, arguments | {"ROWS": 2048, "COLUMNS": 16}
        launch(kernel, programs, **arguments)

    runner.launch = launch_in_few_programs
    assert_matches_reference(layer, runner)


@pytest.mark.quick
def test_inference_saves_nothing():
    layer = Layer((3, 4))
    expected = (experts.experts_forward(*layer.forward_arguments())[0], layer.x.new_empty(0))
    assert_same_bits(experts.experts_forward(*layer.forward_arguments(save=False)), expected)
