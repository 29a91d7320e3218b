"""Forward. Its first product gathers the tokens as it loads them, and has the activation in its epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import padded_empty, readable, writable
from ..projection.main_loop import named
from ..projection.tiles import GemmKind
from ..runtime import Runner
from ..tile_access import add_bias, column_parts, store_tile
from .activation import Activation, activate_with_slopes
from .combine import launch_combine
from .groups import (
    Routing,
    accumulate_gathered,
    find_corner,
    find_expert,
    grouped_grid,
    load_slots,
    ragged,
    until,
)
from .packing import dense_parts, even_and_odd_columns, hidden_width


@triton.jit(do_not_specialize=["experts", "steps"])
def experts_forward_kernel(
    x: tl.tuple,
    w_gate: tl.tensor_descriptor,
    w_up: tl.tensor_descriptor,
    bias: tl.tensor,
    activated: tl.tuple,
    saved_gate: tl.tuple,
    saved_up: tl.tuple,
    order: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    steps: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    """If `INTERLEAVED`, then `w_gate`, `saved_gate` and `features` take in the up projection too."""
    expert, index = find_expert(offsets, experts, features, ROWS, COLUMNS, EXPERTS)
    if expert == EXPERTS:
        return
    row, column, end = find_corner(offsets, expert, index, features, ROWS, COLUMNS, BAND)
    slots, present = load_slots(order, row, end, ROWS)
    zero = tl.zeros((ROWS, COLUMNS), tl.float32)
    totals = (zero,) if w_up is None else (zero, zero)
    weights = (w_gate,) if w_up is None else (w_gate, w_up)
    totals = accumulate_gathered(
        totals, x, slots // CHOICES, present, weights, expert, column, steps, DEPTH, TRANSPOSED, PRECISION
    )
    if bias is not None:
        bias += expert.to(tl.int64) * features * len(totals)
    gates, ups = column_parts(totals[0], PART), column_parts(totals[len(totals) - 1], PART)
    for part in tl.static_range(COLUMNS // PART):
        start = column + part * PART
        columns = start + tl.arange(0, PART)
        hidden: tl.tuple = (add_bias(gates[part], bias, columns, features),)
        if saved_gate is not None:
            store_tile(until(saved_gate, end), (), row, start, hidden[0])
        if w_up is not None:
            hidden += (add_bias(ups[part], None if bias is None else bias + features, columns, features),)
            if saved_up is not None:
                store_tile(until(saved_up, end), (), row, start, hidden[1])
        if INTERLEAVED:
            hidden, start = even_and_odd_columns(hidden[0]), start // 2
        value, _ = activate_with_slopes(hidden, FUNCTION, ALPHA, LIMIT, SHIFT)
        store_tile(until(activated, end), (), row, start, value)


def forward_outputs(
    x: Tensor, order: Tensor, w_out: Tensor, packing: str, save: bool
) -> tuple[Tensor, Tensor]:
    """y and hidden."""
    shape = (order.shape[0], hidden_width(w_out.shape[2], packing))
    return x.new_empty((x.shape[0], w_out.shape[1])), x.new_empty(shape if save else (0,))


def launch_forward(
    runner: Runner,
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
    shift: float,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """Each token's sum of its experts, weighted by `scores`. Then, if `save`, the activation's input."""
    y, hidden = forward_outputs(x, order, w_out, packing, save)
    routing = Routing.of(order, offsets, scores.shape[1])
    if not routing.busy_experts or not scores.numel():
        return y.zero_(), hidden
    weights = [weight.mT for weight in (dense_parts(w_in, packing) if w_up is None else (w_in, w_up))]
    kind: GemmKind = "gated" if packing == "halves" else "forward"
    grid = grouped_grid(runner, "experts_forward", kind, routing, weights, packing=packing, save=save)
    # Every activation of 0 is 0, so the kernel fills the padding with zeros.
    activated = padded_empty(x, (routing.rows, w_out.shape[2]), x.dtype)
    with writable(*(dense_parts(hidden, packing) if save else ())) as saved:
        runner.launch(
            experts_forward_kernel,
            grid.programs,
            x=ragged(readable(x)),
            **named(("w_gate", "w_up"), grid.weights),
            bias=None if b_in is None else b_in.contiguous(),
            activated=ragged(activated),
            **named(("saved_gate", "saved_up"), [ragged(part) for part in saved]),
            CHOICES=routing.choices,
            INTERLEAVED=packing == "interleaved",
            **Activation(function, alpha, limit, shift).arguments(),
            **grid.arguments,
        )
    launch_combine(runner, routing, [activated], [w_out.mT], b_out, scores, y)
    return y, hidden
