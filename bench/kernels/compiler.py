"""What only the compiler can show: which fusions fire, and what they save for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.kernels.setting import Setting
from tpcompile_kernels.runtime import gpu_at
from tpcompile_kernels.runtime.ops import forget_plans
from tpcompile_kernels.tuning.comparison import INDUCTOR, OURS, compiled
from tpcompile_kernels.tuning.measure import start_afresh
from tpcompile_kernels.tuning.worker import Outcome
from tpcompile_kernels.workload import Forward, Workload


class Lowered:
    """`plain` under `kernels="triton"`, with the setting's tiles."""

    def __init__(self, plain: Forward, setting: Setting) -> None:
        # Imported here, so that a fault in the compiler leaves the kernels' cases running.
        from tpcompile import reports
        from tpcompile.backend import compile_graph

        on_gpu = setting.device.type == "cuda"
        if on_gpu:
            gpu_at(setting.device).tiles = dict(setting.tiles)
            forget_plans()
        options: dict[str, Any] = {"kernels": "triton", "codegen": "inductor" if on_gpu else "eager"}
        self.forward = torch.compile(
            plain, backend=compile_graph, options=options, dynamic=False, fullgraph=True
        )
        earlier = len(reports())
        self._reports = lambda: reports()[earlier:]

    def report(self) -> dict[str, list[str]]:
        """After the first call."""
        kernels = [kernel.name for report in self._reports() for kernel in report.kernels]
        declined = [str(note) for report in self._reports() for note in report.declined]
        if not kernels:
            raise RuntimeError(f"it compiled without any Triton kernel; declined: {declined}")
        return {"kernels": kernels, "declined": declined}


def measure_saved(workload: Workload, setting: Setting) -> Outcome:
    start_afresh(setting.device)
    inputs = workload.inputs(setting.device)
    lowered = Lowered(workload.plain, setting)
    forwards = {OURS: lowered.forward, INDUCTOR: compiled(workload.plain, setting.device)}
    saved = {name: saved_bytes(forward, inputs) for name, forward in forwards.items()}
    return {"status": "ok", "saved_bytes": saved, **lowered.report()}


def saved_bytes(forward: Forward, inputs: Sequence[Tensor]) -> int:
    """The memory that autograd keeps for backward, beside the inputs."""
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward(*inputs)
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in given)
