"""Keeps what PyTorch stores between runs from changing a rank's program."""

import contextlib
import hashlib
import operator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo import pgo
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import tls
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

import tpcompile_kernels
from tpcompile_kernels.files import source_digest

# Read on import, since an upgrade may replace the files while this process runs.
SOURCE_DIGEST = source_digest([Path(__file__).parents[1], Path(tpcompile_kernels.__file__).parent])


def with_full_key(module: fx.GraphModule, donated: list[int]) -> contextlib.AbstractContextManager[None]:
    """Adds to Inductor's key the inputs that it may overwrite, and each custom op's schema, tags and fake."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    facts = [
        (str(op._schema), sorted(map(str, op.tags)), list(map(_memory_of, tree_leaves(node.meta.get("val")))))
        for graph in graphs
        for node in graph.nodes
        if isinstance(op := node.target, OpOverload) and op.namespace not in ("aten", "prims")
    ]
    config: Any = torch.compiler.config
    digest = hashlib.sha256(repr((facts, donated)).encode()).hexdigest()
    return config.patch(cache_key_tag=config.cache_key_tag + digest)


def _memory_of(x: Any) -> Any:
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
    return (x.dtype, x.device, x.shape, x.stride(), x.storage_offset()) if is_dense else None


def forget_earlier_jobs() -> None:
    """Has Dynamo trace this frame again if it has read which of its sizes changed in an earlier job.

    Each rank has its own such file, or none. Ranks that run with `checks=False` would not notice that a
    length is dynamic on some of them only.
    """
    frame, loaded = getattr(tls, "current_tx", None), pgo._INIT_CODE_STATE
    if frame is None or not loaded:
        return
    wanted = pgo.CodeId.make(frame.f_code)  # later versions have one entry for each closure of the code
    place = operator.attrgetter("file_hash", "firstlineno", "name")
    if own := [key for key in loaded if place(key) == place(wanted)]:
        for key in own:
            del loaded[key]
            pgo.get_code_state().pop(key, None)
        raise TensorifyScalarRestartAnalysis  # the one restart that a backend may ask for
