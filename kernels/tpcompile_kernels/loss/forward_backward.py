"""The loss's statistics and its gradients in one pass over the tokens: three products, as with stored logits.

For each chunk of tokens, cuBLAS computes the logits. One kernel reads off each row's statistics, and the
ranks exchange their log-sum-exps. A second kernel turns the logits into their gradient in place, and cuBLAS
multiplies that out. Only one chunk's logits ever exist.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import addressed, block_covering, ceil_div
from ..runtime import Runner
from ..tile_access import load_tile, store_tile
from .backward import backward_outputs
from .chunks import padded_classes
from .forward import forward_outputs
from .logits import fold_logits, load_column, load_targets, logits_gradient, no_statistics, to_logits

Gather = Callable[[Tensor], Tensor]  # all ranks' vectors, one after another

# The weight's gradient is rounded once for each chunk. With more, its error could pass twice PyTorch's.
CHUNKS = 5
SCALES = ("softmax_scale", "target_scale", "uniform")


def chunk_tokens(tokens: int, device: torch.device) -> int:
    """The same on every rank. On a GPU it is whole tiles, and enough to keep the tensor cores busy."""
    step, least = (1, 1) if device.type == "cpu" else (64, 512)
    return max(least, ceil_div(tokens, CHUNKS * step) * step)


@triton.jit(do_not_specialize=["vocabulary"])
def head_loss_statistics_kernel(
    products: tl.tuple,
    bias: tl.tensor,
    softcap: tl.tensor,
    target: tl.tensor,
    results: tl.tuple,
    lse: tl.tensor,
    vocabulary: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, tokens = tl.program_id(0) * ROWS, products[1]
    rows = row + tl.arange(0, ROWS)
    wanted = load_targets(target, rows, tokens, 0, vocabulary)
    statistics = no_statistics(ROWS)
    for column in tl.range(0, vocabulary, BLOCK):
        classes = column + tl.arange(0, BLOCK)
        tile = load_tile(products, (), row, column, ROWS, BLOCK).to(tl.float32)
        logits = to_logits(
            tl.where(classes[None, :] < vocabulary, tile, 0.0), bias, softcap, classes, vocabulary
        )
        statistics = fold_logits(statistics, logits, wanted, classes, vocabulary)
    for index in tl.static_range(4):
        tl.store(results[index] + rows, statistics[index], mask=rows < tokens)
    tl.store(lse + rows, statistics[0] + tl.log(statistics[1]), mask=rows < tokens)


@triton.jit(do_not_specialize=["vocabulary"])
def head_loss_gradient_kernel(
    products: tl.tuple,
    bias: tl.tensor,
    softcap: tl.tensor,
    target: tl.tensor,
    lses: tl.tensor,
    softmax_scale: tl.tensor,
    target_scale: tl.tensor,
    uniform: tl.tensor,
    vocabulary: tl.tensor,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes over `products`. `lses` is [RANKS, tokens], each over one rank's classes."""
    blocks, tokens = tl.cdiv(vocabulary, BLOCK), products[1]
    row, column = tl.program_id(0) // blocks * ROWS, tl.program_id(0) % blocks * BLOCK
    rows, classes = row + tl.arange(0, ROWS), column + tl.arange(0, BLOCK)
    peak = load_column(lses, rows, tokens)
    for rank in tl.static_range(1, RANKS):
        peak = tl.maximum(peak, load_column(lses + rank * tokens, rows, tokens))
    total = tl.zeros((ROWS, 1), tl.float32)
    for rank in tl.static_range(RANKS):
        total += tl.exp(load_column(lses + rank * tokens, rows, tokens) - peak)
    columns = (
        load_targets(target, rows, tokens, 0, vocabulary)[:, None],
        peak + tl.log(total),
        load_column(softmax_scale, rows, tokens),
        load_column(target_scale, rows, tokens),
        load_column(uniform, rows, tokens),
    )
    tile = load_tile(products, (), row, column, ROWS, BLOCK).to(tl.float32)
    logits = to_logits(tile, bias, softcap, classes, vocabulary)
    store_tile(products, (), row, column, logits_gradient(logits, columns, softcap, classes, vocabulary))


def forward_backward_outputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, needs_weight: bool
) -> tuple[Tensor, ...]:
    return *forward_outputs(x), *backward_outputs(x, weight, bias, needs_weight)


@torch.no_grad()  # `out=` refuses factors that require a gradient
def launch_forward_backward(
    runner: Runner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    picks: Tensor,
    target: Tensor,
    scales: tuple[Tensor, Tensor, Tensor],
    softcap: float,
    needs_weight: bool,
    gather: Gather = lambda lse: lse,
) -> tuple[Tensor, ...]:
    """`scales` are those of the softmax, of the target and of every class."""
    *statistics, grad_x, grad_weight, grad_bias = forward_backward_outputs(x, weight, bias, needs_weight)
    tokens, vocabulary, step = x.shape[0], weight.shape[0], chunk_tokens(x.shape[0], x.device)
    if tokens == 0:
        return *statistics, grad_x, grad_weight.zero_(), grad_bias.zero_()
    memory = x.new_empty((min(step, tokens), padded_classes(max(1, vocabulary))))
    bias_total = x.new_zeros(grad_bias.shape, dtype=torch.float32) if grad_bias.numel() else None
    height, block = 1, 2048 if softcap else 4096  # a soft cap's tanh spills registers in a larger block
    if runner.target.is_cpu:
        height, block = block_covering(step), block_covering(vocabulary)
    shared: dict[str, Any] = {
        "bias": None if bias is None else bias.contiguous(),
        "softcap": float(softcap) if softcap else None,
        "vocabulary": vocabulary,
        "ROWS": min(height, 64),
        "BLOCK": min(block, 4096),
        "num_warps": 8,
    }
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        padded = memory[: len(x[rows])]
        products, lse = padded[:, :vocabulary], x.new_empty(len(padded), dtype=torch.float32)
        torch.mm(x[rows], weight.T, out=products)
        programs_down = ceil_div(len(padded), shared["ROWS"])
        runner.launch(
            head_loss_statistics_kernel,
            programs_down,
            products=addressed(padded),
            target=picks[rows].contiguous(),
            results=tuple(each[rows] for each in statistics),
            lse=lse,
            **shared,
        )
        lses = gather(lse)
        if vocabulary:
            runner.launch(
                head_loss_gradient_kernel,
                programs_down * ceil_div(vocabulary, shared["BLOCK"]),
                products=addressed(padded),
                target=target[rows].contiguous(),
                lses=lses,
                RANKS=len(lses) // len(lse),
                **{name: scale[rows].contiguous() for name, scale in zip(SCALES, scales, strict=True)},
                **shared,
            )
        torch.mm(products, weight, out=grad_x[rows])
        if needs_weight:
            grad_weight.addmm_(products.T, x[rows], beta=int(start > 0))
        if bias_total is not None:
            bias_total += products.sum(0, dtype=torch.float32)
    return *statistics, grad_x, grad_weight, grad_bias if bias_total is None else grad_bias.copy_(bias_total)
