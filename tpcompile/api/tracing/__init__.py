"""Traces a model's forward on fake tensors: no memory is used, and the model stays as it was."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from tpcompile.compat import (
    FakeTensorMode,
    OpOverload,
    as_if_compiling,
    own_buffers,
    own_parameters,
    schema_of,
    select_decomp_table,
    tree_leaves,
    tree_map_only,
)
from tpcompile.compiler.importing.experts.rewrite import replace_experts
from tpcompile.errors import ShardingError

from ..python_state import Snapshot
from .flex import FlexAsOneOp
from .reading import Reader
from .skipped import Siblings, detach_empty_results
from .values import Values

ExampleInputs: TypeAlias = Sequence[Any] | Mapping[str, Any] | torch.Tensor
Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
_WRITING_OPERATOR = re.compile(r"__(set|setitem|i(add|sub|mul|\w*div|mod|pow|and|or|xor|[lr]shift))__")


def trace(
    model: nn.Module, example_inputs: ExampleInputs
) -> tuple[fx.GraphModule, dict[fx.Node, nn.Parameter]]:
    """The graph in ATen ops, and the input node of each parameter."""
    arguments = _arguments(example_inputs)
    reader = Reader(Values(_tensors_in(arguments)))
    module: fx.GraphModule | None
    try:
        module = _trace(model, arguments, reader)
    except Exception as error:
        module = _trace_without_values(model, arguments) if reader.has_read else None
        if module is None:
            reason = str(error).strip().partition("\n")[0]
            raise ShardingError(
                f"The model cannot be traced with example_inputs: {type(error).__name__}: {reason}\n"
                "Check that the model runs on these inputs, and that those whose values it reads are not on "
                "'meta'. Or pass a plan instead."
            ) from error
    return module, dict(zip(module.graph.find_nodes(op="placeholder"), model.parameters(), strict=False))


def _trace_without_values(model: nn.Module, arguments: Arguments) -> fx.GraphModule | None:
    """Made-up values may fail a check of the model's. A check of a symbol passes, though a branch fails."""
    with contextlib.suppress(Exception):
        return _trace(model, arguments, None)
    return None


def _trace(model: nn.Module, arguments: Arguments, reader: Reader | None) -> fx.GraphModule:
    parameters, buffers = list(model.parameters()), list(model.buffers())
    given = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    real = list(dict.fromkeys([*parameters, *buffers, *given]))
    # The model and its inputs may be on `meta`, or not moved yet.
    devices = {tensor.device for tensor in real}
    device = devices.pop() if len(devices) == 1 and not real[0].is_meta else torch.device("cpu")
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    snapshot = Snapshot(model, arguments)

    def forward(*fakes: torch.Tensor) -> list[torch.Tensor]:
        fake_of = dict(zip(real, fakes, strict=True))
        args, kwargs = tree_map_only(torch.Tensor, fake_of.__getitem__, arguments)
        for module in model.modules():
            for table in (own_parameters(module), own_buffers(module)):
                table.update({name: fake_of[t] for name, t in table.items() if t is not None})
        with _UsingFakes(fake_of, snapshot.tensors), FlexAsOneOp(), _without_fused_layers():
            if reader is None:
                return _tensors_in(model(*args, **kwargs))
            for tensor in real[len(parameters) :]:
                reader.values.assign(fake_of[tensor], tensor)
            siblings = Siblings(model)
            with reader.reading(), siblings.noting_calls():
                output = model(*args, **kwargs)
                if reader.has_read:
                    siblings.run_skipped()
            return _tensors_in((output, siblings.outputs if reader.has_read else ()))

    try:
        with (
            mode,
            as_if_compiling(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            fakes = [torch.empty(t.shape, dtype=t.dtype, device=device) for t in real]
            module = make_fx(forward, select_decomp_table(), "fake", _allow_non_fake_inputs=True)(*fakes)
        if reader and reader.has_read:
            detach_empty_results(module.graph)
        replace_experts(module)  # first, since their writes go with them
        return _without_writes(module)  # it runs the writes again
    finally:
        snapshot.restore()


def _without_writes(module: fx.GraphModule) -> fx.GraphModule:
    """After `out[:, i] = y` or `x += y`, no edge of the graph leads from `y` to the readers. This adds it."""
    if not any(
        isinstance(x.target, OpOverload) and schema_of(x.target).is_mutable for x in module.graph.nodes
    ):
        return module
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    functional = torch.func.functionalize(fx.Interpreter(module).run)
    with contextlib.suppress(Exception), torch.no_grad():  # as for an op that has no functional form
        return make_fx(functional, select_decomp_table(), "fake", _allow_non_fake_inputs=True)(*inputs)
    return module


def _arguments(example_inputs: Any) -> Arguments:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    raise ShardingError(
        f"example_inputs is a {type(example_inputs).__name__}. "
        "Pass a tuple of the model's arguments, or a dict of its keyword arguments."
    )


class _UsingFakes(TorchFunctionMode):
    """Swaps in fakes wherever a tensor is held, and gives one to each `real` tensor that is written.

    The fake mode alone would run `steps += 1` on the real tensor, since no operand is fake.
    """

    def __init__(self, fake_of: dict[torch.Tensor, torch.Tensor], real: set[torch.Tensor]) -> None:
        super().__init__()
        self.fake_of, self.real = dict(fake_of), real

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for t in tree_leaves(_written(func, args, kwargs)):
            if isinstance(t, torch.Tensor) and t in self.real and t not in self.fake_of:
                self.fake_of[t] = t.clone()
        if any(isinstance(t, torch.Tensor) and t in self.fake_of for t in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(torch.Tensor, lambda t: self.fake_of.get(t, t), (args, kwargs))
        return func(*args, **kwargs)


def _written(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "").partition(".")[0]  # an ATen op's name ends with its overload
    is_in_place = _WRITING_OPERATOR.fullmatch(name) or (name.endswith("_") and not name.endswith("__"))
    return args[:1] if is_in_place or kwargs.get("inplace") else kwargs.get("out")


@contextlib.contextmanager
def _without_fused_layers() -> Iterator[None]:
    """With no gradients, `nn.MultiheadAttention` would be one op that hides its heads."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _tensors_in(output: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += _tensors_in(vars(leaf))
    return found
