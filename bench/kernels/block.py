"""One rank's share of a Llama block, without communication, through the compiler and through Inductor."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from bench.kernels.compiler import Lowered
from bench.kernels.setting import Setting
from tpcompile_kernels.tuning.comparison import Computation, Reference, compare_with_baselines, compiled, step
from tpcompile_kernels.tuning.measure import start_afresh
from tpcompile_kernels.tuning.worker import Outcome

MAX_AUTOTUNE = "inductor max-autotune"
EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class Block:
    """It trains on `length` tokens or, given a `context`, decodes them over a static KV cache."""

    batch: int
    length: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    context: int = 0
    dtype: str = "bfloat16"

    @property
    def _weight_shapes(self) -> list[tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        entering = [(features, self.width) for features in (queries, keys, keys, self.hidden, self.hidden)]
        return [*entering, (self.width, queries), (self.width, self.hidden)]

    def inputs(self, device: torch.device) -> list[Tensor]:
        dtype = getattr(torch, self.dtype)
        random = functools.partial(torch.randn, dtype=dtype, device=device)
        weights = [random(shape) * shape[1] ** -0.5 for shape in self._weight_shapes]
        scales = [1 + random(self.width) / 8 for _ in range(2)]
        learned = [random(self.batch, self.length, self.width), *weights, *scales]
        end = self.context or self.length
        positions = torch.arange(end - self.length, end, device=device)
        frequencies = 500_000 ** -(torch.arange(0, self.head_size, 2, device=device) / self.head_size)
        angles = (positions[:, None] * frequencies).repeat(1, 2)
        tables = [angles.cos().to(dtype), angles.sin().to(dtype)]
        if not self.context:
            return [tensor.requires_grad_() for tensor in learned] + tables
        cache = [random(self.batch, self.kv_heads, self.context, self.head_size) for _ in range(2)]
        return [*learned, *tables, *cache, positions]

    def plain(self, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
        w_q, w_k, w_v, w_gate, w_up, w_out, w_down, attention_scale, mlp_scale, cos, sin, *cache = others
        h = rms_norm(x, [self.width], attention_scale, EPS)
        q, k, v = (linear(h, w).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for w in (w_q, w_k, w_v))
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        mask = None
        if cache:
            keys, values, positions = cache
            k, v = keys.index_copy_(2, positions, k), values.index_copy_(2, positions, v)
            mask = (torch.arange(self.context, device=x.device) <= positions[:, None])[None, None]
        mixed = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), w_out)
        h = rms_norm(x, [self.width], mlp_scale, EPS)
        return [x + linear(silu(linear(h, w_gate)) * linear(h, w_up), w_down)]

    @property
    def _parameters(self) -> int:
        return sum(rows * columns for rows, columns in self._weight_shapes)

    @property
    def flops(self) -> int:
        keys_seen = self.context or (self.length + 1) // 2
        per_token = 2 * self._parameters + 4 * self.heads * self.head_size * keys_seen
        return (1 if self.context else 3) * self.batch * self.length * per_token

    @property
    def moved_bytes(self) -> int:
        cache = 2 * self.batch * self.kv_heads * self.context * self.head_size
        forward = self._parameters + cache + 2 * self.batch * self.length * self.width
        return (1 if self.context else 3) * forward * getattr(torch, self.dtype).itemsize


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def measure_block(block: Block, setting: Setting) -> Outcome:
    device = setting.device
    start_afresh(device)
    inputs = block.inputs(device)
    grads = [] if block.context else [torch.randn_like(inputs[0])]
    reference = Reference.of_step(block.plain, inputs, grads, inputs[0].dtype)
    lowered = Lowered(block.plain, setting)
    # Inductor's own CUDA graphs would copy the inputs, so both sides are captured in the same way.
    baseline = compiled(block.plain, device, mode="max-autotune-no-cudagraphs")
    ours, theirs = step(lowered.forward, inputs, grads), step(baseline, inputs, grads)
    ours()  # an error of the compiler's is no wrong result
    if block.context and device.type == "cuda":
        ours, theirs = replayed(ours), replayed(theirs)
    if fault := reference.fault(ours):
        return {"status": "wrong", "reason": fault, **lowered.report()}
    outcome = (
        compare_with_baselines(ours, {MAX_AUTOTUNE: theirs}, reference, setting.timer) | lowered.report()
    )
    if block.context:
        outcome.pop("peak_bytes", None)  # a replay allocates nothing
    return outcome


def replayed(computation: Computation) -> Computation:
    """Captures a CUDA graph, after warming up on a side stream as capture requires."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            computation()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = computation()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay
