"""What decides whether Inductor captures a graph as CUDA graphs, and where it partitions it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import mark_static_address  # noqa: F401

from .patches import partitioning_every_op

CAPTURE, NO_CAPTURE = {"triton.cudagraphs": True}, {"triton.cudagraphs": False}
NOT_CAPTURED = "tpcompile_not_captured"  # in a half's `meta`: the ops that keep it from being captured


def captures(settings: Mapping[str, Any] | None = None) -> bool:
    return bool((settings or {}).get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs))


def capture_patches(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Later versions of Inductor put waits off, also past the end of a CUDA graph."""
    delays = hasattr(torch._inductor.config.aten_distributed_optimizations, "enable_simple_overlap")
    setting = "aten_distributed_optimizations.enable_simple_overlap"
    return {setting: False} if delays and captures(settings) else {}


@contextlib.contextmanager
def leaving_out_of_capture(half: fx.GraphModule) -> Iterator[None]:
    """For a half marked `NOT_CAPTURED`. Partitioning off every op keeps Inductor's count of steps right."""
    if not (ops := half.meta.get(NOT_CAPTURED)):
        yield
        return
    names = sorted(op.name() for op in ops)  # they set it apart in Inductor's cache
    with (
        torch._inductor.config.patch(graph_partition=True, custom_should_partition_ops=names),
        partitioning_every_op("it waits on the host"),
    ):
        yield


def is_uncapturable(node: fx.Node) -> bool:
    """Apart from its devices."""
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    branches = node.target in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)
    return branches or bool(node.meta.get("unbacked_bindings")) or is_cudagraph_unsafe_fx_node(node)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


@contextlib.contextmanager
def allowing_recompiles(count: int) -> Iterator[None]:
    """Past its limit, Dynamo would run a function uncompiled."""
    config: Any = torch._dynamo.config
    before = config.recompile_limit
    config.recompile_limit = max(count, before)  # each `config.patch` would leak a context variable
    try:
        yield
    finally:
        config.recompile_limit = before
