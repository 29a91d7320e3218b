"""Shrinks any of transformers' configs by the names of its fields, and builds the model."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, ORDINARY_TOKENS, HEADS = 131, 100, 4
_DEPTH = re.compile(r"(num_(hidden_|decoder_)?|n_|decoder_)layers?|depth|num_blocks")
# The first pattern that matches the end of a field's name gives its upper limit.
_LIMITS = {
    r"vocab_size(_per_layer_input|_base)?|group_vocab": VOCABULARY,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"indexer_kv_heads": 1,
    r"index_num_heads": 2,
    r"heads?|query_groups": HEADS,
    r"shared_experts?": 1,
    r"experts_per_tok(en)?|top_k(_experts)?|moe_(top)?k": 2,
    r"experts|expert_num": 4,
    r"topk_group": 1,
    r"(n_?|o_|expert_)groups?": 2,
    r"rotary_dim|d_state|state_size|d_rel": 8,
    r"qk_head_dim": 32,
    r"head_?(dim|size)|d_head|dim_head|d_kv|kv_channels|rank|per_layer_input": 16,
    r"(moe|experts?)_(\w+_)?(intermediate|hidden)_size": 32,
    r"intermediate_size(_mlp)?|ffn_(dim|hidden_size)|d_?ff|dim_ff|_inner|mlp_dim|feed_forward_size": 96,
    r"d_ssm|attention_hidden_size": 128,
    r"hidden_size(_global)?|d_model|n_embd|emb(ed|edding)?_(proj_)?(dim|size)": 64,
    r"lru_width|adapter_(in|out)\w+": 64,
    r"chunk_(size|length)|window(_size|_len)?|local_attention|index_topk|indexer_budget": 8,
    r"position_embeddings|n_positions|n_ctx|max_seq_len": 256,
    r"multiple_of|divisible_by|ngram_parts|prompt_length": 4,
    r"_period|every_n_layers|_pattern|layer_(interval|group_size)": 2,
    r"layer_offset|first_k_dense_replace|dense_(layers|blocks)": 1,
    r"_layers(_per_\w+)?|_cycles|compress_ratio": 2,
}
# Fields that must fit the sizes above, or that have no usable default.
_VALUES = {
    "is_decoder": True,
    "attention_types": [[["global", "local"], 1]],
    "axial_pos_embds_dim": (32, 32),
    "default_language": "en_XX",
    "attn_layer_indices": [1],
}
_UNSET = {
    "layer_types": ["full_attention"] * 2,
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    },
    "clip_qkv": 8.0,
}
_ALTERNATION = re.compile(
    r"_period|every_n_layers|_pattern|layer_(interval|start|index)|dense_|attention_types|_indices"
)
_LAYER_NUMBERS = re.compile(r"_(layers|layer_ids|idxs|indices|indexes)$")


def causal_families() -> list[str]:
    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def has_experts(family: str) -> bool:
    """By the default config."""
    with contextlib.suppress(Exception):
        text = transformers.AutoConfig.for_model(family).to_json_string(use_diff=False)
        return any(int(count) > 1 for count in re.findall(r'(?<!shared_)experts": (\d+)', text))
    return False


def tiny_model(family: str) -> Any:
    """In fp32 and without dropout. No weight is constant, so that a row in the wrong place shows."""
    config = transformers.AutoConfig.for_model(family)
    # Some configs leave sizes unset that their model needs, and some models tie layers of one kind.
    for fills_unset, repeats in ((False, 1), (False, 2)):
        with contextlib.suppress(Exception):
            return _running_model(shrunk(config, fills_unset, repeats))
    return _running_model(shrunk(config, fills_unset=True))


def _running_model(config: Any) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    if model.loss_type is None:  # transformers would warn of it, and the warning would break the graph
        model.loss_type = "ForCausalLM"
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter += 0.02 * torch.randn_like(parameter)
        model(**tiny_batch())
    return model


def tiny_batch() -> dict[str, Any]:
    ids = torch.randint(3, ORDINARY_TOKENS, (2, 12), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def shrunk(config: Any, fills_unset: bool = False, repeats: int = 1) -> Any:
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    values = {name: vars(config).get(config.attribute_map.get(name, name)) for name in defaults}
    changes, derived = dict[str, Any](), dict[str, int]()
    special_tokens = iter(range(ORDINARY_TOKENS, VOCABULARY))
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrunk(value, fills_unset, repeats)
        elif re.search(r"token_(id|index)$", name) and value is not None:
            changes[name] = value if value in range(3) else next(special_tokens)
        elif type(value) is int:
            (changes if type(defaults[name]) is int else derived)[name] = _limited(name, value, values)
        elif value in (None, {}) and fills_unset and (filler := _UNSET.get(name) or _limit(name, values)):
            changes[name] = filler
    if fills_unset and "clip_qkv" in values:  # a config of attention alone, whose checkpoints add this field
        changes["rope_theta"] = 1e4
    changes |= _fewer_layers(values, repeats) | {name: _VALUES[name] for name in _VALUES if name in values}
    # A size without a default is derived from the others again. If it then stays as it was, it is a constant.
    small = type(config)(**changes)
    constants = {name: size for name, size in derived.items() if vars(small).get(name) == values[name]}
    return type(config)(**constants | changes)


def _limit(name: str, values: dict[str, Any]) -> int | None:
    if name.endswith(("key_value_heads", "key_heads")):  # grouped heads stay grouped
        heads = values.get(name.replace("key_value", "attention").replace("key", "value"))
        return HEADS if values[name] == heads else HEADS // 2
    if name == "num_heads" and "expand" in values:  # the heads of a mixer span its inner width
        return HEADS * values["expand"]
    return next((limit for end, limit in _LIMITS.items() if re.search(f"({end})$", name)), None)


def _limited(name: str, value: Any, values: dict[str, Any]) -> Any:
    return min(value, _limit(name, values) or value) if type(value) is int else value


def _fewer_layers(values: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Keeps the first `repeats` layers of each kind."""
    depths = [name for name, value in values.items() if _DEPTH.fullmatch(name) and type(value) is int]
    if not depths:
        return {}
    depth = values[depths[0]]
    # A list has an entry for each layer, or else holds the numbers of some.
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    numbers = {name: value for name, value in lists.items() if _holds_layer_numbers(name, value, depth)}
    entries = {name: value for name, value in lists.items() if len(value) == depth and name not in numbers}
    kinds: dict[str, list[int]] = {}
    for i in range(depth):
        kind = [each[i] for each in entries.values()], [i in some for some in numbers.values()]
        kinds.setdefault(str(kind), []).append(i)
    if len(kinds) == 1 and any(_ALTERNATION.search(name) for name in values):
        repeats = 2
    kept = sorted(i for layers in kinds.values() for i in layers[:repeats])
    # A list that gives each layer another layer's number then gives each its own.
    numbers |= {name: kept for name, some in numbers.items() if len(some) == depth}
    return (
        dict.fromkeys(depths, len(kept))
        | {name: [_limited(name, each[i], values) for i in kept] for name, each in entries.items()}
        | {name: [new for new, old in enumerate(kept) if old in some] for name, some in numbers.items()}
    )


def _holds_layer_numbers(name: str, value: Sequence[Any], depth: int) -> bool:
    are_flags = len(value) == depth and all(x in (0, 1) for x in value)
    return bool(_LAYER_NUMBERS.search(name)) and all(type(x) is int for x in value) and not are_flags
