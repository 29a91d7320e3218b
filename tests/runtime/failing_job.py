"""One rank of a job that trains for ever, until its last rank raises or gets stuck in its third step.

python -m tests.runtime.failing_job FOLDER TRANSPORT PLACE FAULT
"""

import itertools
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tpcompile

TRANSPORTS = {
    "peer": {"transport": "peer"},
    "process_group": {"transport": "process_group"},
    "kernels": {"transport": "peer", "kernels": "triton"},
}
SHORT_TIMEOUT = 2  # seconds
_faults = {}  # by place


def _pass(place):
    _faults.get(place, lambda: None)()


@torch.library.custom_op("failing_job::trap", mutates_args=())
def trap(x: torch.Tensor, place: str) -> torch.Tensor:
    _pass(place)
    return x.clone()


trap.register_fake(lambda x, place: torch.empty_like(x))
trap.register_autograd(lambda ctx, gradient: (trap(gradient, "backward"), None))


class Model(nn.Module):
    """The trap lies between two all-reduces of one graph, in each direction."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(16, 32, False), nn.ReLU(), nn.Linear(32, 16, False)) for _ in range(2)
        )

    def forward(self, x):
        return self.second(trap(self.first(x), "forward")).square().mean()


def run_rank(rank, ranks, folder, transport, place, fault):
    """The `fault` is "raise", "stick", or "outstay", which is to stick under a short timeout."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.manual_seed(0)
    store = None if "MASTER_ADDR" in os.environ else f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(hours=1), ranks, rank)
    sizes = {"dp": ranks // 2, "tp": 2} if ranks > 2 else {"tp": 2}
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    model = tpcompile.parallelize(Model(), mesh, {"*.0": "colwise", "*.2": "rowwise"})
    options = {"codegen": os.environ.get("CODEGEN", "eager")} | TRANSPORTS[transport]
    compiled = torch.compile(model, backend="tpcompile", fullgraph=True, options=options)

    def strike():
        (folder / "struck").touch()
        if fault == "raise":
            raise ZeroDivisionError("the planted fault")
        time.sleep(3600)

    for step in itertools.count():
        if step == 2:
            _describe_self(folder / f"rank{rank}.json")
            dist.barrier()
            if fault == "outstay":
                dist.distributed_c10d._set_pg_timeout(timedelta(seconds=SHORT_TIMEOUT), mesh.get_group("tp"))
            if rank == ranks - 1:
                _faults[place] = strike
        x = torch.randn(4, 16, requires_grad=True)
        compiled(tpcompile.mark_sharding(x, mesh, ("dp", None)) if ranks > 2 else x).backward()
        _pass("between steps")


def _describe_self(file):
    report = tpcompile.reports()[-1]
    mappings = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    facts = {
        "pid": os.getpid(),
        "session": os.getsid(0),
        "segments": [fields[5] for fields in mappings if fields[1] == "rw-s"],
        "transports": sorted({collective.transport for collective in report.collectives}),
        "kernels": [kernel.name for kernel in report.kernels],
    }
    file.write_text(json.dumps(facts))


if __name__ == "__main__":
    run_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1]), *sys.argv[2:])
