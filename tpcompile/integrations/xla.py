"""`torch.ops.tpcompile.dynamo_mark_sharding`: `mark_sharding` with the arguments of torch_xla's op."""

import ast
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from tpcompile.api.limits import MAX_CHARACTERS, mesh_excess
from tpcompile.api.marks import kind_of, record_mark
from tpcompile.api.specs import shards_from_spec
from tpcompile.compat import is_fake
from tpcompile.compiler.ir.dynamo_graph import parts_of
from tpcompile.compiler.ir.source import source_line
from tpcompile.errors import ShardingError, brief
from tpcompile.runtime.annotation import Annotation, annotation_of, text_of
from tpcompile.runtime.boundary import MARK
from tpcompile.runtime.collectives import Group
from tpcompile.runtime.mesh import MeshAxis, axis_through, lacks_its_group

_ARGUMENTS = ("t", "device_ids", "mesh_shape", "axis_names", "partition_spec")
_EXAMPLE = "\"('data', 'model')\" or \"None\""

_library = torch.library.Library("tpcompile", "FRAGMENT")
_library.define(
    "dynamo_mark_sharding(Tensor(a) t, int[] device_ids, int[] mesh_shape, str axis_names, "
    "str partition_spec) -> Tensor(a)"
)
_OPS = (torch.ops.tpcompile.dynamo_mark_sharding, torch.ops.tpcompile.dynamo_mark_sharding.default)
for _op in _OPS:
    torch.fx.node.has_side_effect(_op)


def _run_eagerly(t: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """In a trace it only returns `t`: the backend reads the call off Dynamo's graph."""
    if not is_fake(t) and (text := _describe(t, *arguments, needs_ranks=False)):
        record_mark(t, text)
    return t


_library.impl("dynamo_mark_sharding", _run_eagerly, "CompositeImplicitAutograd")


def lower_xla_marks(module: fx.GraphModule) -> list[MeshAxis]:
    """Turns the calls in Dynamo's graph into marks. Returns their axes that have no process group yet."""
    axes: list[MeshAxis] = []
    for part in parts_of(module):
        calls = [node for node in part.graph.nodes if node.target in _OPS]
        for call in calls:
            _lower(call)
        if calls:
            part.recompile()
        for mark in part.graph.find_nodes(op="call_function", target=MARK):
            axes += filter(lacks_its_group, annotation_of(mark.args[1]).mesh)
    return axes


def _lower(call: fx.Node) -> None:
    given: dict[str, Any] = dict(zip(_ARGUMENTS, call.args, strict=False)) | dict(call.kwargs)
    values: Any = fx.map_arg([given[name] for name in _ARGUMENTS], lambda node: node.meta["example_value"])
    try:
        text = _describe(*values, needs_ranks=True)
    except ShardingError as error:
        raise ShardingError(f"{error} ({source_line(call)})") from None
    call.replace_all_uses_with(given["t"])
    if text is None:
        call.graph.erase_node(call)
    else:
        call.target, call.args, call.kwargs = MARK, (given["t"], text), {}
        call.meta["example_value"] = None


def _describe(
    t: torch.Tensor,
    device_ids: Sequence[int],
    mesh_shape: Sequence[int],
    axis_names: str,
    partition_spec: str,
    *,
    needs_ranks: bool,
) -> str | None:
    """The mark, or None on one device. Uncompiled code with no process group is on one device."""
    ids, shape = [int(n) for n in device_ids], [int(n) for n in mesh_shape]
    try:
        kind = kind_of(t)
        names, spec = _literal("axis_names", axis_names), _literal("partition_spec", partition_spec)
        if excess := mesh_excess(shape):
            raise ShardingError(f"mesh_shape {excess}.")
        names = _checked_names(names, shape)
        _check_devices(ids, shape)
        unbound = tuple(
            MeshAxis(name, (0,) * size, 0, Group("", ()), "") for name, size in zip(names, shape, strict=True)
        )
        sharding = shards_from_spec((None,) * t.ndim if spec is None else spec, unbound, t.ndim)
        if len(ids) == 1 or not (needs_ranks or dist.is_initialized()):
            return None
        axis_ranks = _ranks_along_axes(ids, shape)
    except ShardingError as error:
        raise ShardingError(f"dynamo_mark_sharding: {error}") from None
    used = [number for number, size in enumerate(shape) if size > 1]
    device_type = "cpu" if t.is_meta else t.device.type
    mesh = tuple(axis_through(names[number], axis_ranks[number], device_type) for number in used)
    sharding = tuple(shard._replace(axis=used.index(shard.axis)) for shard in sharding if shard.axis in used)
    return text_of(Annotation(mesh, sharding, kind=kind))


def _literal(argument: str, text: str) -> tuple[Any, ...] | None:
    """Reads the syntax tree, and runs nothing. `"('data')"` lacks only a comma, and means `('data',)`."""
    if len(text) > MAX_CHARACTERS:  # Python's parser can exhaust the stack
        raise ShardingError(
            f"{argument} has {len(text):,} characters, above the limit of {MAX_CHARACTERS:,}. "
            f"Write {_EXAMPLE}."
        )
    unquoted = []

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(read, node.elts))
        if isinstance(node, ast.Name):
            unquoted.append(node.id)
            return None if node.id.lower() in ("none", "null") else node.id
        if isinstance(node, ast.Constant) and type(node.value) in (str, int, type(None)):
            return node.value
        raise ValueError

    try:
        value = read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ShardingError(
            f"{argument} is {text!r}, which is not a literal of quoted names, axis numbers and None. "
            f"Write {_EXAMPLE}."
        ) from None
    value = value if value is None or isinstance(value, tuple) else (value,)
    if unquoted:
        raise ShardingError(
            f'{argument} is {text!r}, with no quotes around {unquoted[0]}. Write "{value!r}".'
        )
    return value


