"""One model in several forms: under tpcompile, under DTensor, and as one shard without collectives."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tpcompile
from bench.block.settings import CHECKS, OVERLAPS, Settings
from tpcompile.backend import compile_graph
from tpcompile.tools.demo.model import Block

TUNED, UNTUNED, NO_COMMUNICATION = "tuned DTensor", "untuned DTensor", "no communication"
ADOPTED = "DTensor, tpcompile"
STYLES = dict.fromkeys(("query", "key", "value", "gate", "up"), ColwiseParallel) | dict.fromkeys(
    ("out", "down"), RowwiseParallel
)


class Stack(nn.Module):
    def __init__(self, settings: Settings, parts: int = 1) -> None:
        super().__init__()
        heads, kv_heads, hidden = (n // parts for n in (settings.heads, settings.kv_heads, settings.hidden))
        sizes = (settings.width, heads, kv_heads, settings.width // settings.heads, hidden)
        self.blocks = nn.ModuleList(Block(*sizes) for _ in range(settings.layers))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class Contender(NamedTuple):
    model: nn.Module
    forward: Callable[[Tensor], Tensor]


def contenders(settings: Settings, reference: Stack, mesh: DeviceMesh) -> dict[str, Contender]:
    plan: dict[str, Any] = {f"blocks.*.{name}": style() for name, style in STYLES.items()}
    theirs: dict[str, Any] = {"backend": "inductor" if settings.codegen == "inductor" else "aot_eager"}

    def by_dtensor() -> nn.Module:
        return parallelize_module(copy.deepcopy(reference), mesh, plan)

    found = {}
    for transport, overlap, checks in itertools.product(
        settings.transport, settings.overlap, settings.checks
    ):
        ours = tpcompile.parallelize(
            copy.deepcopy(reference), mesh, plan, sequence_parallel=settings.sequence_parallel
        )
        options: dict[str, Any] = {"kernels": settings.kernels, "codegen": settings.codegen}
        options |= {"transport": transport, "overlap": OVERLAPS[overlap], "checks": CHECKS[checks]}
        models = {"tpcompile": ours} | ({ADOPTED: by_dtensor()} if settings.dtensor else {})
        for name, model in models.items():
            label = f"{name} transport={transport} overlap={overlap}"
            label += f" checks={checks}" * (checks != "true")
            found[label] = _compiled(model, backend=compile_graph, options=options)
    if settings.dtensor:
        found[UNTUNED] = _compiled(by_dtensor(), **theirs)
    found[TUNED] = _compiled(_tuned(by_dtensor(), mesh), **theirs)
    found[NO_COMMUNICATION] = _compiled(
        Stack(settings, mesh.size()).to(next(reference.parameters())), **theirs
    )
    return found


def _compiled(model: nn.Module, **how: Any) -> Contender:
    def forward(x: Tensor) -> Tensor:
        return model(x)

    # Dynamo keeps guards by code object, and a contender should not pay for checking another's.
    forward.__code__ = forward.__code__.replace()
    return Contender(model, torch.compile(forward, fullgraph=True, dynamic=False, **how))


def _tuned(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """With each norm's output made a DTensor once, a layer's backward has two all-reduces and not five."""

    def replicated(module: nn.Module, inputs: Any, output: Tensor) -> DTensor:
        return DTensor.from_local(output, mesh, [Replicate()], run_check=False)

    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.register_forward_hook(replicated)
    return model
