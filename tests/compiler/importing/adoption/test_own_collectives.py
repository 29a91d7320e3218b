"""Collectives that a model calls itself: those of a hand-written split are taken over, and others stay."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from tests.support.checks import assert_close, compiled, last_report, planned
from tests.support.pool import on_ranks

from .support import assert_report_is_true, transports

CODEGENS = ["eager", pytest.param("inductor", marks=pytest.mark.extended)]


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


def summed(x, reduction="sum"):
    return functional.all_reduce(x, reduction, dist.group.WORLD)


def assert_as_uncompiled(function, *shapes, **options):
    torch.manual_seed(dist.get_rank())
    inputs = [torch.randn(shape) for shape in shapes]
    run = compiled(function, transport="auto", **options)
    for got, want in zip(run(*inputs), function(*inputs), strict=True):
        assert_close(got, want + 0)
    return lambda: run(*inputs)


@pytest.mark.quick
@pytest.mark.parametrize("codegen", CODEGENS)
@on_ranks(2)
def test_a_split_written_with_autograd_functions(codegen):
    def split(x, gate, up, down):
        return x + SumForward.apply((SumBackward.apply(x) @ gate).sin() * (SumBackward.apply(x) @ up) @ down)

    x, gate, up, down = whole = [
        torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8), (8, 7), (8, 7), (7, 8))
    ]
    (want := x + (x @ gate).sin() * (x @ up) @ down).sum().backward()

    def own(tensors):
        x, gate, up, down = (t.detach() for t in tensors)
        return [x, *(t.chunk(2, dim)[dist.get_rank()] for t, dim in ((gate, 1), (up, 1), (down, 0)))]

    shards, run = (
        [t.clone().requires_grad_() for t in own(whole)],
        compiled(split, codegen=codegen, transport="auto"),
    )
    (got := run(*shards)).sum().backward()
    assert_close(got, want)
    for shard, gradient in zip(shards, own(t.grad for t in whole), strict=True):
        assert_close(shard.grad, gradient)
    assert planned() == {("forward", "all_reduce"): 1, ("backward", "all_reduce"): 1}
    assert transports() == {"peer"}
    assert_report_is_true(lambda: run(*shards).sum().backward())


@pytest.mark.parametrize("codegen", CODEGENS)
@on_ranks(2)
def test_only_what_is_one_linear_function_is_merged(codegen):
    def function(a, b, w):
        kept = summed(a @ w * 2)
        return (
            summed(a @ w, "max") + summed(b @ w, "max"),
            summed(a * 3).t() + summed(b * 3),
            summed(a * 4) + summed(b * 4).relu(),
            torch.add(summed(a * 5), summed(b * 5), alpha=2),
            kept + summed(b @ w * 2),
            kept,
            summed(a * 6)[1:] + summed(b * 6)[:-1],
            summed(a * 7).t()[1:] + a[1:] + summed(b * 7).t()[1:],
        )

    assert_report_is_true(assert_as_uncompiled(function, (4, 4), (4, 4), (4, 4), codegen=codegen))
    assert [c.cause.partition(", ")[2] for c in last_report().collectives] == [""] * 12 + [
        "merged from 2 collectives"
    ]


@pytest.mark.parametrize("codegen", CODEGENS)
@on_ranks(2)
def test_other_collectives_keep_their_meaning_and_order(codegen):
    def function(x, w, own):
        world = dist.group.WORLD
        first = functional.all_reduce_coalesced([(own @ own.t() @ own).sum(), x[0]], "sum", world)
        product = summed(x @ w)
        second = functional.all_reduce_coalesced([x[1] * 2], "sum", world)
        sent = functional.broadcast(x.cos(), 1, world)
        swapped = functional.all_to_all_single(x.sin(), None, None, world)
        return *first, product, *second, sent, swapped, summed(x, "avg")

    rows = 3 + 200 * dist.get_rank()  # so that an order chosen by size would differ
    assert_as_uncompiled(function, (4, 6), (6, 6), (rows, 50), codegen=codegen)
    assert [(c.kind, c.transport) for c in last_report().collectives] == [
        ("all_reduce", "peer"),
        *(
            (kind, "process_group")
            for kind in ("all_reduce", "all_reduce", "broadcast", "all_to_all", "all_reduce")
        ),
    ]


@on_ranks(2)
def test_a_sum_of_metrics_may_be_compiled_on_one_rank_only():
    def mean(x):
        return summed(x.mean()) / 2

    run = compiled(mean, transport="auto") if dist.get_rank() else mean
    assert run(torch.full((3,), float(dist.get_rank()))) == 0.5
    assert not dist.get_rank() or transports() == {"process_group"}


@on_ranks(2)
def test_ranks_whose_code_differs_agree_on_the_collectives():
    is_first = dist.get_rank() == 0

    def function(x, w, bias):
        sent = [summed(y if is_first else torch.zeros_like(y)) * 2 for y in (x.sin(), x.cos())]
        return *sent, summed(bias + x @ w if is_first else x @ w)

    assert_as_uncompiled(function, (4, 6), (6, 6), (4, 6))
    assert planned() == {("forward", "all_reduce"): 3} and transports() == {"peer"}
