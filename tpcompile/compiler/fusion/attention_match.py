"""Finds attention in a graph: a call of one of PyTorch's backends, or two products around a softmax."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat import ATTENTION_OPS, BOTTOM_RIGHT_CAUSAL_OPS, aten, schema_of

from ..ir.node import replace_node
from ..ir.program import arg, named_arguments, results_of, value_of
from .attention_softmax import Softmax, gradients_of, softmax_at
from .bands import WindowBounds
from .masks import Fill, ScoreMask, combine
from .matching import (
    RESHAPES,
    SYMBOLIC_FLOATS,
    FusionDeclined,
    is_forward,
    is_transpose,
    last_spelling,
    only_reader,
    origin,
    outlives,
    products_of,
    readers,
    reduced_dims,
    same,
    same_sizes,
    shape,
    spellings,
)
from .probe import SOFTMAX, Probe
from .scores import Scores, read_scores

if TYPE_CHECKING:  # it imports Triton, which context parallelism does without
    from .fuser import Fuser

MASK_ARGUMENTS = ("attn_mask", "attn_bias")


class AttentionBackward(NamedTuple):
    grad_out: fx.Node
    gradients: list[fx.Node | None]  # of q, k and v
    transposes_keys: bool = False  # the second is that of `k.mT`
    of_sinks: fx.Node | None = None  # with one value for each query


class AttentionMatch(NamedTuple):
    """`inputs` are q, k and v as `[batch, heads, length, head size]`. The others may be flatter."""

    inputs: list[fx.Node]
    out: fx.Node
    scale: float
    softcap: float
    mask: ScoreMask
    backward: AttentionBackward | None
    sinks: fx.Node | None = None  # broadcasts to `[batch, heads, length]`


def match_sdpa(node: fx.Node) -> AttentionMatch:
    arguments, results = named_arguments(node), results_of(node)
    inputs = [arguments[name] for name in ("query", "key", "value")]
    *_, queries, head_size = shape(inputs[0])
    keys, scale = shape(inputs[1])[-2], arguments["scale"]
    if arguments["dropout_p"]:
        raise FusionDeclined("it has dropout")
    if isinstance(scale, fx.Node) or not isinstance(head_size, int):
        raise FusionDeclined("its scale is not a constant")
    calls = calls_of(node)[1:]
    if 0 not in results or len(calls) > 1 or outlives([x for i, x in results.items() if i], calls):
        raise FusionDeclined("other ops read its softmax statistics")
    if calls and max(results_of(calls[0]), default=0) > 2:
        raise FusionDeclined("its bias needs a gradient")
    band = WindowBounds()
    if arguments["is_causal"]:
        band = WindowBounds(window_right=keys - queries if node.target in BOTTOM_RIGHT_CAUSAL_OPS else 0)
    biases = [x for name in MASK_ARGUMENTS if (x := arguments.get(name)) is not None]
    backward = None
    if calls:
        backward = AttentionBackward(arg(calls[0], 0), [results_of(calls[0]).get(i) for i in range(3)])
    scale = 1 / math.sqrt(head_size) if scale is None else scale
    return AttentionMatch(inputs, results[0], scale, 0.0, combine(biases, band, queries, keys), backward)


def calls_of(node: fx.Node) -> list[fx.Node]:
    """A call of one of PyTorch's backends, and that of its backward if there is one."""
    statistics = results_of(node).get(1)
    return [node, *(readers(statistics, ATTENTION_OPS[node.target]) if statistics else ())]


def is_causal(match: AttentionMatch) -> bool:
    """Whether no query sees a later key, in the sense on which all backends agree."""
    right = match.mask.band.window_right
    return right is not None and same(right, 0) and same(*(shape(x)[2] for x in match.inputs[:2]))


def drop_mask(node: fx.Node, match: AttentionMatch) -> bool:
    """Where `is_causal` alone can say what the mask says, it takes the mask's place. Returns whether."""
    (left, right), queries, keys = match.mask.band, shape(match.inputs[0])[2], shape(match.inputs[1])[2]
    sees_back = left is None or statically_known_true(left >= queries - 1)
    sees_ahead = right is None or statically_known_true(right >= keys - 1)
    if match.mask.nodes or not sees_back or not (sees_ahead or is_causal(match)):
        return False
    values = {**dict.fromkeys(MASK_ARGUMENTS), "is_causal": not sees_ahead}
    for call in calls_of(node):
        for position, parameter in enumerate(schema_of(call.target).arguments):  # type: ignore[arg-type]
            if parameter.name in values and position < len(call.args):
                call.update_arg(position, values[parameter.name])
            elif parameter.name in values:
                call.update_kwarg(parameter.name, values[parameter.name])
    return True


