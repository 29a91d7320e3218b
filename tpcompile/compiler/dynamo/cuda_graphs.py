"""Decides which graphs that use a KV cache become CUDA graphs."""

import contextvars
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.api.report import Note
from tpcompile.compat.adoption import guard_condition
from tpcompile.compat.cuda_graphs import CAPTURE, NO_CAPTURE, captures, mark_static_address
from tpcompile.compiler.ir.dynamo_graph import example_of, outputs_of
from tpcompile.compiler.ir.result import CompileResult
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import TO_SHARDS

Run = Callable[..., Any]


is_decoding = contextvars.ContextVar("is_decoding", default=False)  # in one of `generate()`'s steps


def capture_only_steps(
    module: fx.GraphModule, settings: Mapping[str, Any], result: CompileResult
) -> tuple[Mapping[str, Any], Callable[[Run], Run]]:
    """Returns Inductor's settings for Dynamo's graph, and a decorator for the code compiled from it.

    The results of a CUDA graph last only until the next step, so a graph that makes a cache is not captured.
    One that updates a cache in place is captured only if the cache's tensors are marked as staying put.
    """
    is_on_gpu = any(getattr(example_of(node), "is_cuda", False) for node in module.graph.nodes)
    if is_on_gpu and not captures(settings):
        wanted = is_decoding.get()
        guard_condition(lambda: is_decoding.get() == wanted, "it is, or is not, a step of generate()")
        settings = {**settings, **CAPTURE} if wanted else settings
    if not (is_on_gpu or captures(settings)) or not (state := _new_cache_tensors(module)):
        return settings, lambda run: run
    if captures(settings):
        reason = "it makes a KV cache's tensors, which the next replay would overwrite"
        result.declined.append(Note("cuda_graphs", reason))

    def marking(run: Run, *args: Any) -> Any:
        results = run(*args)
        for i in state:
            mark_static_address(results[i])
        return results

    return {**settings, **NO_CAPTURE}, lambda run: functools.partial(marking, run)


def _new_cache_tensors(module: fx.GraphModule) -> list[int]:
    """The outputs that have the heads of a cache's shard, and with them those that may count its tokens."""
    splits = module.graph.find_nodes(op="call_function", target=TO_SHARDS)
    shards = [example_of(node) for node in splits if annotation_of(node.args[1]).role == "cache"]
    heads = {str(x.shape[1::2]): x.shape[1::2] for x in shards}.values()
    outputs = {i: x for i, x in enumerate(map(example_of, outputs_of(module))) if isinstance(x, torch.Tensor)}

    def is_cached(x: torch.Tensor) -> bool:
        fits = (
            all(statically_known_true(a == b) for a, b in zip(x.shape[1::2], y, strict=True)) for y in heads
        )
        return x.ndim == 4 and not x.requires_grad and any(fits)

    cached = [i for i, x in outputs.items() if is_cached(x)]
    return cached and cached + [i for i, x in outputs.items() if x.ndim <= 1 and x.dtype == torch.int64]
