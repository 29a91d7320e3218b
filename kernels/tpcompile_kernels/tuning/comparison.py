"""Checks our version of a computation against fp64, then times it beside its baselines."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from ..workload import Forward
from .timing import Timer
from .worker import Outcome, context_is_usable, first_line

Computation = Callable[[], Sequence[Tensor]]

OURS, INDUCTOR = "tpcompile", "inductor"
CANNOT_RUN = "it cannot run"
UNRIVALLED = "unrivalled"  # in the outcome of a workload whose verdict does not depend on its speed
ALLOWED_ERROR_RATIO = 2
FEW_ELEMENTS = 64
LONG_SUM_ERROR = 1e-5  # by which two orders of a long sum in fp32 may differ


class Reference:
    """The results in fp64, and the error allowed in each: twice that of eager PyTorch.

    Where fp64 does not fit in memory, eager PyTorch's results stand in, with a fixed allowance.
    """

    def __init__(self, plain: Computation, exact: Computation, dtype: torch.dtype) -> None:
        theirs = plain()
        rounding = torch.finfo(dtype).eps / 2
        self.device = theirs[0].device
        self._kinds = [(result.shape, result.dtype) for result in theirs]
        try:
            self.name, self._wanted = "fp64", exact()
        except torch.OutOfMemoryError:
            self.name, self._wanted = "eager", theirs
            self._allowed = [max(4 * rounding, LONG_SUM_ERROR)] * len(theirs)
            return
        finally:
            torch.cuda.empty_cache()  # fp64 may have taken the memory that loading a kernel needs
        # The error of a few numbers, such as a loss, is often far below one rounding by luck.
        floors = [rounding if result.numel() < FEW_ELEMENTS else 0 for result in theirs]
        self._allowed = [
            max(ALLOWED_ERROR_RATIO * error, floor)
            for error, floor in zip(self.errors(theirs), floors, strict=True)
        ]

    @staticmethod
    def of_step(
        plain: Forward, inputs: Sequence[Tensor], grads: Sequence[Tensor], dtype: torch.dtype
    ) -> "Reference":
        return Reference(
            step(plain, inputs, grads), lambda: step(plain, _in_fp64(inputs), _in_fp64(grads))(), dtype
        )

    def errors(self, results: Sequence[Tensor]) -> list[float]:
        """Relative, in the 2-norm."""
        return [_distance(result, wanted) for result, wanted in zip(results, self._wanted, strict=True)]

    def fault(self, ours: Computation) -> str | None:
        """What is wrong with `ours`. A transient error, or one that lost the CUDA context, is raised."""
        try:
            results = ours()
            if [(result.shape, result.dtype) for result in results] != self._kinds:
                return "the results do not have PyTorch's shapes and dtypes"
            for index, (error, allowed) in enumerate(zip(self.errors(results), self._allowed, strict=True)):
                if not error <= allowed:
                    return f"result {index} is off by {error:.2g}, and {allowed:.2g} is allowed"
            earlier = [result.clone() for result in results]  # a CUDA graph writes to the same tensors
            return None if all(map(torch.equal, earlier, ours())) else "two runs gave different bits"
        except Exception as error:
            if is_transient(error) or not context_is_usable():
                raise
            return f"{CANNOT_RUN}: {first_line(error)}"


def is_transient(error: Exception) -> bool:
    # Only PyTorch's allocator raises its own type. The driver and cuBLAS say it in words.
    lacks_memory = "out of memory" in str(error) or "ALLOC_FAILED" in str(error)
    return lacks_memory or isinstance(error, torch.OutOfMemoryError | MemoryError | OSError)


def _distance(result: Tensor, wanted: Tensor) -> float:
    difference = result.to(torch.float64, copy=True).sub_(wanted).norm().item()
    return difference / (torch.linalg.vector_norm(wanted, dtype=torch.float64).item() or 1)


def compare_with_baselines(
    ours: Computation, baselines: Mapping[str, Computation], reference: Reference, timer: Timer | None
) -> Outcome:
    """Errors, times and peak memory, once `ours` has passed its check. Without a `timer`, no times."""
    errors = {OURS: reference.errors(ours())}
    running, unavailable = {OURS: ours}, {}
    for name, baseline in baselines.items():
        try:
            errors[name] = reference.errors(baseline())
            running[name] = baseline
        except Exception as error:
            if not context_is_usable() or (name == INDUCTOR and isinstance(error, torch.OutOfMemoryError)):
                raise
            unavailable[name] = first_line(error)
    if len(running) == 1:
        raise RuntimeError(f"no baseline can run: {unavailable}")
    outcome: Outcome = {
        "status": "ok",
        "errors": {name: [e if math.isfinite(e) else None for e in found] for name, found in errors.items()},
        "unavailable": unavailable,
    }
    if timer is not None:
        outcome["timings"] = {name: asdict(t) for name, t in timer(running, reference.device).items()}
    if reference.device.type == "cuda":
        outcome["peak_bytes"] = {name: peak_bytes(run, reference.device) for name, run in running.items()}
    return outcome


def peak_bytes(computation: Computation, device: torch.device) -> int:
    """The most that it holds at once, with its results and without its inputs."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    computation()
    return torch.cuda.max_memory_allocated(device) - before


def step(forward: Forward, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Computation:
    """Forward's results and, if there are `grads` for them, the gradients of the inputs that want one."""
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def run() -> Sequence[Tensor]:
        with torch.set_grad_enabled(bool(grads)):
            results = forward(*inputs)
        if not grads:
            return results
        pairs = [(result, grad) for result, grad in zip(results, grads, strict=True) if result.requires_grad]
        outputs, given = zip(*pairs, strict=True)
        return [*(result.detach() for result in results), *torch.autograd.grad(outputs, leaves, given)]

    return run


def _in_fp64(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in tensors
    ]


def compiled(function: Forward, device: torch.device, mode: str | None = None) -> Forward:
    """Inductor's version on a GPU. On a CPU, where nothing is timed, it is only traced."""
    if device.type != "cuda":
        return torch.compile(function, backend="aot_eager", dynamic=False, fullgraph=True)
    return torch.compile(function, mode=mode, dynamic=False, fullgraph=True)
