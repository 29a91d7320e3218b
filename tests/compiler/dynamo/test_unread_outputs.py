"""A large output that is gathered and never read is named once. One that is read behaves as any tensor."""

import copy
import functools
import gc
import io
import warnings
from unittest import mock

import pytest
import torch

import tpcompile
from tests.support.checks import assert_close, compiled, tp_mesh
from tests.support.pool import on_ranks
from tpcompile.compiler.dynamo import unread_outputs

X, WEIGHT = torch.ones(512, 4), torch.arange(4 * 2048.0).view(4, 2048).sin()


def head(mesh, x):
    logits = x @ tpcompile.mark_sharding(WEIGHT, mesh, (None, "tp"))
    return logits.square().mean(), logits


def warnings_of(use, rows=512):
    run, x = functools.partial(compiled(head), tp_mesh()), X[:rows].clone().requires_grad_()
    with mock.patch.object(unread_outputs, "_warned", set()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            use(*run(x))
        gc.collect()
    assert type(run(x)[1]) is torch.Tensor
    return [str(each.message) for each in caught if "never read" in str(each.message)]


@on_ranks(2)
def test_unread_logits_warn_once_with_the_fix():
    (message,) = warnings_of(lambda loss, logits: loss.backward())
    assert "gathers 4 MiB" in message and "test_unread_outputs.py" in message and ".loss" in message
    assert not warnings_of(lambda loss, logits: None, rows=100)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


READS = {
    "arithmetic": lambda x: x + 0,
    "in a list": lambda x: torch.cat([x]),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "saving": saved_and_loaded,
    "copying": lambda x: copy.deepcopy(x.detach()),
    "compiled code": torch.compile(lambda x: x * 1, backend="aot_eager", fullgraph=True),
    "a compiled call": lambda x: torch.compile(
        torch.clone, backend="tpcompile", options={"codegen": "eager"}
    )(x),
}


@pytest.mark.parametrize("how", READS)
@on_ranks(2)
def test_logits_that_are_read_are_plain_and_right(how):
    def use(loss, logits):
        got = READS[how](logits)
        assert type(got) is torch.Tensor
        assert_close(got, X @ WEIGHT)

    assert not warnings_of(use)


@on_ranks(2)
def test_their_gradient_arrives():
    x = X.clone().requires_grad_()
    functools.partial(compiled(head), tp_mesh())(x)[1].sum().backward()
    assert_close(x.grad, WEIGHT.sum(1).expand(512, 4))
