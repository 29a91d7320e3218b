"""A split KV cache's keys or values: the heads that this rank holds, and the full tensor that users read."""

import contextlib
import copy
import weakref
from typing import Any, NoReturn

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from tpcompile.compat import process_group_named
from tpcompile.compat.dtensors import new_spec
from tpcompile.errors import ShardingError
from tpcompile.model.parameter import GlobalTensor
from tpcompile.model.parameter.base import replicated, shard_for_ops, wrap
from tpcompile.model.parameter.full_tensor import from_first_rank, full_tensor_of
from tpcompile.model.parameter.views import GlobalView, RowView
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import from_shards, to_shards
from tpcompile.runtime.mesh import axes_of, meshes_in_use

HEADS = 1  # of [batch, heads, length, head size]


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardingError(
        "This layer was taken from its KV cache before a split model used the cache, and has only this "
        "rank's heads. Take it from cache.layers again."
    )


class OwnHeads:
    """Takes a tensor's place in transformers' layer. It is no tensor, so it cannot pass for all heads."""

    is_replaced = False  # a static cache has since gathered these heads, or split them another way
    readings: tuple[weakref.ref[Any], ...] = ()  # the tensors that were handed out

    def __init__(self, shard: torch.Tensor, text: str) -> None:
        self.shard, self.text = shard, text

    def __del__(self) -> None:
        """Invalidates the readings. Replacing cannot: it may be in compiled code, which changes no class."""
        for reading in self.readings if self.is_replaced else ():
            if (x := reading()) is not None:
                x.__class__ = _Outdated

    def __copy__(self) -> "OwnHeads":
        return OwnHeads(self.shard, self.text)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OwnHeads":
        return OwnHeads(copy.deepcopy(self.shard, memo), self.text)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(torch.Tensor, name):
            _refuse()
        raise AttributeError(name)

    __getitem__ = __setitem__ = __reduce_ex__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
    __torch_function__ = classmethod(_refuse)


def gather(heads: OwnHeads) -> torch.Tensor:
    try:
        return from_shards(heads.shard, heads.text)
    except ShardingError as error:
        raise ShardingError(
            "A KV cache is split by head, so every rank must take part in reading or saving it. To save it "
            f"on one rank, call pickle.dumps(cache) on all and write the result on that one.\n{error}"
        ) from None


class _Outdated(GlobalTensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise ShardingError(
            "This tensor was read from a static KV cache that has since been gathered, or split another "
            "way. Read layer.keys or layer.values again."
        )


class _AllHeads(RowView):
    """For heads that no DTensor can place, as 2 on 4 ranks. Nothing counts the cache's writes."""

    def __init__(self, heads: OwnHeads, full: torch.Tensor, mesh: DeviceMesh) -> None:
        self.heads, self._mesh, self.copy = copy.copy(heads), mesh, full.detach()

    @torch.no_grad()
    def renew(self, before_a_write: bool = False) -> None:
        self.copy.data.copy_(gather(self.heads))

    @torch.no_grad()
    def write_back(self) -> None:
        shard = self.heads.shard
        with torch.inference_mode() if shard.is_inference() else contextlib.nullcontext():
            shard.copy_(to_shards(from_first_rank(self.copy, self._mesh), self.heads.text))


def _mesh_and_count(text: str) -> tuple[DeviceMesh, int]:
    """A mesh of only the axis that splits the heads: replicas along others may hold different requests."""
    annotation = annotation_of(text)
    axis = annotation.mesh[annotation.shards[0].axis]
    if (mesh := next((mesh for mesh in meshes_in_use() if axes_of(mesh) == (axis,)), None)) is None:
        group = process_group_named(axis.group.name)
        mesh = DeviceMesh.from_group(group, axis.device_type, mesh_dim_names=(axis.name,))
    return mesh, dict(annotation.sizes)[HEADS]


@torch.compiler.disable
def read(heads: OwnHeads) -> GlobalTensor:
    (mesh, count), shard = _mesh_and_count(heads.text), heads.shard
    if count % mesh.size() or shard.requires_grad:  # a view refuses the writes that autograd would miss
        x = replicated(full := gather(heads), mesh, GlobalView)
        x.rows = _AllHeads(heads, full, mesh)
    else:
        shape = torch.Size([len(shard), count, *shard.shape[2:]])
        stride = torch.empty(shape, device="meta").stride()
        x = wrap(shard, new_spec(mesh, [Shard(HEADS)], shape, stride, shard.dtype))
    x.is_weight_alias = x.is_borrowed = True
    heads.readings = (*(each for each in heads.readings if each() is not None), weakref.ref(x))
    return x


def to_hold(value: GlobalTensor, held: Any) -> Any:
    """What a layer that holds `held` keeps of a tensor that the user assigns to it."""
    if isinstance(held, OwnHeads):
        if any(reading() is value for reading in held.readings) and _is_present(value, held):
            return held  # as after `layer.keys *= 2`
        mesh, count = _mesh_and_count(held.text)
        lies_alike = value.device_mesh == mesh and value.placements == (Shard(HEADS),)
        if lies_alike and value.ndim == 4 and value.shape[HEADS] == count:
            return OwnHeads(shard_for_ops(value), held.text)
    return value.full_tensor() if type(value) is GlobalView else full_tensor_of(value)


def _is_present(reading: Any, heads: OwnHeads) -> bool:
    """Whether the cache has not moved on to another shard since."""
    rows = getattr(reading, "rows", None)
    shard = rows.heads.shard if rows else shard_for_ops(reading)
    return shard is heads.shard
