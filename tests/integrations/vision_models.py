"""Tiny vision-language models, and batches with any number and size of images."""

import copy

import torch
import transformers

IMAGE, VIDEO, START, END = 130, 129, 128, 127
_TEXT = dict(vocab_size=131, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
_TEXT |= dict(num_key_value_heads=2, head_dim=16, bos_token_id=1, eos_token_id=2, pad_token_id=0)
_TOWER = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
_TOWER |= dict(image_size=16, patch_size=4)
_ROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3]))
_QWEN = dict(text_config=_TEXT | _ROPE, image_token_id=IMAGE, video_token_id=VIDEO)
_QWEN |= dict(vision_start_token_id=START, vision_end_token_id=END)
_QWEN_TOWER = dict(
    depth=2, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=64, patch_size=2
)
_IDEFICS = dict(text_config=_TEXT | {"model_type": "llama"}, vision_config=_TOWER, image_token_id=IMAGE)
_IDEFICS |= dict(pad_token_id=0)

CONFIGS = {
    "llava": dict(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_TOWER | {"model_type": "clip_vision_model", "patch_size": 8, "num_hidden_layers": 3},
        image_token_index=IMAGE,
    ),
    "qwen2_5_vl": _QWEN | dict(vision_config=_QWEN_TOWER | dict(window_size=8, fullatt_block_indexes=[1])),
    "qwen2_vl": _QWEN
    | dict(vision_config=dict(depth=2, embed_dim=32, hidden_size=64, num_heads=2, patch_size=2)),
    "qwen3_vl": _QWEN
    | dict(vision_config=_QWEN_TOWER | dict(num_position_embeddings=16, deepstack_visual_indexes=[0])),
    "gemma3": dict(text_config=_TEXT, vision_config=_TOWER, mm_tokens_per_image=4, image_token_index=IMAGE),
    "paligemma": dict(
        text_config=_TEXT | {"model_type": "gemma"},
        vision_config=_TOWER
        | {"model_type": "siglip_vision_model", "patch_size": 8, "vision_use_head": False},
        image_token_index=IMAGE,
        projection_dim=64,
    ),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}


def vision_model(family):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():  # some start as zeros, which would cut off the tower's gradients
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def prompt(family, *grids):
    """One sequence. A grid is an image's patches down and across, where the family lets sizes differ."""
    has_grids = family.startswith("qwen")
    images = [[START, *[IMAGE] * (h * w // 4 if has_grids else 4), END] for h, w in grids]
    ids = torch.tensor([[5, *(token for image in images for token in image), 9, 17, 40]])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if family in ("gemma3", "paligemma"):
        batch["token_type_ids"] = (ids == IMAGE).long() if family == "gemma3" else (ids == 40).long()
    if grids and has_grids:
        batch["pixel_values"] = torch.randn(sum(h * w for h, w in grids), 24)
        batch["image_grid_thw"] = torch.tensor([[1, *grid] for grid in grids])
        batch["mm_token_type_ids"] = (ids == IMAGE).int()
    elif grids:
        pixels = torch.randn(len(grids), 3, 16, 16)
        batch["pixel_values"] = pixels[None] if CONFIGS[family] is _IDEFICS else pixels
    return batch
