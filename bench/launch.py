"""Time the host's work for a launch of each kernel, beside that for one of Inductor's."""

import argparse
import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from bench.kernels.llama import CONTEXT, HEAD_SIZE, LlamaShard
from tpcompile.backend import compile_graph
from tpcompile_kernels import attention, collective, mlp, norm, projection
from tpcompile_kernels.runtime import Gpu

FEW, MANY = 2, 18  # calls in a graph. What a graph costs by itself drops out of their difference.
ROUNDS = 400
TARGET = 1.5

NumberedCall = Callable[[int], Any]  # of a number, which sets a call apart so that none merges with another


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")


def _calls(rank: LlamaShard) -> dict[str, NumberedCall]:
    """Each reads its own first tensor, and returns the results that a model would use."""
    xs, hiddens = ([_zeros(16, width) for _ in range(MANY)] for width in (rank.width, rank.hidden))
    prompts, tokens = ([_zeros(1, rank.heads, n, HEAD_SIZE) for _ in range(MANY)] for n in (512, 1))
    residual, scale, cos = _zeros(16, rank.width), _zeros(rank.width), _zeros(1, HEAD_SIZE)
    qkv = [_zeros(heads * HEAD_SIZE, rank.width) for heads in (rank.heads, rank.kv_heads, rank.kv_heads)]
    gate, up = _zeros(rank.hidden, rank.width), _zeros(rank.hidden, rank.width)
    down, hidden = _zeros(rank.width, rank.hidden), _zeros(16, rank.hidden)
    cache = _zeros(1, rank.kv_heads, CONTEXT, HEAD_SIZE)
    norming = (residual, scale, None, 1e-5, False, 0.0, torch.bfloat16)
    scoring = (0.1, 0.0, None, None, -math.inf)
    # A group of one rank, so that nothing waits.
    buffer = torch.zeros(1 << 24, dtype=torch.uint8, device="cuda")
    collective.register_group("alone", collective.Peers(0, [buffer]))
    return {
        "norm_forward": lambda i: norm.norm_forward(xs[i], *norming)[:2],
        "qkv_forward": lambda i: projection.qkv_forward(
            xs[i], qkv, [None] * 3, cos, cos, 2, HEAD_SIZE, False
        ),
        "mlp_forward": lambda i: mlp.mlp_forward(xs[i], gate, up, None, None, "silu", False)[:1],
        "mlp_backward": lambda i: mlp.mlp_backward(xs[i], down, hidden, hidden, "silu"),
        "skinny_forward": lambda i: [projection.skinny_forward(hiddens[i], down, None)],
        "attention_forward": lambda i: attention.attention_forward(
            prompts[i], cache, cache, None, None, *scoring
        ),
        "attention_decode": lambda i: [attention.attention_decode(tokens[i], cache, cache, None, *scoring)],
        "all_reduce_norm": lambda i: collective.all_reduce_norm(xs[i], *norming, "alone", 1, None)[:2],
    }


def _inductors(results: int, width: int) -> NumberedCall:
    """One kernel: an add and an RMSNorm that write so many tensors. Equal sizes would be fused into one."""
    xs, scale = [_zeros(2 + i, width) for i in range(MANY)], _zeros(width)

    def call(i: int) -> list[Tensor]:
        summed = xs[i] + scale
        return [rms_norm(summed, [width], scale, 1e-5), summed, summed.relu()][:results]

    return call


def _graph(call: NumberedCall, count: int, backend: Any) -> Callable[[], Any]:
    def calls() -> list[Any]:
        return [call(i) for i in range(count)]

    calls.__code__ = calls.__code__.replace()  # Dynamo's cache belongs to the code
    return torch.compile(calls, backend=backend, fullgraph=True, dynamic=False)


def _launches(call: NumberedCall) -> int:
    """Of Triton kernels in one call, counted as its plan is recorded."""
    with mock.patch.object(Gpu, "driver_call", autospec=True, side_effect=Gpu.driver_call) as launch:
        call(0)
    return launch.call_count


def _seconds(graph: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    graph()
    return time.perf_counter() - began


@torch.no_grad()
def run(arguments: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        sys.exit(
            "bench launch: PyTorch sees no GPU. Run it as: python -m tests.stub_gpu python -m bench launch"
        )
    calls = _calls(rank := LlamaShard("8b", 8))
    launches = {name: _launches(call) for name, call in calls.items()}
    results = {name: len(call(0)) for name, call in calls.items()}
    ours = functools.partial(compile_graph, options={"kernels": "torch"})
    candidates: dict[Any, tuple[NumberedCall, Any]] = {name: (call, ours) for name, call in calls.items()}
    candidates |= {count: (_inductors(count, rank.width), "inductor") for count in set(results.values())}
    graphs = {
        (key, n): _graph(call, n, backend) for key, (call, backend) in candidates.items() for n in (FEW, MANY)
    }
    best = dict.fromkeys(graphs, math.inf)
    for _ in range(ROUNDS):
        for key, graph in graphs.items():
            best[key] = min(best[key], _seconds(graph))
    each = {key: 1e6 * (best[key, MANY] - best[key, FEW]) / (MANY - FEW) for key in candidates}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. The target is {TARGET}x at most.")
    print(f"{'':18}launches  results  us a launch  Inductor's  ratio")
    for name in calls:
        own, inductors = each[name] / launches[name], each[results[name]]
        print(
            f"{name:18}{launches[name]:8}{results[name]:9}{own:13.1f}{inductors:12.1f}{own / inductors:6.2f}x"
        )
    return 0
