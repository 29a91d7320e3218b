"""What Dynamo traces and guards."""

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._guards import TracingContext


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
