"""`save_pretrained` for a parallelized model. Every rank gathers one tensor at a time, and rank 0 writes."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from tpcompile.errors import ShardingError
from tpcompile.model.integration import Tensors
from tpcompile.model.parameter.full_tensor import gathered, on_any_rank, widest_mesh
from tpcompile.model.state.atomic_save import StagingFolder
from tpcompile.model.state.checkpoint import write_files
from tpcompile.model.state.uninitialized import is_uninitialized, listed
from tpcompile.runtime.boundary import check_outside_graphs
from tpcompile.runtime.mesh import axes_of

from .weight_names import in_stored_form, saved_tensors, stored_together


def saving_full_tensors(inner: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(inner)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        from transformers import PreTrainedModel

        bound = inspect.signature(PreTrainedModel.save_pretrained).bind(self, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        del arguments["self"]
        _save(inner, self, arguments.pop("kwargs") | arguments)

    return save_pretrained


def _save(inner: Callable[..., None], model: Any, arguments: dict[str, Any]) -> None:
    """`inner` is the model's own method, and `arguments` are all of its parameters, by name."""
    state = arguments["state_dict"]
    state = model.state_dict(keep_vars=True) if state is None else state
    if mesh := widest_mesh(state.values()):
        with check_outside_graphs(axes_of(mesh), "save_pretrained", is_save=True):
            pass  # so that a rank that came alone has written nothing
    if mesh is None or getattr(model, "_hf_peft_config_loaded", False):  # PEFT gathers an adapter itself
        return inner(model, **arguments)
    if arguments.get("push_to_hub") or arguments.get("distributed_checkpoint"):
        raise ShardingError(
            "A parallelized model saves only to a folder, as an ordinary checkpoint. Leave out push_to_hub "
            "and distributed_checkpoint, and upload the folder or use torch.distributed.checkpoint."
        )
    if uninitialized := [name for name, t in state.items() if is_uninitialized(t)]:
        raise ShardingError(
            f"There are no values to save in {listed(uninitialized)}. Call materialize first."
        )

    state = saved_tensors(model, {name.replace("_orig_mod.", ""): t for name, t in state.items()})
    on_meta = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in state.items()}
    converts = arguments.get("save_original_format", True)
    stored = in_stored_form(model, on_meta) if converts else on_meta
    runs = ({name: gathered(state[name]) for name in run} for run in stored_together(model, on_meta, stored))
    failure = None
    if arguments["is_main_process"] and torch.distributed.get_rank() == 0:
        try:
            convert = (lambda run: in_stored_form(model, run)) if converts else dict
            with StagingFolder(Path(arguments["save_directory"]), arguments["variant"]) as staging:
                index = _write(staging, stored, _one_by_one(map(convert, runs)), arguments["max_shard_size"])
                # With no tensors, it writes the configuration alone.
                no_weights = {"state_dict": {}, "variant": "configuration"}
                inner(model, **arguments | no_weights | {"save_directory": str(staging.configuration)})
                staging.publish(index)
        except Exception as error:
            failure = error
    deque(runs, maxlen=0)  # the other ranks, and a writer that failed, still take part in each gather
    if on_any_rank([failure is not None], mesh)[0]:
        raise failure or OSError(f"Rank 0 could not save to {arguments['save_directory']}. See its error.")


def _one_by_one(runs: Iterable[Tensors]) -> Iterator[tuple[str, torch.Tensor]]:
    for run in runs:
        while run:
            yield run.popitem()


def _write(
    staging: StagingFolder,
    stored: Tensors,
    tensors: Iterable[tuple[str, torch.Tensor]],
    max_shard_size: int | str,
) -> dict[str, Any] | None:
    """Returns the index, if there are several files."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        stored,
        get_storage_size=lambda t: t.nbytes,
        filename_pattern=f"{staging.stem}{{suffix}}.safetensors",
        max_shard_size=max_shard_size,
    )
    files = split.filename_to_tensors.items()
    write_files({staging.weights / file: {key: stored[key] for key in keys} for file, keys in files}, tensors)
    return {"metadata": split.metadata, "weight_map": split.tensor_to_filename} if split.is_sharded else None
