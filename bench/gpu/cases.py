"""The cases, with the most telling first in case time runs out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, astuple, dataclass
from functools import partial
from typing import Any

import torch

from bench.gpu import attention, block, swiglu
from bench.gpu.attention import AttentionShape
from bench.gpu.block import BlockShape
from bench.gpu.ceilings import measure_ceilings
from bench.gpu.contest import Contest, hold
from bench.gpu.swiglu import MlpShape
from tpcompile_kernels.tuning.worker import Job, Outcome

Builder = Callable[[Any, torch.dtype, str], Contest]
Row = tuple[Sequence[Builder], Any, torch.dtype]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ATTENTION = (attention.attention_forward, attention.attention_backward)
SWIGLU = (
    swiglu.swiglu_forward,
    swiglu.swiglu_backward,
    swiglu.swiglu_backward_input,
    swiglu.swiglu_backward_weight,
)

# The fp64 twin holds several whole score matrices, so batch * heads * length**2 stays within 2**30.
_GPU: list[Row] = [
    # Llama 3 8B on 2 ranks, then 70B on 8
    (ATTENTION, AttentionShape(2, 4096, 16, 4, 128), BF16),
    (SWIGLU, MlpShape(8192, 4096, 7168), BF16),
    ([block.block_training, block.block_inference], BlockShape(2, 4096, 4096, 16, 4, 128, 7168), BF16),
    (ATTENTION, AttentionShape(1, 8192, 8, 1, 128), BF16),
    (SWIGLU, MlpShape(8192, 8192, 3584), BF16),
    ([block.block_training], BlockShape(1, 8192, 8192, 8, 1, 128, 3584), BF16),
    # Llama 3 8B on 8 ranks, from long sequences to decoding
    (ATTENTION, AttentionShape(1, 16384, 4, 1, 128), BF16),
    (ATTENTION, AttentionShape(8, 512, 4, 1, 128), BF16),
    (SWIGLU, MlpShape(512, 4096, 1792), BF16),
    ([swiglu.swiglu_inference], MlpShape(16, 4096, 1792), BF16),
    # The other tiles and dtypes, with ragged tails and unaligned rows
    (ATTENTION, AttentionShape(2, 4096, 16, 4, 128, causal=False), BF16),
    (ATTENTION, AttentionShape(4, 2048, 16, 16, 64), FP16),
    (ATTENTION, AttentionShape(2, 4096, 8, 4, 256), BF16),
    (ATTENTION, AttentionShape(3, 1025, 6, 2, 80), BF16),
    (ATTENTION, AttentionShape(3, 333, 4, 4, 16, causal=False), FP16),
    (ATTENTION, AttentionShape(2, 2048, 12, 12, 64), FP32),
    (ATTENTION, AttentionShape(2, 2048, 8, 8, 128), FP32),
    (SWIGLU, MlpShape(1025, 1000, 1365), FP16),
    (SWIGLU, MlpShape(4096, 2048, 2816), FP32),
]

_CPU: list[Row] = [
    (ATTENTION, AttentionShape(1, 40, 4, 2, 16), BF16),
    ([*SWIGLU, swiglu.swiglu_inference], MlpShape(24, 32, 40), BF16),
    ([block.block_training, block.block_inference], BlockShape(2, 24, 64, 2, 1, 16, 48), FP32),
]


@dataclass(frozen=True)
class Case:
    name: str
    parameters: dict[str, Any]
    job: Job


def all_cases(device: str) -> Iterator[Case]:
    yield Case("ceilings", {}, partial(measure_ceilings, device))
    for builders, shape, dtype in _GPU if device == "cuda" else _CPU:
        dtype_name = str(dtype).removeprefix("torch.")
        sizes = "x".join(str(size) for size in astuple(shape) if not isinstance(size, bool))
        mask = "" if getattr(shape, "causal", True) else "-full"
        for build in builders:
            yield Case(
                f"{build.__name__}-{dtype_name}-{sizes}{mask}",
                {"dtype": dtype_name, **asdict(shape)},
                partial(_run, build, shape, dtype, device),
            )


def _run(build: Builder, shape: Any, dtype: torch.dtype, device: str) -> Outcome:
    torch.manual_seed(0)
    torch.compiler.reset()  # past its limit of recompiles, Dynamo would stop compiling the peers
    return hold(build(shape, dtype, device))
