"""What the device reaches on a large copy and a large product, to read the other rates against."""

import torch

from bench.gpu.contest import rates
from tpcompile_kernels.tuning.timing import time_interleaved
from tpcompile_kernels.tuning.worker import Outcome


def measure_ceilings(device: str) -> Outcome:
    side = 8192 if device == "cuda" else 64
    left, right, product = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    source, copy = torch.randn(2, 2 * side, side, device=device)
    timings = time_interleaved(
        {"product": lambda: torch.mm(left, right, out=product), "copy": lambda: copy.copy_(source)},
        left.device,
    )
    measured = {
        "product": rates(timings["product"], flops=2 * side**3),
        "copy": rates(timings["copy"], moved_bytes=2 * source.nbytes),
    }
    return {"status": "ok"} | ({"timings": measured} if device == "cuda" else {})
