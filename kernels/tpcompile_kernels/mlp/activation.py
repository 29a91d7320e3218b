"""The gradient of silu(gate) * up, in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from tpcompile_kernels.mlp.outputs import activation_gradients
from tpcompile_kernels.mlp.tiles import choose_span
from tpcompile_kernels.operands import ceil_div
from tpcompile_kernels.runtime import Runner


@triton.jit
def _differentiate(tensors: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> None:
    grad_hidden, gate, up, grad_gate, grad_up = tensors
    incoming = tl.load(grad_hidden + offsets, mask=mask).to(tl.float32)
    gate_values = tl.load(gate + offsets, mask=mask).to(tl.float32)
    up_values = tl.load(up + offsets, mask=mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate_values)
    slope = sigmoid * (1 + gate_values * (1 - sigmoid))
    tl.store(grad_gate + offsets, incoming * up_values * slope, mask=mask)
    tl.store(grad_up + offsets, incoming * (gate_values * sigmoid), mask=mask)


@triton.jit(do_not_specialize=["elements"])
def swiglu_backward_kernel(
    grad_hidden: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    elements: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    tensors = (grad_hidden, gate, up, grad_gate, grad_up)
    start = tl.program_id(0).to(tl.int64) * SPAN
    offsets = start + tl.arange(0, SPAN)
    # A mask that may end anywhere narrows every access, so only the last program has one.
    if start + SPAN <= elements:
        _differentiate(tensors, offsets, None)
    else:
        _differentiate(tensors, offsets, offsets < elements)


def launch_backward(runner: Runner, grad_hidden: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = activation_gradients(gate)
    if elements := gate.numel():
        span = choose_span(runner.target, elements)
        runner.launch(
            swiglu_backward_kernel,
            ceil_div(elements, span.elements),
            grad_hidden=grad_hidden.contiguous(),
            gate=gate.contiguous(),
            up=up.contiguous(),
            grad_gate=grad_gate,
            grad_up=grad_up,
            elements=elements,
            SPAN=span.elements,
            num_warps=span.warps,
        )
    return grad_gate, grad_up
