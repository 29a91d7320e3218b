"""Rewrites of the one-device graph that keep its meaning and make its sharded form cheaper or more exact."""

import functools

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tpcompile.compat import aten, fx_graph_cse
from tpcompile.rules import shape_of
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS
from tpcompile.shards import accumulator_type

from ..ir.node import info, set_info
from ..ir.ops import CAST
from ..ir.program import (
    Program,
    arg,
    call_of,
    has_data_dependent_size,
    is_foreign_collective,
    is_tensor,
    phase_of,
    region_of,
    tensor_operands,
    value_of,
)
from ..ir.recorder import Recorder
from .packing import as_concatenation, merge_slices

_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten._scaled_mm.default)
_MAY_BE_PARTIAL = (*_SUMS, *_MATMULS, aten.embedding.default)
_PRODUCTS = (*_MATMULS, aten._grouped_mm.default)
_VIEWS_AND_CASTS = (aten.view.default, aten.permute.default, aten.alias.default, CAST)
_DISTINCT = "tpcompile_number"


def deduplicate(program: Program) -> None:
    """Eliminates common subexpressions here, where all ranks have one graph, and not in the partitioner.

    The model's own collectives stay apart: two that send the same from this rank may not from another.
    """
    program.graph.eliminate_dead_code()
    for number, node in enumerate(filter(is_foreign_collective, program.graph.nodes)):
        node.update_kwarg(_DISTINCT, number)
    program.module.graph = fx_graph_cse(program.graph)
    for node in program.graph.nodes:
        if _DISTINCT in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != _DISTINCT}


def canonicalize(program: Program) -> None:
    recorder = Recorder(program.graph, program.fake_mode)
    for node in list(program.graph.nodes):
        _bypass_empty(recorder, node)
        if node.target is aten.new_empty_strided.default:
            _drop_prototype(node)
        if node.target is FROM_SHARDS and program.token_axes:
            _bypass_round_trip(recorder, node)
    program.graph.eliminate_dead_code()
    for node in list(program.graph.nodes):
        merge_slices(node)
        if one_hot := _summed_one_hot(node):
            recorder.rewrite(node, torch.mul, *one_hot)
        elif node.target in _SUMS:
            _sum_in_fp32(recorder, node)
        elif addends := addends_of(node):
            _regroup(recorder, node, addends)
    program.graph.eliminate_dead_code()
    for node in program.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        _delay_reduction(node)


def _summed_one_hot(node: fx.Node) -> tuple[fx.Node, float] | None:
    """The two factors of each row's only entry, where `node` sums the rows of `nll_loss`'s gradient.

    As a sum it looks like much work, which propagation would split at the price of a collective.
    """
    if node.target is not aten.sum.dim_IntList or (product := arg(node, 0)).target is not aten.mul.Tensor:
        return None
    scatter, scale = product.args
    if scatter.target is not aten.scatter.value or not is_tensor(scale):
        return None
    zeros, dim, index, value = scatter.args
    is_one_hot = zeros.target is aten.full.default and arg(zeros, 1) == 0 and value_of(zeros).ndim == 2
    if not (is_one_hot and dim == 1 and node.args[1:] in (([1], True), ([-1], True))):
        return None
    column = value_of(node).shape
    are_columns = all(statically_known_true(sym_eq(value_of(x).shape, column)) for x in (index, scale))
    return (scale, value) if are_columns and value_of(scale).dtype == value_of(node).dtype else None


def _bypass_empty(recorder: Recorder, node: fx.Node) -> None:
    """An empty slice has no layout, and would force its neighbours to be replicated."""
    like = value_of(node)
    if node.target is aten.slice_scatter.default and _is_empty(value_of(arg(node, 1))):
        recorder.rewrite(node, torch.clone, arg(node, 0))
    elif node.target is aten.slice.Tensor and _is_empty(like) and not info(node).is_pinned:
        recorder.rewrite(node, lambda: torch.zeros(like.shape, dtype=like.dtype, device=like.device))


def _drop_prototype(node: fx.Node) -> None:
    """`x.new_empty_strided` reads nothing of `x`, whose layout should therefore not matter."""
    like = value_of(node)
    node.target, node.args = aten.empty_strided.default, node.args[1:]
    node.kwargs = {**node.kwargs, "dtype": like.dtype, "device": like.device}


def _bypass_round_trip(recorder: Recorder, node: fx.Node) -> None:
    """A KV cache that starts empty, as in training, returns what it was given, but gathers the tokens."""
    stored = arg(node, 0)
    while _is_identity(stored):
        stored = arg(stored, 0)
    if stored.target is TO_SHARDS and arg(stored, 1) == arg(node, 1):
        recorder.rewrite(node, torch.clone, arg(stored, 0))


def _is_identity(node: fx.Node) -> bool:
    if node.target is aten.slice.Tensor:  # the gradient of a `cat` with the empty cache
        return statically_known_true(sym_eq(value_of(node).shape, value_of(arg(node, 0)).shape))
    return node.target in (aten.clone.default, aten.alias.default)


def _is_empty(x: torch.Tensor) -> bool:
    return 0 in shape_of(x) and not has_data_dependent_size(x)


