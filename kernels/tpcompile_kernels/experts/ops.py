"""The experts' ops and their domain.

There are T tokens of width H with K choices each, and E experts with I features. x is [T, H], scores [T, K],
w_out [E, D, I] and b_out [E, D]. hidden is [R, N] and b_in [E, N], where N is I for the packing "plain" and
2 I for the others. w_in is [E, N, H], or else it and w_up are the two halves of that.

`order` lists R slots, `token * K + choice`, sorted by expert, and `offsets` says where each expert's end.
A slot that is not listed before the last offset adds nothing, and later rows of results hold garbage.
`function`, `alpha`, `limit` and `shift` are the fields of an `Activation`.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..domain import Size, companion_declines, shape_declines, tensors_decline
from ..operands import MAX_ROW_STRIDE
from ..projection.ops import matrices_decline
from ..runtime.ops import PLANNED_LATE, checked_op
from .activation import FUNCTIONS
from .backward import backward_outputs, launch_backward
from .forward import forward_outputs, launch_forward
from .groups import MAX_EXPERTS
from .outer import launch_outer, outer_output
from .packing import PACKINGS, hidden_width


def _routing_declines(order: Tensor, offsets: Tensor, device: torch.device) -> str | None:
    if statically_known_true(offsets.numel() > MAX_EXPERTS):
        return f"there are more than {MAX_EXPERTS} experts"
    vectors = {"order": order, "offsets": offsets}.items()
    reasons = (companion_declines(name, x, (x.numel(),), torch.int32, device) for name, x in vectors)
    return next(filter(None, reasons), None)


def _weights_decline(w_in: Tensor, w_up: Tensor | None, w_out: Tensor, packing: str) -> str | None:
    if packing not in PACKINGS:
        return f"the packing {packing!r} is not one of {', '.join(PACKINGS)}"
    if w_up is not None and packing != "halves":
        return f"w_up is given with the packing {packing!r}"
    if reason := tensors_decline(3, w_in=w_in, w_out=w_out):
        return reason
    experts, out_width, features = w_out.shape
    columns, width = hidden_width(features, packing), w_in.shape[2]
    for size in (width, columns, out_width):
        if statically_known_true(size < 1) or statically_known_true(size > MAX_ROW_STRIDE):
            return f"the experts have a width of {size}, and not of 1 to {MAX_ROW_STRIDE}"
    shape = (experts, columns if w_up is None else features, width)
    return shape_declines("w_in", w_in, shape) or companion_declines(
        "w_up", w_up, shape, w_in.dtype, w_in.device
    )


def _layer_declines(
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
) -> str | None:
    """For the arguments that forward and backward share."""
    return (
        _weights_decline(w_in, w_up, w_out, packing)
        or tensors_decline(2, scores=scores)
        or companion_declines("scores", scores, scores.shape, scores.dtype, w_out.device)
        or _routing_declines(order, offsets, w_out.device)
        or shape_declines("offsets", offsets, w_out.shape[:1])
        or _matrix_declines("b_out", b_out, w_out.shape[0], w_out.shape[1], w_out)
    )


def _matrix_declines(name: str, matrix: Tensor | None, rows: Size, columns: Size, like: Tensor) -> str | None:
    return companion_declines(name, matrix, (rows, columns), like.dtype, like.device)


def experts_declines(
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
) -> str | None:
    """Why `experts_forward` cannot take these tensors, or None. It adds no guard."""
    return (
        _layer_declines(scores, order, offsets, w_in, w_up, w_out, b_out, packing)
        or _matrix_declines("x", x, scores.shape[0], w_in.shape[2], w_in)
        or _matrix_declines("b_in", b_in, w_in.shape[0], hidden_width(w_out.shape[2], packing), w_in)
    )


def experts_backward_declines(
    grad_y: Tensor,
    hidden: Tensor,
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
) -> str | None:
    """Why `experts_backward` cannot take these tensors, or None. It adds no guard."""
    return (
        _layer_declines(scores, order, offsets, w_in, w_up, w_out, b_out, packing)
        or _matrix_declines("grad_y", grad_y, scores.shape[0], w_out.shape[1], w_out)
        or _matrix_declines("hidden", hidden, order.shape[0], hidden_width(w_out.shape[2], packing), w_out)
    )


def experts_outer_declines(
    rows: Tensor, tokens: Tensor, order: Tensor, offsets: Tensor, choices: int
) -> str | None:
    """Why `experts_outer` cannot take these tensors, or None. It adds no guard."""
    return (
        matrices_decline({"rows": rows, "tokens": tokens}, {})
        or _routing_declines(order, offsets, rows.device)
        or shape_declines("order", order, rows.shape[:1])
        or (f"a token has {choices} choices" if statically_known_true(choices < 1) else None)
    )


def _activation_declines(function: str, alpha: float, limit: float | None) -> str | None:
    if function not in FUNCTIONS:
        return f"the activation {function!r} is not one of {', '.join(FUNCTIONS)}"
    if not alpha > 0 or not (limit is None or limit > 0):
        return f"the activation's alpha and limit are {alpha} and {limit}, and must be positive"
    return None


def _forward_declines(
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
    function: str,
    alpha: float,
    limit: float | None,
) -> str | None:
    tensors = (x, scores, order, offsets, w_in, w_up, b_in, w_out, b_out)
    return experts_declines(*tensors, packing) or _activation_declines(function, alpha, limit)


def _backward_declines(
    grad_y: Tensor,
    hidden: Tensor,
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
    function: str,
    alpha: float,
    limit: float | None,
) -> str | None:
    tensors = (grad_y, hidden, scores, order, offsets, w_in, w_up, w_out, b_out)
    return experts_backward_declines(*tensors, packing) or _activation_declines(function, alpha, limit)


experts_forward = checked_op(_forward_declines, forward_outputs, "experts_forward")(launch_forward)
experts_backward = checked_op(_backward_declines, backward_outputs, "experts_backward")(launch_backward)
experts_outer = checked_op(experts_outer_declines, outer_output, "experts_outer")(launch_outer)
PLANNED_LATE.update(["experts_forward", "experts_backward", "experts_outer"])
