"""Traces the layers that the example's values skip, such as the experts that none of its tokens chose."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from tpcompile.compat import aten, tree_leaves
from tpcompile.compiler.ir.program import value_of


class Siblings:
    """The layers in a model's lists. One that is skipped can run on the inputs of another of its class."""

    def __init__(self, model: nn.Module) -> None:
        lists = (module for module in model.modules() if isinstance(module, nn.ModuleList | nn.ModuleDict))
        self._lists = [list(module.children()) for module in lists]
        self._calls: dict[nn.Module, tuple[Any, Any]] = {}
        # Dynamo compiles the layers of a loop with a graph break one by one, so each returns whole tensors.
        self.outputs: list[Any] = []

    @contextlib.contextmanager
    def noting_calls(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in (layer for layers in self._lists for layer in layers):
                stack.enter_context(layer.register_forward_hook(self._note, with_kwargs=True))
            yield

    def run_skipped(self) -> None:
        """Outer lists come first, since a skipped layer may hold a list."""
        for layers in self._lists:
            calls = {type(layer): self._calls[layer] for layer in layers if layer in self._calls}
            for layer in (layer for layer in layers if layer not in self._calls and type(layer) in calls):
                args, kwargs = calls[type(layer)]
                with contextlib.suppress(Exception):  # if the inputs do not suit it, it stays unused
                    layer(*args, **kwargs)

    def _note(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not any(map(_is_empty, tree_leaves((args, kwargs)))):
            self._calls.setdefault(layer, (args, kwargs))
            self.outputs.append(output)


def detach_empty_results(graph: fx.Graph) -> None:
    """No op on an empty tensor can be split. An expert's product with no tokens must not count as a use."""
    for node in graph.nodes:
        if node.op == "call_function" and _is_empty(x := value_of(node)):
            node.target, node.args, node.kwargs = (
                aten.empty.memory_format,
                (list(x.shape),),
                {"dtype": x.dtype, "device": x.device},
            )


def _is_empty(x: object) -> bool:
    return isinstance(x, torch.Tensor) and any(type(size) is int and not size for size in x.shape)
