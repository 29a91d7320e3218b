"""The roofline: what the device reaches on a large copy and on a large bf16 product."""

import torch

from bench.kernels.setting import Setting
from tpcompile_kernels.tuning.measure import start_afresh
from tpcompile_kernels.tuning.worker import Outcome


def measure_ceilings(setting: Setting) -> Outcome:
    device = setting.device
    if setting.timer is None:
        return {"status": "ok"}
    start_afresh(device)
    side = 8192 if device.type == "cuda" else 64
    left, right, product = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    source, copy = torch.randn(2, 2 * side, side, device=device)
    work = {"product": lambda: torch.mm(left, right, out=product), "copy": lambda: copy.copy_(source)}
    timings = setting.timer(work, device)
    return {
        "status": "ok",
        "tflop_per_s": 2 * side**3 / timings["product"].median_us / 1e6,
        "gb_per_s": 2 * source.nbytes / timings["copy"].median_us / 1e3,
    }
