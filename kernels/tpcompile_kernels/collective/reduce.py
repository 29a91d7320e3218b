"""All-reduce in one launch, plain or with the residual add and the norm.

Both kernels run `_exchange`, which knows nothing of rows. They differ only in how they read its
outcome, so one rank may fuse where another does not.
"""

from dataclasses import astuple, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..norm.forward import launch_forward
from ..norm.tiles import forward_tiles, load_rows, normalize_rows, strided_rows
from ..operands import block_covering, ceil_div
from ..runtime import Runner
from .flags import ASSERTING, KernelCall, enter, leave, signal_all, take_ticket, wait
from .outputs import norm_outputs
from .peers import Peers
from .protocol import AllReduceRound, plan_reduction
from .tiles import streaming_block, waiting_programs
from .transfers import send, slot_at, sum_partials


@triton.jit
def _exchange(
    call: KernelCall,
    x: tl.tensor,
    plan: tl.tuple,
    TWO_SHOT: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
    CLOCK: tl.constexpr,
) -> None:
    """One shot sends each chunk to every rank. Two send it to its owner, which sends the sum to all."""
    elements, chunk, stride = plan
    chunks = tl.cdiv(elements, chunk)
    sends = chunks if TWO_SHOT else chunks * RANKS
    ticket = take_ticket(call, 0)
    while ticket < sends:
        turn = (ticket + call.rank) % sends  # so that the ranks start on different links
        place = turn // RANKS
        start = (turn if TWO_SHOT else place) * chunk
        offset, flag = call.rank * stride + place * chunk, place * RANKS + call.rank
        send(call, x + start, tl.minimum(chunk, elements - start), turn % RANKS, offset, flag, BLOCK)
        ticket = take_ticket(call, 0)
    if TWO_SHOT:
        partials = slot_at(call, call.rank, x.dtype.element_ty)
        while (ticket - sends) * RANKS + call.rank < chunks:
            place = ticket - sends
            owned = place * RANKS + call.rank
            count = tl.minimum(chunk, elements - owned * chunk)
            wait(call, place * RANKS, (place + 1) * RANKS, 1, 1, RANKS, CLOCK)
            for step in tl.range(0, count, BLOCK, num_stages=1):
                offsets = step + tl.arange(0, BLOCK)
                total = sum_partials(partials + place * chunk + offsets, stride, offsets < count, RANKS)
                for distance in tl.static_range(1, RANKS + 1):
                    sums = slot_at(call, (call.rank + distance) % RANKS, total.dtype) + RANKS * stride
                    tl.store(sums + owned * chunk + offsets, total, mask=offsets < count)
            signal_all(call, RANKS * (stride // chunk) + owned, RANKS)
            ticket = take_ticket(call, 0)


@triton.jit
def _reduced(
    call: KernelCall,
    x: tl.tensor,
    plan: tl.tuple,
    start: tl.tensor,
    count: tl.constexpr,
    offsets: tl.tensor,
    inside: tl.tensor,
    TWO_SHOT: tl.constexpr,
    RANKS: tl.constexpr,
    CLOCK: tl.constexpr,
) -> tl.tensor:
    """The sums at `offsets`, which lie among the `count` elements from `start`."""
    elements, chunk, stride = plan
    first, end = start // chunk, tl.cdiv(tl.minimum(start + count, elements), chunk)
    slot = slot_at(call, call.rank, x.dtype.element_ty)
    if TWO_SHOT:
        # The owner may itself be waiting. With twice the timeout here, its wait names the rank at fault.
        flags = RANKS * (stride // chunk)
        wait(call, flags + first, flags + end, 1, 2, RANKS, CLOCK)
        sums = tl.load(slot + RANKS * stride + offsets, mask=inside, other=0.0)
    else:
        wait(call, first * RANKS, end * RANKS, 1, 1, RANKS, CLOCK)
        sums = sum_partials(slot + offsets, stride, inside, RANKS)
    return sums


@triton.jit
def all_reduce_kernel(
    group: tl.tuple,
    x: tl.tensor,
    plan: tl.tuple,
    result: tl.tensor,
    TWO_SHOT: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
    CLOCK: tl.constexpr,
) -> None:
    call = enter(group)
    _exchange(call, x, plan, TWO_SHOT, BLOCK, RANKS, CLOCK)
    for start in tl.range(tl.program_id(0) * BLOCK, plan[0], tl.num_programs(0) * BLOCK, num_stages=1):
        offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        inside = offsets < plan[0]
        sums = _reduced(call, x, plan, start, BLOCK, offsets, inside, TWO_SHOT, RANKS, CLOCK)
        tl.store(result + offsets, sums, mask=inside)
    leave(call, RANKS)


@triton.jit(do_not_specialize=["tokens"])
def all_reduce_norm_kernel(
    group: tl.tuple,
    x: tl.tensor,
    plan: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TWO_SHOT: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
    CLOCK: tl.constexpr,
) -> None:
    call = enter(group)
    _exchange(call, x, plan, TWO_SHOT, BLOCK, RANKS, CLOCK)
    for row in tl.range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS, num_stages=1):
        rows, columns = row + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        offsets, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        if residual is not None:  # loaded first, it arrives during the wait
            added = load_rows(residual, rows.to(tl.int64), columns, inside, "")
        sums = _reduced(call, x, plan, row * WIDTH, ROWS * WIDTH, offsets, inside, TWO_SHOT, RANKS, CLOCK)
        if residual is not None:
            sums = (sums.to(tl.float32) + added).to(summed.dtype.element_ty)
        tl.store(summed + offsets, sums, mask=inside)
        values = sums.to(tl.float32)
        result, mean, rstd = normalize_rows(
            values, weight, bias, eps, weight_offset, WIDTH, means is not None
        )
        tl.store(normed + offsets, result, mask=inside)
        tl.store(rstds + rows, rstd, mask=rows < tokens)
        if means is not None:
            tl.store(means + rows, mean, mask=rows < tokens)
    leave(call, RANKS)


def _launch(
    runner: Runner, peers: Peers, kernel: Any, x: Tensor, plan: AllReduceRound, reads: int, **arguments: Any
) -> None:
    """`reads` is the number of programs that could share the reading of the sums."""
    sends = ceil_div(plan.elements, plan.chunk) * (1 if plan.two_shot else peers.ranks)
    runner.launch(
        kernel,
        waiting_programs(runner.target, peers, max(sends, reads)),
        x=x,
        plan=(plan.elements, plan.chunk, plan.stride),
        TWO_SHOT=plan.two_shot,
        **peers.waiting_arguments(runner, "all_reduce", x.dtype, astuple(plan)),
        **ASSERTING,
        **arguments,
    )
    peers.raise_if_failed()


def launch_all_reduce(runner: Runner, peers: Peers, x: Tensor) -> Tensor:
    result = x.new_empty(x.shape)
    if x.numel() == 0:
        return result
    whole = plan_reduction(peers, x.numel(), x.dtype)
    block = streaming_block(runner.target, whole.elements, x.dtype)
    rounds = (tensor.view(-1).split(whole.elements) for tensor in (x.contiguous(), result))
    for partials, sums in zip(*rounds, strict=True):
        plan, reads = replace(whole, elements=partials.numel()), ceil_div(partials.numel(), block)
        _launch(
            runner, peers, all_reduce_kernel, partials, plan, reads, result=sums, BLOCK=block, num_warps=8
        )
    return result


def launch_all_reduce_norm(
    runner: Runner,
    peers: Peers,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    weight_offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plan = plan_reduction(peers, x.numel(), x.dtype)
    if x.numel() == 0 or plan.elements < x.numel():  # rounds need not end where rows do
        reduced = launch_all_reduce(runner, peers, x)
        normed, summed, mean, rstd = launch_forward(
            runner, reduced, residual, weight, bias, eps, centered, weight_offset, dtype
        )
        return normed, reduced if residual is None else summed, mean, rstd
    normed, summed, mean, rstd = norm_outputs(x, residual, centered, dtype)
    tokens, width = x.shape
    # A row is read once for each rank, and the most warps have the most loads in flight.
    tile = max(forward_tiles(runner.target, tokens, width), key=lambda tile: tile.warps)
    _launch(
        runner,
        peers,
        all_reduce_norm_kernel,
        x.contiguous(),
        plan,
        ceil_div(tokens, tile.rows),
        residual=strided_rows(residual),
        weight=None if weight is None else weight.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        normed=normed,
        summed=summed,
        means=mean if centered else None,
        rstds=rstd,
        tokens=tokens,
        eps=float(eps),
        weight_offset=float(weight_offset),
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=block_covering(width),
        BLOCK=streaming_block(runner.target, plan.chunk, x.dtype),
        num_warps=tile.warps,
    )
    return normed, summed, mean, rstd
