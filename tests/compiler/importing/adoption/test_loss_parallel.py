"""`loss_parallel()` around the loss, whoever sharded the model and whatever part of it is compiled."""

import pytest
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import loss_parallel

import tpcompile
from tests.support.checks import assert_close, compiled, observed, sharded_copy
from tests.support.pool import on_ranks

from .support import Transformer, assert_same_gradients, by_dtensor, loss_of, plain_plan, tokens

SPLIT_LOGITS = {"output_layouts": Shard(-1), "use_local_output": False}


def plan(**head):
    return {name: style for name, style in plain_plan(**head).items() if "layers" not in name}


SHARDERS = {
    "dtensor": lambda model: by_dtensor(model, plan(**SPLIT_LOGITS)),
    "parallelize": lambda model: sharded_copy(model, plan(**SPLIT_LOGITS)),
    "whole_logits": lambda model: sharded_copy(model, plan()),
}
DEFAULT = [("dtensor", "loss"), ("parallelize", "model")]


@pytest.mark.parametrize(
    ("sharder", "compiles"),
    [
        pytest.param(sharder, compiles, marks=() if (sharder, compiles) in DEFAULT else pytest.mark.extended)
        for sharder in SHARDERS
        for compiles in ("model", "loss", "context", "step")
    ],
)
@on_ranks(2)
def test_the_loss_and_its_gradients(sharder, compiles):
    reference, batch = Transformer(depth=0, vocabulary=51), tokens()
    batch[0, 0], before = 50, len(tpcompile.reports())
    targets = batch.masked_fill(batch % 7 == 0, -100)
    model = SHARDERS[sharder](reference)
    forward = compiled(model) if compiles == "model" else model

    def loss():
        return loss_of(forward(batch), targets)

    def loss_in_context():
        with loss_parallel():
            return loss()

    inner = compiled(loss) if compiles == "loss" else loss
    outer = compiled(loss_in_context, fullgraph=False)

    def step():
        with loss_parallel():
            (result := inner()).backward()
        return result

    def step_in_two_contexts():
        result = outer()
        with loss_parallel():
            result.backward()
        return result

    run = {"context": step_in_two_contexts, "step": compiled(step, fullgraph=False)}.get(compiles, step)
    (want := loss_of(reference(batch), targets)).backward()
    assert_close(run(), want)
    assert_same_gradients(model, reference)
    assert len(tpcompile.reports()) > before
    # `output_layouts=Replicate()` is a mark, and so is honoured.
    assert bool(observed(run)["all_gather"]) == (sharder == "whole_logits")