def _is_rearranged(node: fx.Node) -> bool:
    return node.target in RESHAPES or node.target is aten.clone.default


def _repeat_of(node: fx.Node) -> fx.Node | None:
    """The `expand` that repeats each head of `node`, as `[batch, heads, copies, length, head size]`."""
    repeat = origin(node, _is_rearranged)
    if repeat.target is not aten.expand.default or len(shape(repeat)) != 5:
        return None
    batch, heads, _, length, head_size = shape(repeat)
    is_repeat = same_sizes(shape(arg(repeat, 0)), (batch, heads, 1, length, head_size))
    only_heads_grow = same_sizes((shape(node)[0], *shape(node)[2:]), (batch, length, head_size))
    return repeat if is_repeat and only_heads_grow else None


def _summed_over_copies(gradient: fx.Node, repeat: fx.Node) -> fx.Node | None:
    grouped = last_spelling(gradient, _is_rearranged)
    total = only_reader(grouped)
    if total is None or total.target is not aten.sum.dim_IntList:
        return None
    return total if same_sizes(shape(grouped), shape(repeat)) and reduced_dims(total) == {2} else None


def with_grouped_heads(match: AttentionMatch, emit: Callable[..., fx.Node]) -> AttentionMatch:
    """The kernels read each key once for all its query heads, so copies that the model makes are skipped."""
    q, *others = match.inputs
    repeats = [repeat for x in others if (repeat := _repeat_of(x))]
    if len(repeats) < 2 or not same(shape(repeats[0])[1], shape(repeats[1])[1]):
        return match
    if match.backward:
        dq, *repeated = match.backward.gradients
        totals = [x and _summed_over_copies(x, repeat) for x, repeat in zip(repeated, repeats, strict=True)]
        if match.backward.transposes_keys or totals.count(None) > repeated.count(None):
            return match
        match = match._replace(backward=match.backward._replace(gradients=[dq, *totals]))
    k, v = (emit(repeat, lambda x: x.squeeze(2), arg(repeat, 0)) for repeat in repeats)
    return match._replace(inputs=[q, k, v])


def match_softmax(fuser: "Fuser", peak: fx.Node) -> AttentionMatch | None:
    """`peak` is the row maximum that a softmax subtracts. None if that softmax is not attention's."""
    if (softmax := softmax_at(peak)) is None:
        return None
    logits, weights = softmax.scores, softmax.weights
    scores = read_scores(logits, (aten.bmm.default,))
    mixes = [x for x in readers(weights, aten.bmm.default) if is_forward(x) and origin(arg(x, 0)) is weights]
    if scores is None and not mixes:
        return None
    if scores is None:
        raise FusionDeclined(
            f"its scores are not a product with a constant scale, cap and masks; {SYMBOLIC_FLOATS}"
        )
    if len(mixes) != 1:
        raise FusionDeclined("other ops, such as dropout, lie between its softmax and its second product")
    product, out = scores.product, mixes[0]
    sizes = scores.sizes or shape(logits)
    if len(sizes) > 4 or not all(
        same_sizes(x[-2:], shape(product)[-2:]) for x in (sizes, shape(arg(out, 0)))
    ):
        raise FusionDeclined("its scores are not laid out as [batch, heads, queries, keys]")
    mask = combine(list(scores.masks), WindowBounds(), *sizes[-2:])
    backward = _softmax_backward(scores, softmax, out)
    leading = (1, 1, *sizes)[-4:-2]
    q, k, v = (_unflattened(fuser, x, leading, out) for x in (arg(product, 0), arg(product, 1), arg(out, 1)))
    k = arg(k, 0) if is_transpose(k) else fuser.emit(out, lambda x: x.mT, k)
    sinks = softmax.sinks and _by_query(fuser, softmax.sinks, (*leading, sizes[-2]), out)
    return AttentionMatch([q, k, v], out, scores.scale, scores.softcap, mask, backward, sinks)


def _by_query(fuser: "Fuser", column: fx.Node, rows: Sequence[Any], reader: fx.Node) -> fx.Node:
    """`column` has a value for each of `rows`. Where it only repeats them, it is taken as it was before."""
    if not same_sizes(shape(column)[:-1], rows):
        return fuser.emit(reader, lambda x: x.reshape(rows), column)
    source = origin(column, lambda x: x.target is aten.expand.default)
    return fuser.emit(reader, lambda x: x[(None,) * (4 - x.ndim)].squeeze(3), source)


