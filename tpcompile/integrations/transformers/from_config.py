"""Builds a Hugging Face model from its config alone, changes that config, and makes up inputs."""

import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tpcompile.errors import ShardingError, suggestion

# The auto classes, each with its mapping from config to model. A config that names no architecture gets the
# first of these that supports it.
_AUTO_CLASSES = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "AutoModel": "MODEL_MAPPING",
}
_NEEDS_TRUST = "is defined by code in its repository. To run that, pass --trust-remote-code."
_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depth")


def is_transformers_model(model: nn.Module) -> bool:
    return "transformers" in sys.modules and hasattr(model, "main_input_name") and hasattr(model, "config")


def is_modeling_file(path: str) -> bool:
    return "modeling_" in path


def layer_types(module: nn.Module) -> Sequence[str]:
    """Such as "sliding_attention", for each layer of `module`. The layers themselves may look all alike."""
    return getattr(getattr(module, "config", None), "layer_types", None) or ()


def build_model(
    name: str, dtype: torch.dtype | None, changes: Mapping[str, Any], trust_remote_code: bool
) -> nn.Module:
    """`name` is a name on the Hub, a folder or a config.json. `changes` override the config's values."""
    try:
        import transformers
    except ImportError:
        raise ShardingError(f"Reading {name} needs transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    config = _read_config(transformers, name, changes, trust_remote_code)
    for part in (config, config.get_text_config()):
        part.use_cache = False
    auto = _auto_class(transformers, config, trust_remote_code)
    # The implementations are reset, since a config may name kernels on the Hub, which are remote code too.
    model = getattr(transformers, auto).from_config(
        config,
        dtype=dtype or config.dtype or torch.float32,
        trust_remote_code=trust_remote_code,
        attn_implementation=None,
        experts_implementation=None,
    )
    if auto == "AutoModelForCausalLM" and getattr(model, "loss_type", None) is None:
        model.loss_type = "ForCausalLM"  # the default, but without a warning that breaks the graph
    return model.train()


def _read_config(transformers: Any, name: str, changes: Mapping[str, Any], trust_remote_code: bool) -> Any:
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ShardingError(f"The folder {name} has no config.json. Give a model's folder, or its name.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **changes)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ShardingError(f"{name} {_NEEDS_TRUST}") from None
        reason = str(error).strip().partition("\n")[0][:300]
        raise ShardingError(f"Cannot read the config of {name}: {reason}") from None


def _auto_class(transformers: Any, config: Any, trusted: bool) -> str:
    remote = [auto for auto in _AUTO_CLASSES if auto in (getattr(config, "auto_map", None) or {})]
    if trusted and remote:
        return remote[0]
    classes = {}
    for auto, mapping_name in _AUTO_CLASSES.items():
        mapping = getattr(transformers, mapping_name)
        if type(config) in mapping:
            classes[auto] = mapping[type(config)]
    if remote and not classes:
        raise ShardingError(f"{config.name_or_path} {_NEEDS_TRUST}")
    architectures = config.architectures or ()
    named = [auto for auto, kind in classes.items() if getattr(kind, "__name__", "") in architectures]
    return next(iter(named or classes), "AutoModel")


def config_changes(
    config: Any, layers: int | None, assignments: Iterable[tuple[str, Any]] = ()
) -> dict[str, Any]:
    """The `changes` that keep the first `layers` layers, and set paths such as `text_config.head_dim`."""
    changes = _with_fewer_layers(config, layers) if layers else {}
    for path, value in assignments:
        *outer, key = path.split(".")
        inner, table = config, changes
        for name in (*outer, key):
            if not hasattr(inner, name):
                known = suggestion(name, getattr(inner, "__dict__", ()), always=True)
                raise ShardingError(f"The config of {config.name_or_path} has no {path!r}. {known}")
            inner = getattr(inner, name)
        for name in outer:
            table = table.setdefault(name, {})
        table[key] = value
    return changes


def _with_fewer_layers(config: Any, layers: int) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    depths = {key: n for key, n in vars(config).items() if _LAYER_COUNT.fullmatch(key) and type(n) is int}
    for key, value in vars(config).items():
        if key in depths and value > layers:
            changes[key] = layers
        elif isinstance(value, list) and "layer" in key and len(value) in depths.values():
            changes[key] = value[:layers]  # it has an entry for each layer
        elif key in config.sub_configs and value and (inner := _with_fewer_layers(value, layers)):
            changes[key] = inner
    return changes


def random_inputs(
    model: Any, batch: int, length: int | None, default_length: int, with_labels: bool
) -> dict[str, Any]:
    """Labels make the model return its loss. `default_length` is lowered to the model's limit."""
    config, text = model.config, model.config.get_text_config(decoder=True)
    is_peft_model = hasattr(model, "peft_config") and hasattr(model, "get_base_model")
    inner = model.get_base_model() if is_peft_model else model
    arguments = inspect.signature(inner.forward).parameters
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    if isinstance(limit, int) and limit > 0:
        # Some models count positions from their padding token on, and have a limit such as 514.
        default_length = min(default_length, limit - limit % 8 or limit)
    length = length or default_length
    # On fake tensors, a position past the end of its embedding table would go unnoticed.
    tables = (
        x for name, x in model.named_modules() if isinstance(x, nn.Embedding) and re.search("pos|wpe", name)
    )
    if isinstance(limit, int) and length > limit and any(0 <= x.num_embeddings - limit <= 2 for x in tables):
        raise ShardingError(f"The model has embeddings for {limit} positions. Give a --length within that.")

    def tokens() -> torch.Tensor:
        return torch.randint(text.vocab_size, (batch, length))

    main = model.main_input_name
    inputs = {main: tokens() if main == "input_ids" else _image_or_audio(model, batch).to(model.dtype)}
    labels = None
    if "labels" in arguments and with_labels:
        kind = type(inner).__name__
        if kind.endswith("ForTokenClassification"):
            labels = torch.randint(config.num_labels, (batch, length))
        elif kind.endswith("Classification"):
            labels = torch.randint(config.num_labels, (batch,))
        elif model.get_output_embeddings() is not None:
            labels = tokens()
    if config.is_encoder_decoder and "decoder_input_ids" in arguments:
        inputs["decoder_input_ids"] = tokens()
    return inputs if labels is None else inputs | {"labels": labels}


def _image_or_audio(model: Any, batch: int) -> torch.Tensor:
    """Of the size that the model was made for."""
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        return torch.randn(batch, getattr(config, "num_channels", 3), *sides)
    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    if model.main_input_name == "input_values":
        return torch.randn(batch, 16_000)
    raise ShardingError(
        f"Cannot make up {model.main_input_name} for a {type(model).__name__}. "
        "Give file.py:function, and return (model, inputs) from it."
    )
