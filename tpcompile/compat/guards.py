"""What Dynamo traces and guards."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.distributed._functional_collectives import AsyncCollectiveTensor


def real_object(traced: Any) -> Any:
    """Dynamo hands some objects, such as a mesh, to constant functions inside a wrapper."""
    return getattr(traced, "real_obj", traced)


def guard_attribute(placeholder: fx.Node, name: str, value: object) -> None:
    """Recompiles when a graph input gains, loses or changes an attribute. None means absent."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    if source is None:
        return
    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        install_guard(source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    else:  # torch 2.11
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.HASATTR))
    if value is not None:
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.EQUALS_MATCH))


def merge_spec_guards(placeholders: Sequence[fx.Node]) -> None:
    """Checks the mesh, placements and full shape of each of these static DTensors with one quick guard.

    Dynamo's own are several calls into Python for each, on every call of the model, and they leave out the
    full shape, which a shard does not reveal.
    """
    sources = [node.meta["grapharg"].source for node in placeholders if "grapharg" in node.meta]
    specs, placements, meshes = (
        {AttrSource(source, name) for source in sources} for name in ("_spec", "placements", "device_mesh")
    )

    def is_within(source: Any, roots: set[AttrSource]) -> bool:
        return source in roots or (hasattr(source, "base") and is_within(source.base, roots))

    def is_implied(guard: Any) -> bool:
        source, other = guard.originating_source, getattr(guard.create_fn, "keywords", {}).get("source_b")
        if other is not None:  # a guard that two sources hold one object
            return all(x in meshes or is_within(x, placements) for x in (source, other))
        is_spec_match = source in specs and guard.create_fn is GuardBuilder.DTENSOR_SPEC_MATCH
        return is_spec_match or is_within(source, placements)

    guards = TracingContext.get().guards_context.dynamo_guards.inner
    for guard in [guard for guard in guards if is_implied(guard)]:
        guards.discard(guard)
    for source in sources:
        install_guard(AttrSource(source, "_spec").make_guard(_spec_is_unchanged))


def _spec_is_unchanged(builder: Any, guard: Any) -> None:
    expected = copy.copy(builder.get(guard))
    expected_hash = hash(expected)

    def check(spec: Any) -> bool:
        if spec._hash == expected_hash:
            return True
        hash(spec)  # fills `_hash`, so that the next call takes the quick path
        return spec == expected

    manager = builder.get_guard_manager(guard)
    manager.add_lambda_guard(check, [f"{guard.name} == {expected}"], guard.user_stack)


def stand_for_local_tensor(placeholder: Any) -> None:
    """Makes a DTensor input of Dynamo's graph an input for its shard."""
    placeholder.meta["example_value"] = placeholder.meta["example_value"]._local_tensor
    placeholder._dynamo_source = AttrSource(placeholder._dynamo_source, "_local_tensor")
    placeholder.type = None


def with_local_tensors(arguments: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    unwrapped = list(arguments)
    for i in positions:
        unwrapped[i] = unwrapped[i]._local_tensor
    return unwrapped


def trace_as_contents_of(wrapper: AsyncCollectiveTensor) -> torch.Tensor:
    """A plain example input, with the dynamic sizes that Dynamo gave the wrapper. Nothing is waited for."""
    plain = wrapper.elem.detach().requires_grad_(wrapper.requires_grad)
    if (context := TracingContext.try_get()) and wrapper in context.tensor_to_context:
        context.tensor_to_context[plain] = context.tensor_to_context[wrapper].inner_contexts["elem"]
    return plain


def guard_condition(holds: Callable[[], bool], description: str) -> None:
    """Has Dynamo compile the present frame again once `holds` turns false."""

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], guard.user_stack)

    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(add))


# AOTAutograd keeps the bodies of these as graphs of their own, and they take no DTensor.
_OPAQUE = (
    *("cond", "switch", "while_loop", "while_loop_stack_output"),
    *("scan", "associative_scan", "map_impl", "flex_attention"),
    *(["invoke_subgraph"] if torch.__version__ < "2.12" else []),  # later compile regions do take one
)


@torch.compiler.assume_constant_result
def leave_bodies() -> bool:
    """Whether Dynamo was in such a body. If so, it traces outside them all until `return_to_bodies`."""
    tracers: list[Any] = InstructionTranslator.current_tx().output.tracers
    opaque = [tracer for tracer in tracers if getattr(tracer.source_target, "__name__", "") in _OPAQUE]
    if opaque:
        tracers.append(opaque[0].parent)
    return bool(opaque)


@torch.compiler.assume_constant_result
def return_to_bodies() -> bool:
    InstructionTranslator.current_tx().output.tracers.pop()
    return True


@torch.compiler.assume_constant_result
def caller_wants_the_gradient() -> bool:
    """Whether the code that called the getter which Dynamo is tracing goes straight on to `.grad`."""
    caller: Any = getattr(InstructionTranslator.current_tx().output.current_tx, "parent", None)
    following = caller and caller.instructions[caller.instruction_pointer]
    return bool(following) and following.opname in ("LOAD_ATTR", "STORE_ATTR") and following.argval == "grad"
