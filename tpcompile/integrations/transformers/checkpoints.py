"""Loads and saves a Hugging Face model's weights under the names and shapes that its checkpoints use.

Those may differ from the model's own: a base model's lack a prefix, and experts are stored one by one.
We use transformers' rules, but not its loader, which would shard each tensor before converting it.
"""

import contextlib
import copy
import functools
import inspect
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tpcompile.errors import ShardingError
from tpcompile.model.integration import Recipe, Tensors, renamed
from tpcompile.model.parameter.full_tensor import gathered, on_any_rank, widest_mesh
from tpcompile.model.state.atomic_save import StagingFolder
from tpcompile.model.state.checkpoint import write_files
from tpcompile.model.state.uninitialized import is_uninitialized, listed
from tpcompile.runtime.boundary import check_outside_graphs
from tpcompile.runtime.mesh import axes_of


def recipes_for(model: Any, keys: Iterable[str], names: Collection[str]) -> list[Recipe]:
    """For a checkpoint with these `keys`, and a model with these `names`."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    obsolete = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    recipes: list[Recipe] = []
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known:
            name, pattern = loading.rename_source_key(key, [], [], prefix, known)
        if name not in known and any(re.search(each, name) for each in obsolete):
            continue
        if pattern is None:
            recipes.append(functools.partial(renamed, key, name))
        else:
            parts.setdefault(name, []).append((key, pattern))
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    return recipes + [
        functools.partial(_converted, model, by_pattern[sources[0][1]], sources, name)
        for name, sources in parts.items()
    ]


def _converted(
    model: Any, rule: Any, sources: list[tuple[str, str]], name: str, read: Callable[[str], torch.Tensor]
) -> Tensors:
    rule = copy.deepcopy(rule)
    for key, pattern in sources:
        rule.add_tensor(name, key, pattern, read(key))
    made = rule.convert(name, model=model, config=model.config)
    return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}


def saving_full_tensors(inner: Callable[..., None]) -> Callable[..., None]:
    """Wraps `save_pretrained`. Every rank gathers one tensor at a time, and rank 0 writes."""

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

    state = _saved_tensors(model, {name.replace("_orig_mod.", ""): t for name, t in state.items()})
    on_meta = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in state.items()}
    converts = arguments.get("save_original_format", True)
    stored = _in_stored_form(model, on_meta) if converts else on_meta
    groups = _stored_together(model, on_meta, stored)
    runs = ({name: gathered(state[name]) for name in names} for names in groups)
    failure = None
    if arguments["is_main_process"] and torch.distributed.get_rank() == 0:
        try:
            convert = (lambda run: _in_stored_form(model, run)) if converts else dict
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


def _saved_tensors(model: Any, state: Mapping[str, torch.Tensor]) -> Tensors:
    """Without the names that `from_pretrained` ties again."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {name for name, source in ties.items() if name != source and state.get(name) is state.get(source)}
    left_out = tied | set(model._keys_to_ignore_on_save or ())
    return {name: t for name, t in state.items() if name not in left_out}


def _in_stored_form(model: Any, tensors: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def _stored_together(model: Any, on_meta: Tensors, stored: Tensors) -> Iterator[list[str]]:
    """Groups the model's tensors into the shortest runs that convert to complete `stored` tensors.

    If the checkpoint fuses q, k and v, the run [q] does not convert, nor does [q, k], but [q, k, v] does.
    """
    run: Tensors = {}
    for name, meta in on_meta.items():
        run[name], made = meta, {}
        if on_meta.keys() == stored.keys() and stored[name].shape == meta.shape:
            made = {name: meta}
        else:
            with contextlib.suppress(Exception):  # a conversion lacks some of its parts
                made = _in_stored_form(model, run)
        if made and all(key in stored and stored[key].shape == t.shape for key, t in made.items()):
            yield list(run)
            run = {}
    if run:
        yield list(run)
