"""What a compiled call and its checks need to know of Dynamo and autograd."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc

next_autograd_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
flatten_tensors: Callable[[list[torch.Tensor]], torch.Tensor] = torch._utils._flatten_dense_tensors
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage


def dynamic_argument() -> bool | None:
    """What `torch.compile` was given as `dynamic`, for the frame that is being compiled."""
    if not torch._dynamo.config.assume_static_by_default:
        return True
    return None if torch._dynamo.config.automatic_dynamic_shapes else False


def dynamo_recovers_from(error: BaseException) -> bool:
    """Whether Dynamo goes on after `error`, by tracing again, breaking the graph or running uncompiled."""
    signals = (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback)
    return isinstance(error, signals) or torch._dynamo.config.suppress_errors


def source_of(placeholder: fx.Node) -> str:
    """The expression that Dynamo reads an input from."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return placeholder.name if source is None else source.name


def is_python_number(placeholder: fx.Node) -> bool:
    """Dynamo passes a number that has changed between calls as a tensor."""
    argument = placeholder.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def compiled_backward_behind(values: Iterable[Any], first_number: int) -> Any:
    """Autograd's node for the graph that made or changed `values`, among those from `first_number` on."""
    nodes = [x.grad_fn for x in values if isinstance(x, torch.Tensor)]
    for node in nodes:
        if node is not None and node._sequence_nr() >= first_number:
            if node.name() == "CompiledFunctionBackward":
                return node
            nodes += [earlier for earlier, _ in node.next_functions]
    return None


def tensors_saved_by(node: Any) -> list[torch.Tensor]:
    """Without those that a hook has packed, such as a checkpoint's, which would recompute them."""
    return [saved.data for saved in node._raw_saved_tensors if saved.unpack_hook is None]


def with_uncompiled_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of the graph's backward.

    Where `backward()` is called inside a compiled function, Dynamo would go on to compile the code that
    makes a DTensor of each gradient, and fail at the second shape.
    """
    current: Callable[..., Any]

    def first(*args: Any) -> Any:
        nonlocal current
        first_number = next_autograd_number()
        results = run(*args)
        if node := compiled_backward_behind([*results, *args], first_number):
            function = node._forward_cls  # AOTAutograd makes one such class for each graph
            function.backward = staticmethod(torch.compiler.disable(function.backward))
        current = run
        return results

    current = first
    return lambda *args: current(*args)
