"""The DTensor placement of a dimension that is made of sections, such as the q, k and v of a fused weight.

Each rank holds its units of every section, in ascending order, and other mesh axes split that share. This
has to be part of the placement, since autograd and FSDP2 make plain DTensors and keep nothing else. DTensor's
rules do not keep a subclass of a placement either, but rebuild it from its fields.

So it is a `_StridedShard` whose `split_factor` is a key to the sections. The key is negative: PyTorch passes
it on, and raises wherever it would work out rows from it.
"""

import functools
import hashlib
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _state_dict_utils
from torch.distributed.checkpoint import HuggingFaceStorageWriter, state_dict_saver
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from tpcompile.errors import ShardingError
from tpcompile.layout.sections import Section, Sections, length_of, sections_text, share_of

_BY_KEY: dict[int, Sections] = {}


def key_of(sections: Sequence[Sequence[int]]) -> int:
    """The same in every process. From here on, `sections_of` knows it."""
    known = tuple(Section(*section) for section in sections)
    key = -1 - int.from_bytes(hashlib.sha256(sections_text(known).encode()).digest()[:7], "big")
    _BY_KEY[key] = known
    return key


def in_sections(dim: int, sections: Sections) -> Placement:
    return _StridedShard(dim, split_factor=key_of(sections))


def on_dim(placement: Placement, dim: int) -> Placement:
    """The same split of another dimension. The views of torch 2.11 do not move a `_StridedShard`."""
    factor = getattr(placement, "split_factor", 1)
    return Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)


def has_sections(placements: Sequence[Placement]) -> bool:
    return any(getattr(placement, "split_factor", 1) < 0 for placement in placements)


def sections_of(placement: Placement) -> Sections:
    """Empty for one of PyTorch's own placements."""
    key = getattr(placement, "split_factor", 1)
    if key < 0 and key not in _BY_KEY:
        raise ShardingError(
            f"The placement {placement!r} does not say in this process which rows a rank holds. Save the "
            "tensor itself, or its plan from tpcompile.plan_of, and not its placements."
        )
    return _BY_KEY[key] if key < 0 else ()


@functools.cache
def distribute_sections_with(lay_out: Callable[[torch.Tensor, DeviceMesh, Any], DTensor]) -> None:
    """Teaches `distribute_tensor` and the loading of full state dicts these placements, and changes no other.

    `lay_out` makes a DTensor of a full tensor that all ranks have.
    """
    shard_tensor, distribute = _StridedShard._shard_tensor, _state_dict_utils.distribute_tensor
    distribute_all = _state_dict_utils._distribute_tensors

    def own_shard(self: Any, full: torch.Tensor, mesh: DeviceMesh, axis: int, source: int | None = 0) -> Any:
        if not (sections := sections_of(self)):
            return shard_tensor(self, full, mesh, axis, source)
        if full.shape[self.dim] != length_of(sections):
            raise ShardingError(
                f"distribute_tensor cannot split {full.shape[self.dim]} indices into the sections "
                f"{sections_text(sections)}. Pass the full tensor to load_state_dict or copy_ instead."
            )
        full = full.detach().clone(memory_format=torch.contiguous_format)
        if source is not None and not full.is_meta:
            dist.broadcast(full, group=mesh.get_group(axis), group_src=source)
        share = share_of(sections, mesh.size(axis), mesh.get_local_rank(axis)) or ((0, 0),)
        return torch.cat([full.narrow(self.dim, start, stop - start) for start, stop in share], self.dim)

    def distribute_one(full: torch.Tensor, mesh: DeviceMesh, placements: Any) -> DTensor:
        return (lay_out if has_sections(placements) else distribute)(full, mesh, placements)

    def distribute_received(state: dict[str, Any], keys: list[str], *args: Any, **kwargs: Any) -> None:
        """Each entry that is still to be done is a pair of a DTensor and its full value."""
        for key in keys:
            if isinstance(pair := state.get(key), tuple) and has_sections(pair[0].placements):
                new = lay_out(pair[1], pair[0].device_mesh, pair[0].placements)
                state[key] = new if pair[0].is_meta else pair[0].detach().copy_(new)
        distribute_all(state, keys, *args, **kwargs)

    _StridedShard._shard_tensor = own_shard  # type: ignore[method-assign,assignment]
    _state_dict_utils.distribute_tensor = distribute_one  # type: ignore[assignment]
    _state_dict_utils._distribute_tensors = distribute_received  # type: ignore[assignment]


def is_saving_one_block_a_rank() -> bool:
    """Whether `dcp.save` is running a writer that would keep only the last of a tensor's blocks.

    A tensor is not told which writer asks for them, so this reads the running call's argument.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    saves = (x for x in frames if x.f_code is state_dict_saver._save_state_dict.__code__)
    if not any(isinstance(x.f_locals["storage_writer"], HuggingFaceStorageWriter) for x in saves):
        return False
    if threading.current_thread() is not threading.main_thread() or not dist.is_initialized():
        raise ShardingError(
            "HuggingFaceStorageWriter needs the ranks to exchange the rows of fused weights, which they "
            "cannot do in the background. Use dcp.save, or async_save with the default writer."
        )
    return True
