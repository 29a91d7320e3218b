"""The names and shapes that a Hugging Face model's weights have in its checkpoints.

They may differ from the model's own: a base model's lack a prefix, and experts are stored one by one.
Transformers knows how. Its own loader would split each tensor before it converts them, and so mix them up.
"""

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

Tensors: TypeAlias = dict[str, torch.Tensor]
# Makes a few of the model's tensors, given a function that reads a stored one.
Recipe: TypeAlias = Callable[[Callable[[str], torch.Tensor]], Tensors]


def is_pretrained_class(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def is_pretrained_model(module: nn.Module) -> bool:
    return is_pretrained_class(type(module))


def recipes_for(model: nn.Module, keys: Iterable[str], names: Collection[str]) -> list[Recipe]:
    """For a checkpoint with these `keys`, and a model with these `names`."""
    if not is_pretrained_model(model):
        return [functools.partial(_renamed, key, key) for key in keys]
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    recipes: list[Recipe] = []
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known:
            name, pattern = loading.rename_source_key(key, [], [], prefix, known)
        if pattern is None:
            recipes.append(functools.partial(_renamed, key, name))
        else:
            parts.setdefault(name, []).append((key, pattern))
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    return recipes + [
        functools.partial(_converted, model, by_pattern[sources[0][1]], sources, name)
        for name, sources in parts.items()
    ]


def _renamed(key: str, name: str, read: Callable[[str], torch.Tensor]) -> Tensors:
    return {name: read(key)}


def _converted(
    model: Any, rule: Any, sources: list[tuple[str, str]], name: str, read: Callable[[str], torch.Tensor]
) -> Tensors:
    rule = copy.deepcopy(rule)
    for key, pattern in sources:
        rule.add_tensor(name, key, pattern, read(key))
    made = rule.convert(name, model=model, config=model.config)
    return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}


def is_obsolete(model: nn.Module, key: str) -> bool:
    """Whether the model expects that checkpoints hold `key`, and has no use for it."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def saved_tensors(model: Any, state: Mapping[str, torch.Tensor]) -> Tensors:
    """Without the names that `from_pretrained` ties again."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {name for name, source in ties.items() if name != source and state.get(name) is state.get(source)}
    left_out = tied | set(model._keys_to_ignore_on_save or ())
    return {name: t for name, t in state.items() if name not in left_out}


def in_stored_form(model: Any, tensors: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def stored_together(model: Any, outlines: Tensors, stored: Tensors) -> Iterator[list[str]]:
    """The shortest runs of the model's tensors that convert to finished `stored` ones. All are on `meta`."""
    run: Tensors = {}
    for name, outline in outlines.items():
        run[name], made = outline, {}
        if outlines.keys() == stored.keys() and stored[name].shape == outline.shape:
            made = {name: outline}
        else:
            with contextlib.suppress(Exception):  # a conversion lacks some of its parts
                made = in_stored_form(model, run)
        if made and all(key in stored and stored[key].shape == t.shape for key, t in made.items()):
            yield list(run)
            run = {}
    if run:
        yield list(run)
