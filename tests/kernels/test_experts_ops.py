"""The experts' ops: schemas, fakes, guards and domains."""

from dataclasses import asdict

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.flop_counter import FlopCounterMode

from tpcompile_kernels import experts
from tpcompile_kernels.experts.workloads import ExpertsWorkload
from tpcompile_kernels.runtime import H100
from tpcompile_kernels.runtime.offline import Collector
from tpcompile_kernels.tuning.choices import on_meta

from .experts_support import GPT_OSS, Layer
from .support import (
    assert_equals_reference_and_repeats,
    assert_passes_opcheck,
    assert_refuses_wrong_shapes,
    plain_results,
)

OPS = ["experts_forward", "experts_backward", "experts_outer"]


def arguments_of(name, layer=None):
    layer = layer or Layer((4, 0, 6), activation=GPT_OSS)
    hidden = torch.randn(layer.order.shape[0], layer.b_in.shape[1]).to(layer.x)
    if name == "experts_outer":
        return layer.outer_arguments(hidden, True)
    return layer.forward_arguments() if name == "experts_forward" else layer.backward_arguments(hidden)


@pytest.mark.extended
@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    assert_passes_opcheck(getattr(experts, name), arguments_of(name))


@pytest.mark.quick
@pytest.mark.parametrize("name", OPS)
def test_op_equals_its_reference_and_repeats_its_bits(name):
    op, reference = getattr(experts, name), getattr(experts, f"{name}_reference")
    assert_equals_reference_and_repeats(op, reference, arguments_of(name))


@pytest.mark.quick
@pytest.mark.parametrize("name", OPS)
def test_fake_takes_tokens_and_rows_that_depend_on_data(name):
    layer, sizes = Layer((4, 0, 6)), ShapeEnv()
    with FakeTensorMode(shape_env=sizes) as mode:
        tokens, rows = (sizes.create_unbacked_symint() for _ in range(2))
        torch._check(tokens >= 0)
        torch._check(rows >= 0)
        lengths = {"x": tokens, "grad_y": tokens, "scores": tokens, "order": rows}
        for key, x in vars(layer).items():
            if torch.is_tensor(x):
                shape = (lengths.get(key, x.shape[0]), *x.shape[1:])
                setattr(layer, key, torch.empty(shape, dtype=x.dtype))
        first, *_ = torch.utils._pytree.tree_leaves(getattr(experts, name)(*arguments_of(name, layer)))
    assert mode.is_our_fake(first) and not sizes.guards
    assert str(first.shape[0]) == str(3 if name == "experts_outer" else tokens)


@pytest.mark.parametrize("name", OPS[:2])
def test_op_refuses_wrong_shapes(name):
    arguments = arguments_of(name)
    if name == "experts_forward":  # to which a shorter `order` is just fewer rows
        order = arguments[2]
        op = lambda *others: experts.experts_forward(*others[:2], order, *others[2:])  # noqa: E731
        assert_refuses_wrong_shapes(op, arguments[:2] + arguments[3:], name)
    else:
        assert_refuses_wrong_shapes(experts.experts_backward, arguments, name)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"order": torch.arange(10)}, "order is torch.int64"),
        ({"scores": torch.ones(5, 2).double()}, "float64 is not"),
        ({"x": torch.ones(5, 16).half()}, "x is torch.float16"),
        ({"w_in": torch.ones(3, 0, 16), "w_out": torch.ones(3, 16, 0)}, "a width of 0"),
        ({"formula": ("thirds", *GPT_OSS)}, "the packing 'thirds'"),
        ({"formula": ("halves", *GPT_OSS._replace(function="tanh"))}, "the activation 'tanh'"),
        ({"formula": ("halves", *GPT_OSS._replace(limit=-1.0))}, "must be positive"),
    ],
)
def test_op_names_what_it_cannot_take(changes, reason):
    layer = Layer((4, 0, 6))
    vars(layer).update(changes)
    with pytest.raises(ValueError, match=reason):
        experts.experts_forward(*layer.forward_arguments())


def test_outer_refuses_rows_that_are_not_those_of_the_order():
    rows, *others = arguments_of("experts_outer")
    with pytest.raises(ValueError, match="order has shape"):
        experts.experts_outer(rows[1:], *others)


@pytest.mark.parametrize("training", [True, False])
def test_the_workload_counts_its_flops(training):
    sizes = {"tokens": 5, "choices": 2, "experts": 3, "width": 8, "hidden": 4}
    workload = ExpertsWorkload(dtype="float32", training=training, **sizes)
    inputs = workload.inputs(torch.device("cpu"))
    with FlopCounterMode(display=False) as counter:
        plain_results(workload, inputs, [torch.ones(5, 8)])
    assert counter.get_total_flops() == workload.flops
    assert workload.moved_bytes and vars(workload) == asdict(workload)  # no tensor is sent to the worker


def test_another_number_of_tokens_needs_no_other_binary():
    def binaries(tokens):
        runner = Collector(H100)
        on_meta(ExpertsWorkload(training=True, tokens=tokens, choices=1, experts=2, width=64, hidden=64))(
            runner
        )
        return [launch.key for launch in runner.launches]

    assert binaries(255) == binaries(256)
