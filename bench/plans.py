"""Compares `explain`'s estimate of the inferred plan with that of a Megatron plan, for full-size models."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.text import aligned
from tpcompile.tools.explain.explanation import Explanation, explain
from tpcompile.tools.scenario import Scenario
from tpcompile_cli.values import positive

_LAYER = "model.layers.*."


def _pair(module: str, first: str, second: str) -> dict[str, Any]:
    """Projections that split their outputs, and the one that sums them up."""
    styles = dict.fromkeys(first.split(), "colwise") | {second: "rowwise"}
    return {f"{_LAYER}{module}.{name}": style for name, style in styles.items()}


def _experts(**specs: list[str | None]) -> dict[str, Any]:
    return {f"{_LAYER}mlp.experts.{name}": spec for name, spec in specs.items()}


_VOCABULARY = {name: ["tp", None] for name in ("model.embed_tokens.weight", "lm_head.weight")}
_ATTENTION = _pair("self_attn", "q_proj k_proj v_proj", "o_proj")
_MLP = _pair("mlp", "gate_proj up_proj", "down_proj")
_EXPERTS = _experts(gate_up_proj=[None, "tp", None], down_proj=[None, None, "tp"])
_LLAMA = dict(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, vocab_size=128256)
_QWEN = dict(hidden_size=2048, num_hidden_layers=48, head_dim=128, num_experts=128, num_experts_per_tok=8)
# The configs' defaults are those of gpt-oss-120b and DeepSeek-V3.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Llama 3 70B": (
        {"model_type": "llama", "num_attention_heads": 64, "num_key_value_heads": 8} | _LLAMA,
        _ATTENTION | _MLP,
    ),
    "Qwen3-30B-A3B": ({"model_type": "qwen3_moe"} | _QWEN, _ATTENTION | _EXPERTS),
    "gpt-oss-120b": (
        {"model_type": "gpt_oss"},
        _ATTENTION
        | {f"{_LAYER}self_attn.sinks": ["tp"]}
        | _experts(
            gate_up_proj=[None, None, "tp"], gate_up_proj_bias=[None, "tp"], down_proj=[None, "tp", None]
        ),
    ),
    "DeepSeek-V3": (
        {"model_type": "deepseek_v3"},
        _pair("self_attn", "q_b_proj kv_b_proj", "o_proj")
        | _pair("mlp.shared_experts", "gate_proj up_proj", "down_proj")
        | _MLP
        | _EXPERTS,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", type=positive, nargs="+", default=[8, 16])


def run(arguments: argparse.Namespace) -> int:
    rows = [["model", "ranks", "inferred ms", "by hand ms", "ratio"]]
    for name in arguments.models:
        for ranks in arguments.ranks:
            inferred, by_hand = (each.time.step for each in explain_both(name, ranks))
            times = (f"{1e3 * seconds:.0f}" for seconds in (inferred, by_hand))
            rows.append([name, str(ranks), *times, f"{inferred / by_hand:.2f}x"])
    print(aligned(rows))
    return 0


def explain_both(name: str, ranks: int) -> tuple[Explanation, Explanation]:
    config, plan = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "plan.json").write_text(json.dumps(_VOCABULARY | plan))
        scenario = Scenario(folder, {"tp": ranks}, dtype="bfloat16")
        return explain(scenario), explain(replace(scenario, plan=Path(folder, "plan.json")))
