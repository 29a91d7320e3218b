"""Dropout inside fused attention draws by the local head, so ranks would repeat each other's masks."""

from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..report import Note
from ..runtime.boundary import FROM_SHARDS, MARK, TO_SHARDS
from ..source import source_line


def _unfused_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*args, **kwargs)


def expose_attention_dropout(module: fx.GraphModule) -> list[Note]:
    """In a sharded Dynamo graph, writes out attention with dropout, so that its mask is an ordinary one."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [(part, node) for part in parts for node in part.graph.nodes]
    notes = []
    if any(node.target in (FROM_SHARDS, TO_SHARDS, MARK) for _, node in nodes):
        for part, node in nodes:
            if node.target is scaled_dot_product_attention and _dropout(node):
                node.target = _unfused_attention
                part.recompile()
                reason = "with dropout it runs unfused, so that every head has a mask of its own"
                notes.append(Note("attention", reason, source_line(node)))
    return notes


def _dropout(node: fx.Node) -> Any:
    return node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")
