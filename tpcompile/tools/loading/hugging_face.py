"""A Hugging Face model from its config alone, and inputs for it."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tpcompile.errors import ShardingError
from tpcompile.tools.setting import Setting

# A config that names no architecture gets the first that it has.
_TASKS = {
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


def build(setting: Setting, dtype: torch.dtype | None, changes: Mapping[str, Any]) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise ShardingError(f"Reading {setting.model} needs transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    config = _config(transformers, setting, changes)
    for part in (config, config.get_text_config()):
        part.use_cache = False
    task = _task(transformers, config, setting.trust_remote_code)
    # A config may name kernels on the hub as its implementations, and those are code too.
    model = getattr(transformers, task).from_config(
        config,
        dtype=dtype or config.dtype or torch.float32,
        trust_remote_code=setting.trust_remote_code,
        attn_implementation=None,
        experts_implementation=None,
    )
    if task == "AutoModelForCausalLM" and getattr(model, "loss_type", None) is None:
        model.loss_type = "ForCausalLM"  # the default, but without a warning that breaks the graph
    return model.train()


def _config(transformers: Any, setting: Setting, changes: Mapping[str, Any]) -> Any:
    name = setting.model
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ShardingError(f"The folder {name} has no config.json. Give a model's folder, or its name.")
    try:
        return transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=setting.trust_remote_code, **changes
        )
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(name) from None
        reason = str(error).strip().partition("\n")[0][:300]
        raise ShardingError(f"Cannot read the config of {name}: {reason}") from None


def _needs_trust(name: str) -> ShardingError:
    return ShardingError(
        f"{name} is defined by code in its repository. To run that, pass --trust-remote-code."
    )


def _task(transformers: Any, config: Any, trusted: bool) -> str:
    remote = [task for task in _TASKS if task in (getattr(config, "auto_map", None) or {})]
    if trusted and remote:
        return remote[0]
    classes = {}
    for task, mapping_name in _TASKS.items():
        mapping = getattr(transformers, mapping_name)
        if type(config) in mapping:
            classes[task] = mapping[type(config)]
    if remote and not classes:
        raise _needs_trust(config.name_or_path)
    named = [
        task
        for task, kind in classes.items()
        if getattr(kind, "__name__", "") in (config.architectures or ())
    ]
    return next(iter(named or classes), "AutoModel")


def inputs_for(model: Any, setting: Setting, batch: int, default_length: int) -> dict[str, Any]:
    """Random inputs and, for training, the labels that make the model return its loss."""
    config, text = model.config, model.config.get_text_config(decoder=True)
    inner = (
        model.get_base_model()
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model")
        else model
    )
    takes = inspect.signature(inner.forward).parameters
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    if isinstance(limit, int) and limit > 0:
        # Some models count positions from their padding token on, and have a limit such as 514.
        default_length = min(default_length, limit - limit % 8 or limit)
    length = setting.length or default_length
    # Without values, an index past the table's end would go unnoticed.
    tables = (
        x for name, x in model.named_modules() if isinstance(x, nn.Embedding) and re.search("pos|wpe", name)
    )
    if isinstance(limit, int) and length > limit and any(0 <= x.num_embeddings - limit <= 2 for x in tables):
        raise ShardingError(
            f"{setting.model} has embeddings for {limit} positions. Give a --length within that."
        )

    def tokens() -> torch.Tensor:
        return torch.randint(text.vocab_size, (batch, length))

    main = model.main_input_name
    inputs = {main: tokens() if main == "input_ids" else _signal(model, batch).to(model.dtype)}
    labels = None
    if "labels" in takes and not setting.inference:
        kind = type(inner).__name__
        if kind.endswith("ForTokenClassification"):
            labels = torch.randint(config.num_labels, (batch, length))
        elif kind.endswith("Classification"):
            labels = torch.randint(config.num_labels, (batch,))
        elif model.get_output_embeddings() is not None:
            labels = tokens()
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens()
    return inputs if labels is None else inputs | {"labels": labels}


def _signal(model: Any, batch: int) -> torch.Tensor:
    """An image or a sound, of the size that the model was made for."""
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
