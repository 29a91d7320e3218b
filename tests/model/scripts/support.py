import contextlib
import copy
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import tpcompile
from tests.support.checks import assert_close, tp_mesh

PLAN = {"*up": "colwise", "*down": "rowwise"}


class Mlp(nn.Module):
    def __init__(self, hidden=7, width=4):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def pair(build=Mlp, plan=PLAN, mesh=None, **how):
    """A sharded model and its reference."""
    reference = build()
    return tpcompile.parallelize(copy.deepcopy(reference), mesh or tp_mesh(), plan, **how), reference


def loss_of(y):
    return (y * y.sin()).mean()


def assert_same_weights(model, reference, tolerance=2e-5):
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(got, want, name, tolerance)


def from_all_ranks(x):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, x)
    return found


@contextlib.contextmanager
def shared_folder():
    path = from_all_ranks(tempfile.mkdtemp() if dist.get_rank() == 0 else None)[0]
    yield Path(path)
    dist.barrier()
    shutil.rmtree(path, ignore_errors=True)


def refused(step, *words):
    with pytest.raises(tpcompile.ShardingError) as error:
        step()
    for word in words:
        assert re.search(word, str(error.value)), str(error.value)


def refused_alone(step, *words, rank=0):
    """The other ranks wait in a barrier, as they do in a script."""
    if dist.get_rank() == rank:
        refused(step, *words)
    dist.barrier()
