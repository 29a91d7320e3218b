"""What each kernel is meant to reach on one H100 in bf16, on the shapes of real models."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench.kernels.results import Result, Results, share_of_memory, speedup


@dataclass(frozen=True)
class Goal:
    kernel: str
    wanted: float
    of: str
    figure: Callable[[Results, Result], float | None]
    unit: str = "x"
    at_most: bool = False
    applies: Callable[[Result], bool] = lambda result: True

    def __str__(self) -> str:
        return f"{'at most ' * self.at_most}{self.format(self.wanted)} {self.of}"

    def format(self, figure: float) -> str:
        return f"{figure:.0%}" if self.unit == "%" else f"{figure:.2f}x"

    def covers(self, result: Result) -> bool:
        return result["kernel"] == self.kernel and "rank" in result and self.applies(result)

    def is_met(self, figure: float) -> bool:
        return figure <= self.wanted if self.at_most else figure >= self.wanted


def _faster(kernel: str, wanted: float, of: str, prefix: str, training: bool | None = None) -> Goal:
    """Than the fastest baseline whose name starts with `prefix`."""
    return Goal(
        kernel,
        wanted,
        of,
        lambda _, result: speedup(result, prefix),
        applies=lambda result: training in (None, result["training"]),
    )


def _bandwidth(kernel: str, wanted: float, least_tokens: int, note: str) -> Goal:
    return Goal(
        kernel,
        wanted,
        f"of memory bandwidth, {note}",
        Results.share_of_bandwidth,
        "%",
        applies=lambda result: result["tokens"] >= least_tokens,
    )


def _memory(kernel: str, wanted: float, of: str, kind: str) -> Goal:
    return Goal(kernel, wanted, of, lambda _, result: share_of_memory(result, kind), "%", at_most=True)


def _share_beside_gradients(results: Results, result: Result) -> float | None:
    """Of the peak memory, less the gradients that every implementation returns."""
    sizes = result["sizes"]
    gradients = (
        (sizes["tokens"] + sizes["vocabulary"]) * sizes["width"] * getattr(torch, sizes["dtype"]).itemsize
    )
    working = {name: peak - gradients for name, peak in result.get("peak_bytes", {}).items()}
    return share_of_memory({"working": working}, "working")


TARGETS = [
    _faster("attention", 1.3, "flash SDPA", "flash"),
    _faster("attention", 1.1, "FlexAttention", "flex"),
    _faster("attention", 0.9, "cuDNN", "cudnn"),
    _bandwidth("decode", 0.8, 16, "at batch 16"),
    _faster("qkv", 1.15, "cuBLAS + Inductor", "inductor"),
    _faster("mlp", 1.1, "cuBLAS + Inductor", "inductor"),
    _memory("mlp_saved", 2 / 3, "of Inductor's saved activations", "saved_bytes"),
    _faster("experts", 1.3, "grouped_mm + Inductor", "inductor"),
    _memory("experts_saved", 0.6, "of Inductor's saved activations", "saved_bytes"),
    _bandwidth("norm", 0.85, 2048, "from 2,048 tokens"),
    Goal(
        "mean_loss", 0.25, "of the best baseline's working memory", _share_beside_gradients, "%", at_most=True
    ),
    _faster("mean_loss", 1.0, "the best baseline", ""),
    _memory("head_loss", 0.25, "of the best baseline's peak memory", "peak_bytes"),
    _faster("head_loss", 1.0, "the best baseline", ""),
    _bandwidth("skinny", 0.8, 1, "at 1 to 16 tokens"),
    _faster("block", 1.15, "Inductor max-autotune, training", "inductor", training=True),
    _faster("block", 1.3, "Inductor max-autotune, decoding", "inductor", training=False),
    _faster("llama", 1.15, "Inductor max-autotune, a training step", "inductor", training=True),
    _faster("llama", 1.3, "Inductor max-autotune, a captured token", "inductor", training=False),
]