def _unflattened(fuser: "Fuser", node: fx.Node, leading: Sequence[Any], reader: fx.Node) -> fx.Node:
    """An operand of `bmm` with its batch and heads apart, as it was before any copy that joined them."""
    sizes, earliest, step = (*leading, *shape(node)[-2:]), None, node
    while step.target in RESHAPES or step.target is aten.clone.default:
        step = arg(step, 0)
        earliest = step if same_sizes(shape(step), sizes) else earliest
    return earliest or fuser.emit(reader, lambda x: x.reshape(sizes), node)


def _only(nodes: list[fx.Node]) -> fx.Node | None:
    if len(nodes) > 1:
        raise FusionDeclined("its backward is not just attention's")
    return nodes[0] if nodes else None


def _softmax_backward(scores: Scores, softmax: Softmax, out: fx.Node) -> AttentionBackward | None:
    product, gradients = scores.product, gradients_of(softmax)
    grad_scores = _gradient_of_product(scores, softmax.scores, gradients.scores)
    dv = _only(products_of(softmax.weights, 0, transposed=True))
    grad_outs = [arg(dv, 1)] if dv else []
    dq = dk = dsinks = None
    if gradients.weights is not None and gradients.weights in products_of(arg(out, 1), 1, transposed=True):
        grad_outs.append(arg(gradients.weights, 0))
        dsinks = gradients.sinks
        if grad_scores is not None:
            dq = _only([x for x in products_of(grad_scores, 0) if x in products_of(arg(product, 1), 1, True)])
            dk = _only([x for x in products_of(grad_scores, 1) if x in products_of(arg(product, 0), 0, True)])
    if outlives([product], [out, dq, dk, dv, dsinks]) or len(set(map(origin, grad_outs))) > 1:
        raise FusionDeclined("other ops read its scores or weights, or a mask needs a gradient")
    dk_by_row = dk and _transposed_back(dk)
    transposes_keys = dk_by_row is None and dk is not None
    found = [dq, dk_by_row or dk, dv]
    return AttentionBackward(grad_outs[0], found, transposes_keys, dsinks) if grad_outs else None


def _gradient_of_product(scores: Scores, result: fx.Node, gradient: fx.Node | None) -> fx.Node | None:
    """`result` is the product after its scale, cap and masks, and has `gradient`."""
    product = scores.product
    probe = Probe(product, SOFTMAX)
    masks = [mask.seen.node if isinstance(mask, Fill) else mask for mask in scores.masks]
    if any(map(probe.depends_on_x, masks)):
        raise FusionDeclined("a mask is computed from its scores")
    for mask in masks:
        probe.assume(mask)
    if probe.value(result) is None:
        raise FusionDeclined("it does not compute in bfloat16, float16 or float32")
    if gradient is None:
        return None
    _, found = probe.gradients(result, [product], gradient)
    if found:
        return None if found[product].addends else found[product].node
    only_adds = (
        scores.scale == 1 and not scores.softcap and not any(isinstance(x, Fill) for x in scores.masks)
    )
    return gradient if only_adds else None


def _transposed_back(node: fx.Node) -> fx.Node | None:
    """Autograd computes the gradient of the transposed keys."""
    user = only_reader(last_spelling(node))
    return user if user is not None and is_transpose(user) else None


def skip_noop_permutes(fuser: "Fuser") -> None:
    """`einsum` wraps its product in permutes that only move dimensions of size 1, or undo each other."""
    products = fuser.graph.find_nodes(op="call_function", target=aten.bmm.default)
    for product in products:
        for node in sorted([*spellings(product, _is_view), *product.all_input_nodes], reverse=True):
            views = [node]
            while _is_view(views[-1]):
                views.append(arg(views[-1], 0))
            while views and not _is_dense(views[-1]):
                views.pop()
            if node.target in RESHAPES and _is_dense(node) and any(len(shape(x)) > 4 for x in views[1:-1]):
                view = fuser.emit(node, lambda x, like=node: x.view(shape(like)), views[-1])
                replace_node(node, view)
    if products:
        fuser.graph.eliminate_dead_code()


def _is_view(node: fx.Node) -> bool:
    return node.target in RESHAPES or node.target is aten.permute.default


def _is_dense(node: fx.Node) -> bool:
    sizes, strides = shape(node), value_of(node).stride()
    return all(same(size, 1) or same(strides[i], math.prod(sizes[i + 1 :])) for i, size in enumerate(sizes))
