"""Where a graph and its inputs stand in the user's program, and what code its nodes became."""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

# Whether it is the backward half, its code, and the names of the nodes behind each of its calls.
CodeListener = Callable[[bool, str, dict[str, list[str]]], None]
_listener = contextvars.ContextVar[CodeListener | None]("listener", default=None)


def input_sources(traced: fx.Graph, joint: fx.Graph) -> dict[str, str]:
    """For the inputs of `joint` that are Dynamo's, the expression that Dynamo reads each from."""
    given, names = traced.find_nodes(op="placeholder"), {}
    for node in joint.find_nodes(op="placeholder"):
        label: Any = node.meta.get("desc")
        part = ""
        while hasattr(label, "base"):  # something inside a tensor subclass
            label, part = label.base, f".{getattr(label, 'attr', 'size')}{part}"
        if isinstance(label, PlainAOTInput) and (source := getattr(given[label.idx], "_dynamo_source", None)):
            names[node.name] = source.name + part.replace("._local_tensor", "")
    return names


def is_restart(error: BaseException) -> bool:
    """Dynamo's way to trace a frame again, which is no failure."""
    return isinstance(error, RestartAnalysis)


def custom_op_body(name: str) -> Callable[..., Any] | None:
    definition = OPDEFS.get(name)
    return definition._init_fn if definition else None


@contextlib.contextmanager
def listening_to_inductor(listener: CodeListener) -> Iterator[None]:
    """Inductor notes the origins of its kernels, and keeps the notes with the code in its cache."""
    config: Any = torch.compiler.config
    with (
        torch._inductor.config.patch({"trace.provenance_tracking_level": 2}),
        # torch 2.11 would otherwise take an entry that was cached without the notes.
        config.patch(cache_key_tag=f"{config.cache_key_tag}+origins"),
    ):
        token = _listener.set(listener)
        try:
            yield
        finally:
            _listener.reset(token)


def tell_listener(compiled: Any, is_backward: bool) -> None:
    """`compiled` is what Inductor made of a half."""
    if (listener := _listener.get()) and (code := getattr(compiled, "source_code", None)):
        origins = json.loads(getattr(compiled, "inductor_provenance_mapping_str", None) or "{}")
        listener(is_backward, code, origins.get("cppCodeToPost", {}))


def input_number(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph a tensor input of the joint graph is, or is the shard of."""
    label = placeholder.meta.get("desc")
    while isinstance(label, SubclassGetAttrAOTInput):
        label = label.base
    is_tensor = isinstance(placeholder.meta.get("val"), torch.Tensor)
    return label.idx if is_tensor and isinstance(label, PlainAOTInput) else None


def graph_break_of(module: fx.GraphModule) -> str | None:
    """Why and where Dynamo ended this graph, if its function goes on."""
    why = getattr(module, "compile_subgraph_reason", None)
    if why is None or not why.graph_break:
        return None
    place = f" ({why.user_stack[-1].filename}:{why.user_stack[-1].lineno})" if why.user_stack else ""
    return why.reason.strip().partition("\n")[0] + place


def needs_values(error: BaseException | None) -> bool:
    return isinstance(error, DataDependentOutputException | GuardOnDataDependentSymNode)
