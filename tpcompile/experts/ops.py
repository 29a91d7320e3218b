"""The ops that take the place of a model's experts, in plain torch. The kernels compute the same.

Each of T tokens chooses K of E experts, and choice k of token t is *slot* `t * K + k`. `order` lists the
slots by expert, and `offsets` says where each expert's end. A slot beyond `offsets[-1]`, or not in `order`,
belongs to another rank's expert, and adds nothing here. With the choices [[2, 0], [1, 2]], a rank that holds
experts 1 and 2 has the order [2, 0, 3, 1] and the offsets [1, 3].

`w_in` is [E, N, H] and `w_out` is [E, H, I]. `hidden` has a row for each entry of `order`: the first product,
before the activation. Its columns are the gate's and the up projection's, as `packing` says. With `w_up`, the
gate's weight is `w_in` alone. `activation` is a formula of the gate and, unless `packing` is plain, the up.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from tpcompile.blockwise.formula import evaluate
from tpcompile.compat.autograd import with_autograd
from tpcompile.shards import accumulator_type

from .groups import Groups, add_by_token

Packing: TypeAlias = Literal["plain", "halves", "interleaved"]
ALL_SLOTS = 2**31 - 1  # as `choices`, it gives every slot the first token
# They read `offsets` on the host.
_on_the_host = functools.partial(torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


def activation_of(formula: str) -> Callable[..., Tensor]:
    return lambda *terms: evaluate(formula, terms)


def unpacked(hidden: Tensor, packing: str) -> tuple[Tensor, ...]:
    """The terms of the activation."""
    if packing == "plain":
        return (hidden,)
    return (
        hidden.unflatten(1, (2, -1)).unbind(1) if packing == "halves" else (hidden[:, ::2], hidden[:, 1::2])
    )


@torch.library.custom_op("tpcompile::sort_slots", mutates_args=())
def sort_slots(ids: Tensor, first: int, count: int, rows: int) -> tuple[Tensor, Tensor]:
    """`order` and `offsets` of the `count` experts from `first` on, to which at most `rows` slots go."""
    local = ids.flatten().long() - first
    keys, order = local.masked_fill_(local < 0, count).clamp_(max=count).int().sort(stable=True)
    experts = torch.arange(count, dtype=torch.int32, device=ids.device)
    return order[:rows].int(), torch.searchsorted(keys, experts, right=True, out_int32=True)


@sort_slots.register_fake
def _(ids: Tensor, first: int, count: int, rows: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(rows, dtype=torch.int32), ids.new_empty(count, dtype=torch.int32)


@torch.library.custom_op("tpcompile::sort_scores", mutates_args=())
def sort_scores(scores: Tensor, order: Tensor, dtype: torch.dtype) -> Tensor:
    """A column with the score of each entry of `order`."""
    return scores.flatten().index_select(0, order).to(dtype).unsqueeze(1)


sort_scores.register_fake(lambda scores, order, dtype: scores.new_empty(order.shape[0], 1, dtype=dtype))


@_on_the_host("tpcompile::experts_forward")
def experts_forward(
    x: Tensor,
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """Each token's sum of its experts' outputs, weighted by `scores`, and `hidden`."""
    groups, width = Groups(order, offsets, scores.shape[1]), w_in.shape[1]
    hidden = x.new_empty(len(order), width * (1 if w_up is None else 2))
    own = hidden[: groups.rows]
    groups.multiply(x, w_in.mT, own[:, :width], gathers=True)
    if w_up is not None:
        groups.multiply(x, w_up.mT, own[:, width:], gathers=True)
    if b_in is not None:
        own += groups.each_row(b_in)
    activated = evaluate(activation, unpacked(own.to(accumulator_type(x.dtype)), packing)).to(x.dtype)
    outputs = groups.multiply(activated, w_out.mT, x.new_empty(groups.rows, w_out.shape[1]))
    if b_out is not None:
        outputs += groups.each_row(b_out)
    return add_by_token(outputs, groups.tokens, len(x), scores.flatten()[groups.slots]), hidden


@experts_forward.register_fake
def _(x: Tensor, _: Tensor, order: Tensor, __: Tensor, w_in: Tensor, w_up: Any, *rest: Any) -> Any:
    hidden = x.new_empty(order.shape[0], w_in.shape[1] * (1 if w_up is None else 2))
    return x.new_empty(x.shape[0], rest[1].shape[1]), hidden


@_on_the_host("tpcompile::experts_backward")
def experts_backward(
    dy: Tensor,
    hidden: Tensor,
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `x`, `scores` and `hidden`, and the activation times its score.

    A score's gradient is `<dy @ w_out, activation>`, so the experts' outputs need not be kept.
    """
    groups, width, wide = Groups(order, offsets, scores.shape[1]), w_in.shape[1], accumulator_type(dy.dtype)
    own, own_scores = slice(groups.rows), scores.flatten()[groups.slots, None].to(wide)
    dhidden, weighted = torch.empty_like(hidden), hidden.new_empty(len(order), w_out.shape[2])
    unweighted = groups.multiply(dy, w_out, dy.new_empty(groups.rows, w_out.shape[2]), gathers=True).to(wide)
    with with_autograd():
        terms = [x.to(wide).detach().requires_grad_() for x in unpacked(hidden[own].detach(), packing)]
        activated = evaluate(activation, terms).to(wide)
        dterms = torch.autograd.grad(activated, terms, unweighted * own_scores, materialize_grads=True)
    for place, dterm in zip(unpacked(dhidden[own], packing), dterms, strict=True):
        place.copy_(dterm)
    torch.mul(activated.detach(), own_scores, out=weighted[own])
    products = unweighted.mul_(activated.detach()).sum(1)
    if b_out is not None:
        products += torch.linalg.vecdot(dy[groups.tokens].to(wide), groups.each_row(b_out).to(wide))
    dscores = scores.new_zeros(scores.shape)
    dscores.view(-1)[groups.slots] = products.to(scores.dtype)
    dinputs = groups.multiply(dhidden[:, :width], w_in, dy.new_empty(groups.rows, w_in.shape[2]))
    if w_up is not None:
        dinputs += groups.multiply(dhidden[:, width:], w_up, torch.empty_like(dinputs))
    return add_by_token(dinputs, groups.tokens, len(dy)), dscores, dhidden, weighted


