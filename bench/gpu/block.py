"""One rank's share of a Transformer block, without communication, beside Inductor."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.gpu.contest import Computation, Contest, compiled


@dataclass(frozen=True)
class BlockShape:
    batch: int
    length: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int


def _contest(shape: BlockShape, dtype: torch.dtype, device: str, training: bool) -> Contest:
    # Imported here, so that a fault in the compiler leaves the kernels' cases running.
    import tpcompile
    from tpcompile.backend import compile_graph
    from tpcompile.demo.model import Block

    with torch.device(device):
        block = Block(shape.width, shape.heads, shape.kv_heads, shape.head_size, shape.hidden).to(dtype)
        x, grad_out = (torch.randn(shape.batch, shape.length, shape.width, dtype=dtype) for _ in range(2))

    def step(forward: Callable[..., Tensor], module: torch.nn.Module = block) -> Computation:
        parameters = list(module.parameters())
        given = x.detach().to(parameters[0].dtype).requires_grad_(training)

        @torch.set_grad_enabled(training)
        def run() -> Sequence[Tensor]:
            out = forward(given)
            if not training:
                return [out]
            return out.detach(), *torch.autograd.grad(out, [given, *parameters], grad_out.to(out.dtype))

        return run

    earlier_reports = len(tpcompile.reports())

    def kernels_used() -> dict[str, Any]:
        names = [kernel.name for report in tpcompile.reports()[earlier_reports:] for kernel in report.kernels]
        if not names:
            raise RuntimeError("the block compiled without any Triton kernel: see the report's `declined`")
        return {"kernels": names}

    options: dict[str, Any] = {"kernels": "triton", "codegen": "inductor" if device == "cuda" else "eager"}
    exact = copy.deepcopy(block).double()
    return Contest(
        ours=step(
            torch.compile(block, backend=compile_graph, options=options, dynamic=False, fullgraph=True)
        ),
        exact=step(exact, exact),
        peers={"eager": step(block), "inductor": step(compiled(block, device))},
        notes=kernels_used,
    )


def block_training(shape: BlockShape, dtype: torch.dtype, device: str) -> Contest:
    return _contest(shape, dtype, device, training=True)


def block_inference(shape: BlockShape, dtype: torch.dtype, device: str) -> Contest:
    return _contest(shape, dtype, device, training=False)
