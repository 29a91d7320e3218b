"""Decides which graphs that use a KV cache become CUDA graphs."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tpcompile.api.report import Note
from tpcompile.compat.compilers import inductor_modes
from tpcompile.compat.cuda_graphs import CAPTURE, NO_CAPTURE, captures, mark_static_address
from tpcompile.compat.guards import guard_condition
from tpcompile.errors import ShardingError, suggestion
from tpcompile.integrations.transformers.generation import is_decoding
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import TO_SHARDS

from ..ir.dynamo_graph import example_of, outputs_of
from .compilation import Compilation, Run


def choose_cuda_graphs(compilation: Compilation) -> None:
    """Sets Inductor's mode, and captures the steps of `generate()` even without one.

    The results of a CUDA graph last only until the next step, so a graph that makes a cache is not captured.
    One that updates a cache in place is captured only if the cache's tensors are marked as staying put.
    """
    module, settings = compilation.module, _inductor_settings(compilation.mode)
    is_on_gpu = any(getattr(example_of(node), "is_cuda", False) for node in module.graph.nodes)
    if is_on_gpu and not captures(settings):
        wanted = is_decoding.get()
        guard_condition(lambda: is_decoding.get() == wanted, "it is, or is not, a step of generate()")
        settings = {**settings, **CAPTURE} if wanted else settings
    if (is_on_gpu or captures(settings)) and (outputs := _new_cache_tensors(module)):
        if captures(settings):
            reason = "it makes a KV cache's tensors, which the next replay would overwrite"
            compilation.result.declined.append(Note("cuda_graphs", reason))
        compilation.call.cache_outputs, settings = outputs, {**settings, **NO_CAPTURE}
    compilation.settings = settings


def mark_cache_static(compilation: Compilation, run: Run) -> Run:
    positions = compilation.call.cache_outputs

    def marking(*args: Any) -> Any:
        results = run(*args)
        for i in positions:
            mark_static_address(results[i])
        return results

    return marking if positions else run


def _inductor_settings(mode: str | None) -> dict[str, Any]:
    modes = inductor_modes()
    if (mode or "default") not in modes:
        raise ShardingError(f"There is no mode {mode!r}. {suggestion(mode, modes)}")
    return modes[mode or "default"]


def _new_cache_tensors(module: fx.GraphModule) -> list[int]:
    """The outputs that have the heads of a cache's shard, and with them those that may count its tokens."""
    splits = module.graph.find_nodes(op="call_function", target=TO_SHARDS)
    shards = [example_of(node) for node in splits if annotation_of(node.args[1]).kind == "cache"]
    heads = {str(x.shape[1::2]): x.shape[1::2] for x in shards}.values()
    outputs = {i: x for i, x in enumerate(map(example_of, outputs_of(module))) if isinstance(x, torch.Tensor)}

    def is_cached(x: torch.Tensor) -> bool:
        fits = (statically_known_true(sym_eq(x.shape[1::2], y)) for y in heads)
        return x.ndim == 4 and not x.requires_grad and any(fits)

    cached = [i for i, x in outputs.items() if is_cached(x)]
    return cached and cached + [i for i, x in outputs.items() if x.ndim <= 1 and x.dtype == torch.int64]
