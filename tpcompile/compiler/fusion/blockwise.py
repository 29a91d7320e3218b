"""Blockwise attention becomes the flash kernels, with one call for each span of a rank's queries.

The kernels take the band as arguments, shifted by the span's first position, and padding as a row of biases.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tpcompile.blockwise.formula import evaluate
from tpcompile.blockwise.ops import BLOCKWISE, BLOCKWISE_BACKWARD
from tpcompile.shards import join
from tpcompile_kernels import attention as kernels
from tpcompile_kernels.attention.workloads import AttentionWorkload

from ..ir.node import set_info
from ..ir.program import named_arguments, results_of, value_of
from ..ir.recorder import traced_size
from .attention import value_size_of
from .fuser import Fuser
from .matching import FusionDeclined, outlives, readers, same, shape


def fuse(fuser: Fuser) -> None:
    for node in fuser.find(BLOCKWISE):
        with fuser.attempt("attention", node):
            _replace(fuser, node)


def _spans(named: dict[str, Any]) -> Iterator[tuple[Any, Any, tuple[Any, ...]]]:
    """Each one's first row and number of rows, and the kernels' last arguments."""
    edges, offset = [value_of(edge) for edge in named["spans"]], 0
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        band = (
            None if named[name] is None else value_of(named[name]) + start for name in ("lowest", "highest")
        )
        yield offset, stop - start, (named["scale"], 0.0, *band, -math.inf)
        offset += stop - start


def _padding(fuser: Fuser, node: fx.Node, named: dict[str, Any]) -> fx.Node | None:
    terms, keys = named["terms"], shape(named["k"])[2]
    if not all(same(shape(term)[2], 1) for term in terms):
        raise FusionDeclined("its mask differs by query beyond a band, and the kernels would need it whole")

    def row(*values: Tensor) -> Tensor:
        return evaluate(named["formula"], values).float().expand(-1, -1, -1, keys)

    make = functools.partial(fuser.emit, node, row, *terms)
    return fuser.share((tuple(terms), named["formula"], str(keys)), make) if terms else None


def _replace(fuser: Fuser, node: fx.Node) -> None:
    named, results = named_arguments(node), results_of(node)
    inputs, spans, mask = [named[name] for name in "qkv"], list(_spans(named)), _padding(fuser, node, named)
    calls = readers(results[1], BLOCKWISE_BACKWARD, through=_hides_padding) if 1 in results else []
    if 0 not in results or outlives([results[1]] if 1 in results else [], calls):
        raise FusionDeclined("its backward is split otherwise than its forward")
    (q, k, v), (_, rows, (_, _, lowest, highest, _)) = map(value_of, inputs), spans[-1]
    fuser.require(
        inputs[0],
        kernels.attention_declines(q, k, v, value_of(mask)),
        AttentionWorkload,
        training=bool(calls),
        batch=q.shape[0],
        heads=q.shape[1],
        kv_heads=k.shape[1],
        q_length=rows,
        kv_length=k.shape[2],
        head_size=q.shape[3],
        value_size=value_size_of(q, v),
        causal=highest is not None,
        window=0 if lowest is None or highest is None else traced_size(highest - lowest + 1),
        mask="none" if mask is None else "padding",
    )

    def summarise(mask: Tensor) -> list[Tensor]:
        return [kernels.attention_mask_summary(mask, rows, *settings[2:]) for _, rows, settings in spans]

    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, summaries: Sequence[Any]) -> list[Tensor]:
        pairs = [
            kernels.attention_forward(q.narrow(2, first, rows), k, v, mask, summary, *settings)
            for (first, rows, settings), summary in zip(spans, summaries, strict=True)
        ]
        return [_joined([out for out, _ in pairs]), join([lse for _, lse in pairs], 2)]

    def gradients(
        by_query: Sequence[Tensor], k: Tensor, v: Tensor, mask: Any, summaries: Sequence[Any]
    ) -> Any:
        found = []
        for (first, rows, settings), summary in zip(spans, summaries, strict=True):
            grad_out, q, out, lse = (x.narrow(2, first, rows) for x in by_query)
            found.append(
                kernels.attention_backward(grad_out, q, k, v, out, lse.contiguous(), mask, summary, *settings)
            )
        dq, dk, dv = zip(*found, strict=True)
        return _joined(dq), functools.reduce(torch.add, dk), functools.reduce(torch.add, dv)

    make = functools.partial(fuser.emit, node, summarise, mask)
    summaries = fuser.share((mask, str(spans)), make) if mask else [None] * len(spans)
    # The kernels' log-sum-exp is in base 2. Only backward may read it, and `verify` must not compare it.
    if 1 in results:
        set_info(results[1], labels=frozenset())
    fuser.insert("attention_forward", forward, [*inputs, mask, summaries], [results[0], results.get(1)])
    if calls:
        backward = named_arguments(calls[0])
        by_query = [backward[name] for name in ("grad_out", "q", "out", "lse")]
        operands = [by_query, backward["k"], backward["v"], mask, summaries]
        fuser.insert(
            "attention_backward", gradients, operands, [results_of(calls[0]).get(i) for i in range(3)]
        )


def _hides_padding(node: fx.Node) -> bool:
    """Backward reads the statistics with those of padding set to 0."""
    return node.target is torch.ops.aten.where.self


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """With the heads side by side, as the kernels and the products around them have it."""
    return join([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)