def _checked_names(names: tuple[Any, ...] | None, shape: list[int]) -> tuple[str, ...]:
    if names is None:
        return tuple(map(str, range(len(shape))))
    if len(names) != len(shape):
        raise ShardingError(
            f"axis_names {names} has {len(names)} names for the {len(shape)} axes of mesh_shape {shape}. "
            'Give one name for each, or "None".'
        )
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ShardingError(f"axis_names is {names}. Give each axis a quoted name of its own.")
    return names


def _check_devices(ids: list[int], shape: list[int]) -> None:
    if not shape or min(shape) < 1:
        raise ShardingError(f"mesh_shape is {shape}. Give one positive size for each axis.")
    if math.prod(shape) != len(ids):
        raise ShardingError(
            f"mesh_shape {shape} has {math.prod(shape)} places for the {len(ids)} device_ids "
            f"{brief(ids)}. Make its product their number."
        )
    if min(ids) < 0 or len(set(ids)) < len(ids):
        raise ShardingError(f"device_ids is {brief(ids)}. List ranks, each once.")


def _ranks_along_axes(ids: list[int], shape: list[int]) -> list[tuple[int, ...]]:
    """The ranks along each axis through this one, where `ids` fill the mesh with the last axis fastest.

    For ids 0 to 5 in a 2 x 3 mesh, rank 4 gets [(1, 4), (3, 4, 5)].
    """
    if not dist.is_initialized():
        raise ShardingError("there is no process group. Call torch.distributed.init_process_group first.")
    rank, size = dist.get_rank(), dist.get_world_size()
    if max(ids) >= size:
        raise ShardingError(
            f"device_ids has {max(ids)}, but there are {size} ranks. List ranks from 0 to {size - 1}."
        )
    if rank not in ids:
        raise ShardingError(
            f"rank {rank} is not in device_ids {brief(ids)}. Use a mesh only on its own ranks."
        )
    axis_ranks, index = [], ids.index(rank)
    for number, length in enumerate(shape):
        stride = math.prod(shape[number + 1 :])
        first = index - index // stride % length * stride
        axis_ranks.append(tuple(ids[first : first + length * stride : stride]))
    return axis_ranks
