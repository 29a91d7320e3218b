"""The SwiGLU ops beside cuBLAS and Inductor, with the two weights apart and joined beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from bench.gpu.contest import Contest, compiled, in_fp64
from tpcompile_kernels import mlp


@dataclass(frozen=True)
class MlpShape:
    tokens: int
    width: int
    hidden: int

    @property
    def flops(self) -> int:
        return 4 * self.tokens * self.width * self.hidden

    def inputs(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        """x, both weights, and two tensors shaped like the hidden activation."""
        x, w_gate, w_up, first, second = (
            torch.randn(size, dtype=dtype, device=device)
            for size in [
                (self.tokens, self.width),
                *[(self.hidden, self.width)] * 2,
                *[(self.tokens, self.hidden)] * 2,
            ]
        )
        return [x, w_gate / self.width**0.5, w_up / self.width**0.5, first, second]


def _forward(shape: MlpShape, dtype: torch.dtype, device: str, save: bool) -> Contest:
    x, w_gate, w_up, _, _ = shape.inputs(dtype, device)
    x64, w_gate64, w_up64 = in_fp64(x, w_gate, w_up)
    w_joined = torch.cat([w_gate, w_up])
    kept = 3 if save else 1

    def activate(gate: Tensor, up: Tensor) -> Sequence[Tensor]:
        return (silu(gate) * up, gate, up)[:kept]

    def apart() -> Sequence[Tensor]:
        return activate(linear(x, w_gate), linear(x, w_up))

    def joined() -> Sequence[Tensor]:
        return activate(*linear(x, w_joined).chunk(2, 1))

    return Contest(
        ours=lambda: mlp.swiglu_forward(x, w_gate, w_up, None, None, save)[:kept],
        exact=lambda: mlp.swiglu_forward_twin(x64, w_gate64, w_up64, None, None, save)[:kept],
        peers={
            "eager": apart,
            "inductor": compiled(apart, device),
            "inductor_joined": compiled(joined, device),
        },
        flops=shape.flops,
        moved_bytes=x.nbytes + w_joined.nbytes + kept * shape.tokens * shape.hidden * dtype.itemsize,
    )


def swiglu_forward(shape: MlpShape, dtype: torch.dtype, device: str) -> Contest:
    return _forward(shape, dtype, device, save=True)


def swiglu_inference(shape: MlpShape, dtype: torch.dtype, device: str) -> Contest:
    return _forward(shape, dtype, device, save=False)


def swiglu_backward(shape: MlpShape, dtype: torch.dtype, device: str) -> Contest:
    *_, gate, up = shape.inputs(dtype, device)
    grad_hidden = torch.randn_like(gate)

    def gradients() -> Sequence[Tensor]:
        return torch.ops.aten.silu_backward(grad_hidden * up, gate), grad_hidden * silu(gate)

    return Contest(
        ours=lambda: mlp.swiglu_backward(grad_hidden, gate, up),
        exact=lambda: mlp.swiglu_backward_twin(*in_fp64(grad_hidden, gate, up)),
        peers={"eager": gradients, "inductor": compiled(gradients, device)},
        moved_bytes=5 * gate.nbytes,
    )


def swiglu_backward_input(shape: MlpShape, dtype: torch.dtype, device: str) -> Contest:
    _, w_gate, w_up, grad_gate, grad_up = shape.inputs(dtype, device)
    grad_joined, w_joined = torch.cat([grad_gate, grad_up], 1), torch.cat([w_gate, w_up])
    return Contest(
        ours=lambda: [mlp.swiglu_backward_input(grad_gate, grad_up, w_gate, w_up)],
        exact=lambda: [mlp.swiglu_backward_input_twin(*in_fp64(grad_gate, grad_up, w_gate, w_up))],
        peers={
            "cublas": lambda: [(grad_gate @ w_gate).addmm_(grad_up, w_up)],
            "cublas_joined": lambda: [grad_joined @ w_joined],
        },
        flops=shape.flops,
    )


def swiglu_backward_weight(shape: MlpShape, dtype: torch.dtype, device: str) -> Contest:
    x, _, _, grad_gate, grad_up = shape.inputs(dtype, device)
    grad_joined = torch.cat([grad_gate, grad_up], 1)
    return Contest(
        ours=lambda: mlp.swiglu_backward_weight(grad_gate, grad_up, x),
        exact=lambda: mlp.swiglu_backward_weight_twin(*in_fp64(grad_gate, grad_up, x)),
        peers={
            "cublas": lambda: (grad_gate.T @ x, grad_up.T @ x),
            "cublas_joined": lambda: (grad_joined.T @ x).chunk(2),
        },
        flops=shape.flops,
    )
