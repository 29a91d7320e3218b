"""Copies, pickles and checkpoints of a sharded tensor, and its text."""

import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor, Shard

from tpcompile.compat import StridedShard
from tpcompile.compat.dtensors import file_being_saved, local_tensor, spec_of
from tpcompile.compat.placements import has_sections, is_saving_one_block_a_rank, key_of, sections_of
from tpcompile.layout import ranges as sets
from tpcompile.runtime.boundary import check_outside_graphs
from tpcompile.runtime.consistency.compare import digest_exchanges_along
from tpcompile.runtime.consistency.facts import tensor_text

from .base import as_global, handles, on_dtensor, wrap
from .full_tensor import annotation_like, gathered, is_split, owner_of, split_as, splitting_axes
from .views import renewed

_OURS = ("rows", "is_weight_alias", "is_borrowed", "in_chunks")


def _attributes(x: DTensor) -> dict[str, Any]:
    return {key: value for key, value in vars(x).items() if key not in _OURS}


def _values(x: DTensor) -> torch.Tensor:
    """The shard, or for a view its present values."""
    return local_tensor(renewed(x)).detach()


def _on_one_device(x: DTensor, device: str | None = None) -> torch.Tensor:
    full = gathered(x).to(device) if is_split(x) else _values(x)
    if isinstance(x, nn.Parameter):
        return nn.Parameter(full, x.requires_grad)
    return full.requires_grad_(x.requires_grad)


@handles("__repr__", "__format__")
def _text(func: Any, args: Any, kwargs: dict[str, Any]) -> str:
    full = _on_one_device(args[0])
    return format(full, args[1]) if len(args) > 1 else repr(full)


@handles("__copy__")
def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    duplicate = args[0].detach().requires_grad_(args[0].requires_grad)
    vars(duplicate).update(vars(args[0]))
    return duplicate


@handles("__deepcopy__")
def _deep_copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, memo = args
    if not x.is_leaf:
        return on_dtensor(func, args, kwargs)  # which refuses, as for any tensor
    new = memo[id(x)] = wrap(_values(x).clone(), spec_of(x)).requires_grad_(x.requires_grad)
    vars(new).update(copy.deepcopy(_attributes(x), memo))
    if x.grad is not None and not isinstance(x, nn.Parameter):
        new.grad = copy.deepcopy(x.grad, memo)
    return new


@handles("__reduce_ex__")
def _pickled(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A file holds a shard only if the other ranks are writing theirs to other files."""
    x, protocol = args
    if not is_split(x) or not (x.is_meta or _each_rank_has_a_file(x)):
        return _on_one_device(x, "cpu").__reduce_ex__(protocol)  # a GPU could not hold them all
    shard = wrap(_values(x), spec_of(x), DTensor).requires_grad_(x.requires_grad)
    vars(shard).update(_attributes(x))
    sections = [tuple(map(tuple, each)) for each in map(sections_of, x.placements) if each]
    return load_shard, (shard, *sections)


def load_shard(shard: DTensor, *sections: Any) -> DTensor:
    """Another rank's shard stays a plain DTensor, which a model refuses to load."""
    for each in sections:
        key_of(each)
    return as_global(shard) if dist.is_initialized() and owner_of(shard) == dist.get_rank() else shard


torch.serialization.add_safe_globals([load_shard, StridedShard])  # torch 2.11 lists only `Shard`


def _each_rank_has_a_file(x: DTensor) -> bool:
    axes, path = splitting_axes(x), file_being_saved()
    own = 0 if path is None else 1 + zlib.crc32(path.encode(errors="surrogateescape"))
    with check_outside_graphs(axes, f"a save of {tensor_text(x.dtype, x.ndim)}", x.shape, is_save=True):
        files = [exchange.compare(own) for exchange in digest_exchanges_along(axes)]
    return all(each and 0 not in each and len(set(each)) == len(each) for each in files)


def _chunks(x: DTensor) -> Iterator[tuple[ChunkStorageMetadata, torch.Tensor]]:
    """This rank's blocks, with their offsets. PyTorch's are wrong if two axes shard a size unevenly."""
    annotation = annotation_like(x)
    sharded = dict(annotation.sizes)
    held = [
        annotation.indices(dim) if dim in sharded else sets.whole(size) for dim, size in enumerate(x.shape)
    ]
    for box in itertools.product(
        *(ranges or ((size, size),) for ranges, size in zip(held, x.shape, strict=True))
    ):
        part = _values(x)
        for dim, (start, stop) in enumerate(box):
            part = part.narrow(dim, sets.count(sets.intersect(held[dim], sets.whole(start))), stop - start)
        yield ChunkStorageMetadata(torch.Size(start for start, _ in box), part.shape), part


@handles("__create_chunk_list__")
def _chunk_list(func: Any, args: Any, kwargs: dict[str, Any]) -> list[ChunkStorageMetadata]:
    vars(args[0]).pop("in_chunks", None)  # of a save in which another rank wrote this shard
    return [chunk for chunk, _ in _chunks(args[0])]


@handles("__create_write_items__")
def _write_items(func: Any, args: Any, kwargs: dict[str, Any]) -> list[WriteItem]:
    x, name = args[:2]
    vars(x).pop("in_chunks", None)
    if has_sections(x.placements) and is_saving_one_block_a_rank():
        plain = [Shard(p.dim) if sections_of(p) else p for p in x.placements]
        x.in_chunks = split_as(gathered(x), x.device_mesh, plain)
        x = x.in_chunks
    properties = TensorProperties.create_from_tensor(_values(x))
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, x.shape),
        )
        for chunk, _ in _chunks(x)
    ]


@handles("__get_tensor_shard__")
def _shard_at(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    x, index = args
    x = vars(x).pop("in_chunks", x)
    return next(part for chunk, part in _chunks(x) if index.offset in (None, chunk.offsets))
