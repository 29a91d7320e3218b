"""What torchrun runs on two hosts of two ranks each. Each checks its results, and notes its transports."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    compiled,
    grid,
    sharded_copy,
    train_step,
)
from tests.support.models import PLAN, Tower


def train_with_the_batch_split_over_the_hosts():
    reference = Tower(depth=1)
    model, x = sharded_copy(reference, PLAN, grid()), reference.inputs()["x"].detach()
    got = train_step(compiled(model, transport="auto"), {"x": tpcompile.shard(x, grid(), ("dp", None, None))})
    assert_close(got, train_step(reference, {"x": x}))
    assert_gradients_close(model, reference)


def sum_over_all_ranks():
    def total(x):
        return torch.ops.tpcompile.dynamo_mark_sharding(x, [0, 1, 2, 3], [4], "('all',)", "('all',)").sum()

    assert compiled(total, transport="auto")(torch.arange(9.0)) == 36


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    torch.manual_seed(0)
    train_with_the_batch_split_over_the_hosts()
    sum_over_all_ranks()
    seen = {
        "transports": sorted({(c.axis, c.transport) for r in tpcompile.reports() for c in r.collectives}),
        "fallbacks": [note.reason for report in tpcompile.reports() for note in report.fallbacks],
    }
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
