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
from bench.block.settings import CHECKS, NO_COMMUNICATION, OVERLAPS, TUNED, Settings
from tpcompile.backend import compile_graph
from tpcompile.tools.demo.model import Block

UNTUNED, ADOPTED = "untuned DTensor", "DTensor, tpcompile"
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
    plan, theirs = tensor_plan(), their_backend(settings)

    def by_dtensor() -> nn.Module:
        return parallelize_module(copy.deepcopy(reference), mesh, plan)

    found = {}
    for label, how in our_variants(settings).items():
        ours = tpcompile.parallelize(
            copy.deepcopy(reference), mesh, plan, sequence_parallel=settings.sequence_parallel
        )
        found[f"tpcompile {label}"] = compiled(ours, **how)
        if settings.dtensor:
            found[f"{ADOPTED} {label}"] = compiled(by_dtensor(), **how)
    if settings.dtensor:
        found[UNTUNED] = compiled(by_dtensor(), **theirs)
    found[TUNED] = compiled(_tuned(by_dtensor(), mesh), **theirs)
    found[NO_COMMUNICATION] = compiled(
        Stack(settings, mesh.size()).to(next(reference.parameters())), **theirs
    )
    return found


def tensor_plan() -> dict[str, Any]:
    return {f"blocks.*.{name}": style() for name, style in STYLES.items()}


def our_variants(settings: Settings) -> dict[str, dict[str, Any]]:
    """The arguments of `torch.compile` for each combination of options, by its label."""
    found = {}
    for transport, overlap, checks in itertools.product(
        settings.transport, settings.overlap, settings.checks
    ):
        options: dict[str, Any] = {"kernels": settings.kernels, "codegen": settings.codegen}
        options |= {"transport": transport, "overlap": OVERLAPS[overlap], "checks": CHECKS[checks]}
        label = f"transport={transport} overlap={overlap}" + f" checks={checks}" * (checks != "true")
        found[label] = {"backend": compile_graph, "options": options}
    return found


def their_backend(settings: Settings) -> dict[str, Any]:
    return {"backend": "inductor" if settings.codegen == "inductor" else "aot_eager"}


def compiled(model: nn.Module, function: Callable[..., Tensor] | None = None, **how: Any) -> Contender:
    """`function` calls the model, and is by default the model itself."""
    call = function or model

    def forward(x: Tensor) -> Tensor:
        return call(x)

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
