"""Dropout inside fused attention draws by the local head, so ranks would repeat each other's masks."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tpcompile.api.report import Note
from tpcompile.compat import aten
from tpcompile.runtime.boundary import FROM_SHARDS, MARK, TO_SHARDS

from ..ir.dynamo_graph import all_nodes, parts_of
from ..ir.source import source_line
from .compilation import Compilation

# The calls that may choose a fused attention. Each drops out if these arguments, by position, are all true.
_DROPOUT_ARGUMENTS: dict[Any, dict[int, str]] = {
    F.scaled_dot_product_attention: {4: "dropout_p"},
    aten.scaled_dot_product_attention: {4: "dropout_p"},
    aten.scaled_dot_product_attention.default: {4: "dropout_p"},
    F.multi_head_attention_forward: {10: "dropout_p", 13: "training"},
}
_DEFAULTS = {"dropout_p": 0.0, "training": True}


def expose_attention_dropout(compilation: Compilation) -> None:
    """In a sharded Dynamo graph, writes out attention with dropout, so that its mask is an ordinary one."""
    nodes = all_nodes(compilation.module)
    is_sharded = any(node.target in (FROM_SHARDS, TO_SHARDS, MARK) for node in nodes)
    calls: list[Any] = [node for node in nodes if is_sharded and _drops_out(node)]
    for call in calls:
        call.target = _unfused(call.target)
    for part in parts_of(compilation.module) if calls else ():
        part.recompile()
    reason = "with dropout it runs unfused, so that every head has a mask of its own"
    compilation.result.declined += [Note("attention", reason, source_line(call)) for call in calls]


def _drops_out(node: fx.Node) -> bool:
    return node.target in _DROPOUT_ARGUMENTS and all(
        node.args[position] if position < len(node.args) else node.kwargs.get(name, _DEFAULTS[name])
        for position, name in _DROPOUT_ARGUMENTS[node.target].items()
    )


def _unfused(attend: Callable[..., Any]) -> Callable[..., Any]:
    def unfused_attention(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*args, **kwargs)

    return unfused_attention
