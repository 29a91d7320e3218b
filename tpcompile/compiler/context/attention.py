"""Chooses what each attention exchanges, and makes it blockwise where SDPA would need a dense mask."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from tpcompile.api.report import Note
from tpcompile.blockwise.ops import blockwise_attention, blockwise_attention_backward
from tpcompile.compat import ATTENTION_OPS
from tpcompile.layout import Digit, Split
from tpcompile.layout import ranges as sets
from tpcompile.rules.flex import FLEX, FLEX_BACKWARD

from ..cost.attention import Heads
from ..fusion.attention_match import AttentionMatch, calls_of, drop_mask, match_sdpa, with_grouped_heads
from ..fusion.matching import FusionDeclined, drop_idle_views, same, shape
from ..ir.node import set_info
from ..ir.program import Program, arg, erase_with_users
from ..ir.recorder import Recorder
from ..ir.source import source_line
from .masks import MaskFormula, formula_of


def prepare_attention(program: Program) -> None:
    graph = program.graph
    targets = (*ATTENTION_OPS, FLEX, FLEX_BACKWARD)
    nodes = [node for node in graph.nodes if node.target in targets and len(shape(arg(node, 0))) == 4]
    if nodes and program.has_backward and all(same(shape(arg(node, 0))[0], 1) for node in nodes):
        # A single sequence leaves the replicas nothing else to share.
        program.batch_axes, program.context_axes = (), program.token_axes
    if not program.context_axes or not nodes:
        return
    drop_idle_views(graph)
    rewriter = _Rewriter(program)
    for node in (node for node in nodes if not same(shape(arg(node, 0))[2], 1)):
        if node.target not in ATTENTION_OPS:
            rewriter.split_flex(node)
            continue
        try:
            rewriter.rewrite(node)
        except FusionDeclined as reason:
            note = Note("context_parallel", f"attention keeps its whole mask: {reason}", source_line(node))
            program.result.declined.append(note)
    graph.eliminate_dead_code()


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.program, self.recorder = program, Recorder(program.graph, program.fake_mode)
        self.formulas: dict[Hashable, MaskFormula] = {}  # layers share their masks
        self.tensor_ranks = math.prod(axis.size for axis in program.tensor_axes())

    def rewrite(self, node: fx.Node) -> None:
        written = match_sdpa(node)
        match = with_grouped_heads(written, self.recorder.insert)
        heads = self._head_split(match.inputs[0], match.inputs[1], may_gather_keys=True)
        if heads and drop_mask(node, written):
            calls = calls_of(node)
        else:
            calls = self._make_blockwise(node, match)
            self.program.has_causal_queries |= not heads and match.mask.band.window_right is not None
        for call in calls:
            set_info(call, head_split=heads)

    def split_flex(self, node: fx.Node) -> None:
        """Its block mask is made for the whole sequence, so the ranks can only share out the heads."""
        heads = self._head_split(arg(node, 0), arg(node, 1), may_gather_keys=False)
        set_info(node, head_split=heads)
        if heads is None and node.target is FLEX:
            reason = "it has too few key heads for the context axes, so it runs on the gathered sequence"
            self.program.result.fallbacks.append(Note("flex_attention", reason, source_line(node)))

    def _head_split(self, query: fx.Node, key: fx.Node, may_gather_keys: bool) -> Split | None:
        """How the context axes split the queries' heads. None if they cannot, or gathering keys is better."""
        (_, queries, _, size), keys = shape(query), shape(key)[1]
        axes, tensor_ranks = self.program.context_axes, self.tensor_ranks
        ranks = math.prod(axis.size for axis in axes)
        if not isinstance(queries, int) or not isinstance(keys, int) or keys % tensor_ranks:
            return None
        own = Heads(queries // tensor_ranks, keys // tensor_ranks, size)
        is_slower = own.seconds_exchanging_heads(ranks) > own.seconds_exchanging_keys(ranks)
        if own.keys < ranks or (may_gather_keys and is_slower):
            return None
        edges = [-(-own.keys * rank // ranks) for rank in range(ranks + 1)]
        shares = tuple(sets.union([edge]) for edge in itertools.pairwise(edges))
        return Split(1, Digit(queries // keys, own.keys), axes, shares)

    def _make_blockwise(self, node: fx.Node, match: AttentionMatch) -> list[fx.Node]:
        """Returns the new calls."""
        mask, queries, keys = match.mask, shape(match.inputs[0])[2], shape(match.inputs[1])[2]
        if (key := (mask.conditions, mask.biases, str(keys))) not in self.formulas:
            self.formulas[key] = formula_of(mask, keys, self.recorder, node)
        terms, text = self.formulas[key]
        settings = (text, [0, queries], queries, *mask.band.diagonals, float(match.scale))

        def forward(*tensors: Any) -> tuple[Tensor, ...]:
            return blockwise_attention(*tensors, *settings)

        def backward(grad_out: Tensor, out: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
            return blockwise_attention_backward(grad_out.reshape(out.shape), out, *tensors, *settings)

        out, lse = self.recorder.insert(node, forward, *match.inputs, terms)
        calls, replaced = [arg(out, 0)], [(match.out, out)]
        if match.backward:
            operands = match.backward.grad_out, out, lse, *match.inputs, terms
            gradients = self.recorder.insert(calls_of(node)[1], backward, *operands)
            calls.append(arg(gradients[0], 0))
            replaced += [
                (old, new) for old, new in zip(match.backward.gradients, gradients, strict=True) if old
            ]
        for old, new in replaced:
            self.recorder.rewrite(old, lambda x, old=old: x.reshape(shape(old)), new)
        erase_with_users(node)
        return calls
