"""`materialize`: give memory and values to a model that was parallelized on `meta`."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.compat import own_buffers
from tpcompile.compat.dtensors import shard_of, spec_of
from tpcompile.compat.hooks import swap_keeping_hooks
from tpcompile.errors import ShardingError, suggestion

from ..integration import INTEGRATIONS, Recipe, inner_model, renamed
from ..parameter.base import wrap
from ..parameter.full_tensor import copy_own_shard, from_first_rank, on_any_rank, widest_mesh
from .checkpoint import Checkpoint
from .initialize import initialize
from .uninitialized import (
    holds_poison,
    is_uninitialized,
    listed,
    named_tensors,
    note_uninitialized,
    poisoned,
    uninitialized_buffer,
)

Model = TypeVar("Model", bound=nn.Module)


def materialize(
    model: Model,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    init: Callable[[Any], object] | None = None,
    strict: bool = True,
) -> Model:
    """Loads or initialises a parallelized model, one full tensor at a time, and returns it.

    checkpoint: a safetensors file, or a folder as `save_pretrained` writes.
    init: called with the model, after its own initialisation. It changes only what is not loaded.
    strict: refuse a checkpoint that lacks some of the model's weights, rather than initialise those.
    """
    root = getattr(model, "_orig_mod", model)
    mesh = widest_mesh(root.parameters()) if isinstance(root, nn.Module) else None
    if mesh is None:
        raise ShardingError("materialize takes a parallelized model. Call parallelize first.")
    bare = inner_model(root)
    loader = None if checkpoint is None else _Loader(bare, checkpoint, strict)
    uninitialized = {t for _, t in named_tensors(root) if is_uninitialized(t)}
    if loader is None and not any(is_uninitialized(parameter) for parameter in root.parameters()):
        raise ShardingError(
            "materialize has nothing to initialise, since no parameter is on the meta device. "
            "Call it in place of to_empty, or pass a checkpoint."
        )
    loaded = loader.targets if loader else set()
    allocation = _Allocation(root, uninitialized, loaded, mesh.device_type)
    try:
        _initialize(root, allocation.unwritten, init, mesh)
        if loader:
            loader.load()
    except BaseException:
        allocation.undo()
        raise
    finally:
        note_uninitialized(bare)
        note_uninitialized(root)
    return model


class _Loader:
    """Matches a checkpoint to a model, and refuses a mismatch before anything is changed."""

    def __init__(self, model: nn.Module, path: str | os.PathLike[str], strict: bool) -> None:
        self._model, self._checkpoint = model, Checkpoint(path)
        state = self._state()
        sources: dict[torch.Tensor, tuple[str, Recipe]] = {}
        unused = []
        keys, integrations = self._checkpoint.on_meta, INTEGRATIONS.values()
        offered = (each.recipes(model, keys, state) for each in integrations)
        plain = [functools.partial(renamed, key, key) for key in keys]
        for recipe in next((recipes for recipes in offered if recipes is not None), plain):
            for name, meta in recipe(keys.__getitem__).items():
                if name not in state:
                    unused.append(name)
                for target in state.get(name, ()):
                    _check_fit(name, meta, target)
                    if sources.setdefault(target, (name, recipe)) != (name, recipe):
                        self._check_tie(sources[target], (name, recipe))
        self._recipes = list(dict.fromkeys(recipe for _, recipe in sources.values()))
        self.targets = set(sources)
        missing = [name for name, (t, *_) in state.items() if t not in sources]
        missing = [name for name in missing if not any(each.is_optional(name) for each in integrations)]
        if missing and (strict or not sources):
            raise ShardingError(
                f"The checkpoint {path} lacks {listed(missing)}. "
                + (f"{suggestion(missing[0], unused, always=True)} " if unused else "")
                + "Check the model's configuration, or pass strict=False to initialise what is missing."
            )
        buffers = dict(model.named_buffers())
        if unused := [name for name in unused if name not in buffers]:
            warnings.warn(f"The model has no use for {listed(unused)} in {path}.", stacklevel=3)

    def _state(self) -> dict[str, list[torch.Tensor]]:
        """By their names in a checkpoint. A wrapper may hold both a layer and a copy of it to train."""
        found: dict[str, list[torch.Tensor]] = {}
        for name, t in self._model.state_dict(keep_vars=True).items():
            if isinstance(t, torch.Tensor):
                for integration in INTEGRATIONS.values():
                    name = integration.checkpoint_name(name)
                found.setdefault(name.replace("_orig_mod.", ""), []).append(t)
        return found

    def _check_tie(self, *pair: tuple[str, Recipe]) -> None:
        if not torch.equal(*(recipe(self._checkpoint.read)[name] for name, recipe in pair)):
            raise ShardingError(
                f"The model ties {pair[0][0]} to {pair[1][0]}, and the checkpoint gives them different "
                "values. Build the model untied, as with tie_word_embeddings=False."
            )

    def load(self) -> None:
        state = self._state()
        for recipe in self._recipes:
            for name, full in recipe(self._checkpoint.read).items():
                for target in state.get(name, ()):
                    copy_own_shard(target, full)


def _check_fit(name: str, stored: torch.Tensor, target: torch.Tensor) -> None:
    if stored.shape != target.shape:
        raise ShardingError(
            f"{name} has the shape {list(stored.shape)} in the checkpoint, and {list(target.shape)} in the "
            "model. Build the model from the checkpoint's configuration."
        )
    is_quantized = stored.itemsize == 1 or not stored.is_floating_point()
    if isinstance(target, nn.Parameter) and stored.dtype != target.dtype and is_quantized:
        raise ShardingError(
            f"{name} is stored as {stored.dtype}, and a cast to {target.dtype} would not undo a "
            "quantization. Use a checkpoint that is not quantized."
        )


class _Allocation:
    """Gives the uninitialized tensors memory.

    Parameters keep their identity, so ties, FSDP2 and an optimizer that was made earlier still hold.
    """

    def __init__(
        self, model: nn.Module, uninitialized: set[torch.Tensor], loaded: set[torch.Tensor], device: str
    ) -> None:
        self._tables = [(table, dict(table)) for table in map(own_buffers, model.modules())]
        self._swaps = {
            p: _parameter_like(p, device, p in loaded) for p in model.parameters() if p in uninitialized
        }
        buffers = {b: uninitialized_buffer(b, device) for b in model.buffers() if b in uninitialized}
        for old in buffers.keys() & loaded:
            buffers[old].zero_()
        self._swap()
        for table, _ in self._tables:
            table.update({name: buffers.get(old, old) for name, old in table.items()})
        self.unwritten = {buffers.get(t, t) for t in uninitialized - loaded}

    def _swap(self) -> None:
        for parameter, other in self._swaps.items():
            swap_keeping_hooks(parameter, other)

    def undo(self) -> None:
        self._swap()
        for table, before in self._tables:
            table.update(before)


def _parameter_like(old: torch.Tensor, device: str, is_loaded: bool) -> nn.Parameter:
    local = torch.empty_like(shard_of(old), device=device, requires_grad=False)
    local = local if is_loaded else poisoned(local)
    new = nn.Parameter(wrap(local, spec_of(old)) if isinstance(old, DTensor) else local, old.requires_grad)
    vars(new).update(vars(old))
    return new


def _initialize(model: nn.Module, wanted: set[torch.Tensor], init: Any, mesh: DeviceMesh) -> None:
    names = [name for name, t in named_tensors(model) if t in wanted]
    if not names:
        return
    initialize(model, wanted, init)
    tensors = dict(named_tensors(model, repeats=True))  # `init` may have assigned new ones
    poison = on_any_rank([holds_poison(tensors[name]) for name in names], mesh)
    if unwritten := [name for name, is_poisoned in zip(names, poison, strict=True) if is_poisoned]:
        raise ShardingError(
            f"Nothing gives values to {listed(unwritten)}: what a constructor computes on the meta device "
            "is lost. Pass init=, a function that takes the model and writes them, or set them in "
            "their module's reset_parameters."
        )
    for t in (tensors[name] for name in names if not isinstance(tensors[name], DTensor)):
        t.data = from_first_rank(t, mesh).to(mesh.device_type)
