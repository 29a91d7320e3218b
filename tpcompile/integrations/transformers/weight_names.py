"""The names and shapes that a Hugging Face model's weights have in its checkpoints.

They may differ from the model's own: a base model's lack a prefix, and experts are stored one by one.
We use transformers' rules, but not its loader, which would shard each tensor before converting it.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from tpcompile.model.integration import Recipe, Tensors, renamed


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


def saved_tensors(model: Any, state: Mapping[str, torch.Tensor]) -> Tensors:
    """Without the names that `from_pretrained` ties again."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {name for name, source in ties.items() if name != source and state.get(name) is state.get(source)}
    left_out = tied | set(model._keys_to_ignore_on_save or ())
    return {name: t for name, t in state.items() if name not in left_out}


def in_stored_form(model: Any, tensors: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def stored_together(model: Any, on_meta: Tensors, stored: Tensors) -> Iterator[list[str]]:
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
                made = in_stored_form(model, run)
        if made and all(key in stored and stored[key].shape == t.shape for key, t in made.items()):
            yield list(run)
            run = {}
    if run:
        yield list(run)