def _sum_in_fp32(recorder: Recorder, node: fx.Node) -> None:
    """The ranks' partial sums are then added in fp32, and the total is rounded once, as on one device."""
    call = call_of(node)
    dtype = call.result.dtype

    def widened(x: torch.Tensor) -> torch.Tensor:
        # Given a narrower dtype, a sum rounds its elements first, and a mean does not.
        x = x.to(dtype) if call.op.overloadpacket is aten.sum else x
        return call.with_operands([x]).run(dtype=torch.float32).to(dtype)

    if accumulator_type(dtype) != dtype:
        recorder.rewrite(node, widened, arg(node, 0))


def _is_plain_sum(node: fx.Node) -> bool:
    is_unscaled_add = node.target is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1
    if not is_unscaled_add or not all(map(is_tensor, node.args)):
        return False
    return len({(str(x.shape), x.dtype, x.device) for x in map(value_of, (node, *node.args))}) == 1


def _is_inner_addition(node: fx.Node) -> bool:
    """Whether this addition only feeds the next one of a chain."""
    if len(node.users) != 1 or not _is_plain_sum(node):
        return False
    (user,) = node.users
    return _is_plain_sum(user) and region_of(user) == region_of(node) and arg(user, 0) is not arg(user, 1)


def addends_of(root: fx.Node) -> list[fx.Node]:
    """`[a, b, c]` for the last addition of `a + b + c`, and empty for any other node."""
    addends: list[fx.Node] = []
    stack = tensor_operands(root) if _is_plain_sum(root) and not _is_inner_addition(root) else []
    while stack:
        node = stack.pop()
        if _is_inner_addition(node):
            stack += tensor_operands(node)
        else:
            addends.append(node)
    return addends[::-1]


def _regroup(recorder: Recorder, root: fx.Node, addends: list[fx.Node]) -> None:
    """Adds first the addends that may be partial, so that one all-reduce serves them all.

    The gradient of a block's input is `((residual + dq) + dk) + dv`, where the last three are partial.
    As written, each would be reduced before it is added. `residual + ((dq + dk) + dv)` needs one reduction.
    """
    partial = [addend for addend in addends if _may_be_partial(addend)]
    if concatenation := as_concatenation(addends):
        recorder.rewrite(root, torch.cat, *concatenation)
    elif 1 < len(partial) < len(addends) or (len(partial) > 1 and _widened_from(partial)):
        # Each addition follows its later operand, so that no addend lives longer than before.
        partial.sort()
        total = partial[0]
        for addend in partial[1:]:
            total = recorder.insert(max(addend, total).next, torch.add, total, addend, like=root)
        if dtype := _widened_from(partial):  # as under autocast. Their sum then travels in 16 bits too.
            total = recorder.insert(total.next, lambda x: x.to(dtype).to(x.dtype), total, like=root)
            set_info(arg(total, 0), rounds_partial=True)
        others = [addend for addend in addends if addend not in partial]
        recorder.rewrite(root, lambda *rest: functools.reduce(torch.add, rest), total, *others)


def _may_be_partial(node: fx.Node) -> bool:
    while node.target in _VIEWS_AND_CASTS and len(node.users) == 1:
        node = arg(node, 0)
    return node.target in _MAY_BE_PARTIAL


def _product_dtype(node: fx.Node) -> torch.dtype | None:
    """That of the product whose rows `node` has, perhaps rearranged or cast."""
    while node.target in (*_VIEWS_AND_CASTS, aten.index.Tensor, aten.index_put.default):
        node = arg(node, 2 if node.target is aten.index_put.default else 0)
    return value_of(node).dtype if node.target in _PRODUCTS else None


def _widened_from(addends: list[fx.Node]) -> torch.dtype | None:
    """The 16-bit dtype of the products from which all these fp32 addends were cast, if there is one."""
    dtype, *others = set(map(_product_dtype, addends))
    is_widened = dtype and not others and dtype != value_of(addends[0]).dtype == accumulator_type(dtype)
    return dtype if is_widened else None


def _delay_reduction(total: fx.Node) -> None:
    """Lets the ranks all-reduce a weighted sum of a product's rows, and not the rows themselves.

    A mixture of experts computes `(rows * weights).sum(1)`, with partial `rows` of `[tokens, k, width]`.
    Reducing after the sum sends k times less. But backward reads `rows` too, so propagation would reduce
    them at once, for both readers: `fans_out_partial` tells it not to. A cast to the product's dtype may
    also come before the reduction, since a row-parallel product rounds each rank's partial sum anyway.
    """
    weighted, ndim = arg(total, 0), value_of(arg(total, 0)).ndim
    if ndim < 3 or not arg(total, 1) or any(dim % ndim in (0, ndim - 1) for dim in arg(total, 1)):
        return
    while weighted.target in _VIEWS_AND_CASTS:
        weighted = arg(weighted, 0)
    for rows in tensor_operands(weighted) if weighted.target is aten.mul.Tensor else ():
        readers = [user for user in rows.users if phase_of(user) == phase_of(rows)]
        if (dtype := _product_dtype(rows)) and len(readers) == 1:
            set_info(rows, fans_out_partial=True)
            for user in total.users:
                if user.target is CAST and value_of(user).dtype == dtype:
                    set_info(user, rounds_partial=True)
