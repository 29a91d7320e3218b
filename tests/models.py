"""Models written for one device."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

PLAN = {
    "blocks.*.[qkv]": "colwise",
    "blocks.*.out": "rowwise",
    "blocks.*.gate": "colwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
}


class Block(nn.Module):
    def __init__(self, heads, kv_heads, head_size, hidden, bias, dropout):
        super().__init__()
        width, self.head_size, self.dropout = heads * head_size, head_size, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.out = nn.Linear(width, width, bias), nn.Linear(width, width, bias)
        self.k, self.v = (nn.Linear(width, kv_heads * head_size, bias) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x):
        h = self.attention_norm(x)
        q, k, v = (p(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for p in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        h = self.mlp_norm(x)
        return x + self.down(self.dropout(F.silu(self.gate(h)) * self.up(h)))


class Tower(nn.Module):
    def __init__(self, heads=4, kv_heads=2, head_size=16, hidden=80, depth=2, bias=False, dropout=0.0):
        super().__init__()
        self.width = heads * head_size
        self.blocks = nn.ModuleList(
            Block(heads, kv_heads, head_size, hidden, bias, dropout) for _ in range(depth)
        )

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def inputs(self, batch=2, length=10):
        return {"x": torch.randn(batch, length, self.width, requires_grad=True)}


VOCABULARY = 101
_GROUPED = {"num_key_value_heads": 2}
_CAUSAL = transformers.AutoModelForCausalLM
FAMILIES = {
    "llama": (_CAUSAL, _GROUPED | {"tie_word_embeddings": True}),
    "qwen2": (_CAUSAL, _GROUPED),
    "qwen3": (_CAUSAL, _GROUPED | {"head_dim": 16}),
    "mistral": (_CAUSAL, _GROUPED | {"sliding_window": 4}),
    "gemma2": (_CAUSAL, _GROUPED | {"head_dim": 16, "sliding_window": 4}),
    "phi3": (_CAUSAL, _GROUPED),
    "gpt2": (_CAUSAL, {"n_positions": 64}),
    "gpt_neox": (_CAUSAL, {}),
    "mixtral": (_CAUSAL, _GROUPED | {"num_local_experts": 4}),
    "bert": (transformers.AutoModelForMaskedLM, {"max_position_embeddings": 64}),
    "vit": (transformers.AutoModelForImageClassification, {"image_size": 16, "patch_size": 4}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
}


def hugging_face(family, attention="sdpa", **changes):
    """Random weights, two layers, no dropout."""
    auto, sizes = FAMILIES.get(family, (_CAUSAL, {}))
    common = dict(vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=2)
    common |= dict(num_attention_heads=4, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)
    config = transformers.AutoConfig.for_model(family, **(common | sizes | changes))
    model = auto.from_config(config, attn_implementation=attention).eval()
    if auto is _CAUSAL:
        model.loss_type = "ForCausalLM"
    return model


def batch_for(family, batch=2, length=9):
    if family == "vit":
        return {"pixel_values": torch.randn(batch, 3, 16, 16), "labels": torch.randint(2, (batch,))}
    ids = torch.randint(3, VOCABULARY, (batch, length))
    return {"input_ids": ids, "labels": ids.clone()}
