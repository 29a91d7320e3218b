"""Projections of one input become one GEMM, with their biases and RoPE in its epilogue."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from tpcompile.compat import aten
from tpcompile_kernels.projection import qkv_declines, qkv_forward
from tpcompile_kernels.projection.main_loop import MAX_PROJECTIONS
from tpcompile_kernels.projection.workloads import QkvWorkload

from ..ir.program import region_of, results_of, value_of
from .fuser import Fuser
from .matching import (
    RESHAPES,
    SPLITS,
    FusionDeclined,
    is_copy,
    origin,
    outlives,
    readers,
    row_count,
    same,
    shape,
)
from .projections import (
    PRODUCTS,
    Projection,
    described,
    fuse_gradients,
    is_trained,
    kernel_weights,
    projection_at,
    require_all_columns,
)
from .rotary import Embedding, embeddings, kernel_tables


def fuse(fuser: Fuser) -> None:
    rotated: dict[fx.Node, Embedding] = {}
    for embedding in embeddings(fuser):
        with fuser.attempt("rope", embedding.result):
            rotated[_source(embedding).result] = embedding
    groups: dict[Hashable, list[Projection]] = defaultdict(list)
    for product in fuser.find(*PRODUCTS):
        if whole := projection_at(product):
            key = (origin(whole.x), value_of(whole.x).dtype, region_of(product))
            groups[key] += _parts(whole, rotated)
    for group in groups.values():
        for start in range(0, len(group), MAX_PROJECTIONS):
            some = sorted(group[start : start + MAX_PROJECTIONS], key=lambda each: each.result not in rotated)
            if len(some) > 1 or some[0].result in rotated:
                with fuser.attempt("qkv", some[0].product):
                    _replace(fuser, some, [rotated[each.result] for each in some if each.result in rotated])
                    fuse_gradients(fuser, "qkv", some)


def _source(embedding: Embedding) -> Projection:
    heads = embedding.heads
    source = projection_at(origin(heads, lambda node: node.target in RESHAPES or is_copy(node)))
    if source is None or not same(row_count(source.result), shape(heads)[0] * shape(heads)[1]):
        raise FusionDeclined("other ops, such as a norm or a collective, lie between it and its projection")
    if not all(same(table.sizes[table.order.index(2)], 1) for table in embedding.rotation.tables):
        raise FusionDeclined("its angles differ from head to head")
    if outlives([source.result], [embedding.result]):
        raise FusionDeclined("other ops read its input, or its tables need a gradient")
    return source


def _parts(whole: Projection, rotated: dict[fx.Node, Embedding]) -> list[Projection]:
    """A weight that holds q, k and v is taken in those parts, if that lets one of them be rotated."""
    for candidates in (
        readers(whole.result, aten.add.Tensor),
        readers(whole.result, aten.slice.Tensor),
        _splits(whole),
    ):
        parts = [part for node in candidates if (part := projection_at(node)) and part.features]
        results = [part.result for part in parts]
        if not rotated.keys().isdisjoint(results) and not outlives([whole.result], results):
            return parts
    return [whole]


def _splits(whole: Projection) -> list[fx.Node]:
    splits = readers(whole.result, *SPLITS)
    return [part for split in splits for part in results_of(split).values()]


def _tables(fuser: Fuser, embedding: Embedding, anchor: fx.Node) -> list[fx.Node]:
    rotation, tokens = embedding.rotation, tuple(shape(embedding.heads)[:2])
    nodes = [table.node for table in rotation.tables]
    fuser.bring_before(anchor, nodes)
    make = functools.partial(kernel_tables, rotation, tokens)
    return fuser.share((rotation, str(tokens)), lambda: fuser.emit(anchor, make, *nodes))


def _replace(fuser: Fuser, projections: list[Projection], rotated: list[Embedding]) -> None:
    require_all_columns(projections)
    x, anchor = projections[0].x, min(each.product for each in projections)
    declines = functools.partial(qkv_declines, value_of(x), kernel_weights(projections))
    tables: list[Any] = [None, None]
    settings: dict[str, Any] = {"rotated": 0, "head_size": 0, "interleaved": False}
    if rotated:
        with fuser.attempt("rope", rotated[0].result):
            if len({(each.rotation, str(shape(each.heads)[:2])) for each in rotated}) > 1:
                raise FusionDeclined("the projections of one input are rotated differently")
            rotation, found = rotated[0].rotation, _tables(fuser, rotated[0], anchor)
            wanted: dict[str, Any] = {
                "rotated": len(rotated),
                "head_size": rotation.head_size,
                "interleaved": rotation.interleaved,
            }
            if reason := declines(value_of(found[0]), **wanted):
                raise FusionDeclined(reason)
            tables, settings = found, wanted
    rotated = rotated[: settings["rotated"]]
    fuser.require(
        x,
        declines(),
        QkvWorkload,
        training=is_trained(projections),
        features=tuple(each.features for each in projections),
        rotary_size=rotated[0].rotation.size if rotated else 0,
        **settings,
        **described(projections),
    )

    def kernel(x: Tensor, weights: list[Tensor], biases: list[Any], cos: Any, sin: Any) -> list[Tensor]:
        weights = [each.own_weight(weight) for each, weight in zip(projections, weights, strict=True)]
        biases = [each.own_bias(bias) for each, bias in zip(projections, biases, strict=True)]
        results = qkv_forward(x, weights, biases, cos, sin, **settings)
        for i, each in enumerate(rotated):
            results[i] = results[i].view(shape(each.heads)).permute(*each.order, 3)
        return results

    operands = [x, [each.weight for each in projections], [each.bias for each in projections], *tables]
    replaces = [each.result for each in rotated] + [each.result for each in projections[len(rotated) :]]
    fuser.insert("qkv_rope_forward" if rotated else "qkv_forward", kernel, operands, replaces, anchor)