@experts_backward.register_fake
def _(dy: Tensor, hidden: Tensor, scores: Tensor, _: Tensor, __: Tensor, w_in: Tensor, *rest: Any) -> Any:
    dx, weighted = dy.new_empty(dy.shape[0], w_in.shape[2]), dy.new_empty(hidden.shape[0], rest[1].shape[2])
    return dx, scores.new_empty(scores.shape), hidden.new_empty(hidden.shape), weighted


@_on_the_host("tpcompile::experts_outer")
def experts_outer(
    rows: Tensor, tokens: Tensor, order: Tensor, offsets: Tensor, choices: int, transposed: bool
) -> Tensor:
    """A weight's gradient: for each expert, its `rows`, transposed, times their `tokens`."""
    return Groups(order, offsets, choices).outer(rows, tokens, transposed)


@experts_outer.register_fake
def _(rows: Tensor, tokens: Tensor, _: Tensor, offsets: Tensor, __: int, transposed: bool) -> Tensor:
    return rows.new_empty(offsets.shape[0], *(rows.shape[1], tokens.shape[1])[:: -1 if transposed else 1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.packing, ctx.activation = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    hidden, x, scores, order, offsets, w_in, w_up, b_in, w_out, b_out = ctx.saved_tensors
    operands = dy, hidden, scores, order, offsets, w_in, w_up, w_out, b_out
    dx, dscores, dhidden, weighted = experts_backward(*operands, ctx.packing, ctx.activation)

    def outer(rows: Tensor, tokens: Tensor, like: Tensor) -> Tensor:
        """In the memory order of the weight, or it would be copied as it is stored."""
        is_transposed = bool(like.stride(1) < like.stride(2))
        gradient = experts_outer(rows, tokens, order, offsets, scores.shape[1], is_transposed)
        return gradient.mT if is_transposed else gradient

    dw_in, dw_up = outer(dhidden, x, w_in), None
    if w_up is not None:
        dw_in, dw_up = dw_in.chunk(2, 1)
    dw_out, db_in, db_out = outer(weighted, dy, w_out.mT).mT, None, None
    if b_in is not None:
        db_in = experts_outer(dhidden, x.new_ones(1, 1), order, offsets, ALL_SLOTS, False).squeeze(2)
    if b_out is not None:
        db_out = outer(sort_scores(scores, order, dy.dtype), dy, b_out[:, None]).squeeze(1)
    return dx, dscores, None, None, dw_in, dw_up, db_in, dw_out, db_out, None, None


experts_forward.register_autograd(_gradients, setup_context=_keep)

SORT_SLOTS = torch.ops.tpcompile.sort_slots.default
SORT_SCORES = torch.ops.tpcompile.sort_scores.default
EXPERTS_FORWARD = torch.ops.tpcompile.experts_forward.default
EXPERTS_BACKWARD = torch.ops.tpcompile.experts_backward.default
EXPERTS_OUTER = torch.ops.tpcompile.experts_outer.default
EXPERT_OPS = (SORT_SLOTS, SORT_SCORES, EXPERTS_FORWARD, EXPERTS_BACKWARD, EXPERTS_OUTER)
