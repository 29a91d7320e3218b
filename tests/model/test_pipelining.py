"""The stages of `torch.distributed.pipelining`, each parallelized and compiled, against one process."""

import functools
import math
import re
import warnings

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F

import tpcompile
from tests.support import ROOT
from tests.support.checks import QUICK, assert_close, assert_gradients_close, sharded_copy
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_ranks

VOCABULARY, MICRO_BATCHES, ROWS, LENGTH = 101, 4, 2, 7


class Part(Tower):
    """One block of a Transformer. The first part also has the embedding, and the last one the head."""

    def __init__(self, is_first, is_last):
        super().__init__(depth=1)
        self.embedding = nn.Embedding(VOCABULARY, self.width) if is_first else nn.Identity()
        if is_last:
            self.norm, self.head = nn.RMSNorm(self.width), nn.Linear(self.width, VOCABULARY, bias=False)

    def forward(self, x):
        return super().forward(self.embedding(x))

    def loss(self, x, labels):
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


@functools.cache
def pipeline_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))


def stage_of(references, index, sequence_parallel, codegen):
    mesh, is_last = pipeline_mesh(), index == len(references) - 1
    plan = PLAN | ({} if index else {"embedding": "rowwise"}) | ({"head": "colwise"} if is_last else {})
    part = sharded_copy(references[index], plan, mesh["tp"], sequence_parallel=sequence_parallel)
    part.compile(backend="tpcompile", fullgraph=True, options=QUICK | {"codegen": codegen})
    group = mesh["pp"].get_group()
    return pipelining.PipelineStage(part, index, len(references), torch.device("cpu"), group=group)


def check_training(name, each=1, sequence_parallel=False, codegen="eager"):
    """Each rank has `each` stages. Returns the collectives that it compiled."""
    count, before = 2 * each, len(tpcompile.reports())
    references = [Part(i == 0, i == count - 1) for i in range(count)]
    mine = range(pipeline_mesh()["pp"].get_local_rank(), count, 2)
    stages = [stage_of(references, i, sequence_parallel, codegen) for i in mine]
    options = QUICK | {"codegen": codegen}
    loss = torch.compile(stages[-1].submod.loss, backend="tpcompile", fullgraph=True, options=options)
    schedule = getattr(pipelining, name)(stages if each > 1 else stages[0], MICRO_BATCHES, loss_fn=loss)
    models = nn.ModuleList(stage.submod for stage in stages), nn.ModuleList(references[i] for i in mine)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (models[0], nn.ModuleList(references))]
    for _ in range(2):
        tokens, labels = torch.randint(VOCABULARY, (2, MICRO_BATCHES * ROWS, LENGTH))
        want, losses = references[-1].loss(nn.Sequential(*references)(tokens), labels), []
        want.backward()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*runs uncompiled")
            if stages[0].is_first:
                schedule.step(tokens)
            else:
                schedule.step(target=labels, losses=losses)
                assert_close(torch.stack(losses).mean(), want, "loss")
        assert_gradients_close(*models)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    collectives = [c for report in tpcompile.reports()[before:] for c in report.collectives]
    assert max(c.bytes for c in collectives) < 4 * ROWS * LENGTH * VOCABULARY, "the logits were gathered"
    return collectives


@pytest.mark.parametrize(
    "name, each",
    [
        pytest.param("Schedule1F1B", 1, marks=pytest.mark.quick),
        extended("ScheduleGPipe", 1),
        extended("ScheduleInterleaved1F1B", 2),
        extended("ScheduleInterleavedZeroBubble", 2),
    ],
)
@on_ranks(4)
def test_schedule(name, each):
    assert {c.kind for c in check_training(name, each)} == {"all_reduce"}


@pytest.mark.extended
@on_ranks(4)
def test_sequence_parallelism():
    assert "reduce_scatter" in {c.kind for c in check_training("Schedule1F1B", sequence_parallel=True)}


@pytest.mark.extended
@pytest.mark.parametrize("name, each", [("Schedule1F1B", 1), ("ScheduleInterleavedZeroBubble", 2)])
@on_ranks(4)
def test_inductor(name, each):
    check_training(name, each, codegen="inductor")


@pytest.mark.extended
@on_ranks(4)
def test_the_recipe_in_the_manual():
    (recipe,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide/pipelining.md").read_text(), re.DOTALL)
    tokens = torch.randint(VOCABULARY, (8, 8))
    names = globals() | {"device": torch.device("cpu"), "batches": [(tokens, tokens)] * 20}
    exec(recipe.replace("fullgraph=True", "fullgraph=True, options=QUICK"), names)
    if names["stage"].is_last:
        assert names["part"].head.weight.placements[0].is_shard()
        assert torch.stack(names["losses"]).mean() < math.log(VOCABULARY)
