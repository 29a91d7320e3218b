"""Small models of Hugging Face's families, and batches for them, for tests and benchmarks."""

from typing import Any

import torch

VOCABULARY = 101
_GROUPED = {"num_key_value_heads": 2}
# Without a `problem_type`, the first call sets one, and so the second compiles again.
_IMAGES = {"image_size": 16, "patch_size": 4, "problem_type": "single_label_classification"}
_CAUSAL = "AutoModelForCausalLM"
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": (_CAUSAL, _GROUPED | {"tie_word_embeddings": True}),
    "qwen2": (_CAUSAL, _GROUPED),
    "qwen3": (_CAUSAL, _GROUPED | {"head_dim": 16}),
    "mistral": (_CAUSAL, _GROUPED | {"sliding_window": 4}),
    "gemma2": (_CAUSAL, _GROUPED | {"head_dim": 16, "sliding_window": 4}),
    "phi3": (_CAUSAL, _GROUPED),
    "gpt2": (_CAUSAL, {"n_positions": 64}),
    "gpt_neox": (_CAUSAL, {}),
    "mixtral": (_CAUSAL, _GROUPED | {"num_local_experts": 4}),
    "bert": ("AutoModelForMaskedLM", {"max_position_embeddings": 64}),
    "vit": ("AutoModelForImageClassification", _IMAGES),
    "t5": ("AutoModelForSeq2SeqLM", {"d_ff": 96, "decoder_start_token_id": 0}),
}


def hugging_face(family: str, attention: str = "sdpa", **changes: Any) -> Any:
    """Random weights, two layers, no dropout."""
    import transformers

    auto, sizes = FAMILIES.get(family, (_CAUSAL, {}))
    common = dict(vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=2)
    common |= dict(num_attention_heads=4, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)
    if family == "t5":
        common["num_decoder_layers"] = (common | changes)["num_hidden_layers"]
    config = transformers.AutoConfig.for_model(family, **(common | sizes | changes))
    model = getattr(transformers, auto).from_config(config, attn_implementation=attention).eval()
    if auto == _CAUSAL:
        model.loss_type = "ForCausalLM"
    return model


def batch_for(family: str, batch: int = 2, length: int = 9) -> dict[str, torch.Tensor]:
    if family == "vit":
        return {"pixel_values": torch.randn(batch, 3, 16, 16), "labels": torch.randint(2, (batch,))}
    ids = torch.randint(3, VOCABULARY, (batch, length))
    return {"input_ids": ids, "labels": ids.clone()}
