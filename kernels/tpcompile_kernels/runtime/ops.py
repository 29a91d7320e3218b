"""Makes a launcher a PyTorch op. On a GPU it is checked and planned once for each shape, then replayed."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..domain import require
from ..precision import allows_tf32
from . import Runner, gpu_at, runner_for
from .recording import ALIGNMENT, LaunchPlan, record

Launcher = Callable[..., Any]  # of a runner, and then the op's arguments

MOST_PLANS = 4096  # with lengths that keep changing, the oldest make room
LAUNCHERS: dict[str, Launcher] = {}
# Ops whose sizes may depend on data. Planning takes many times as long as a call without a plan, so they
# get one only for sizes that keep coming: twice is not enough, since a checkpoint repeats its forward.
PLANNED_LATE: set[str] = set()
_CALLS_BEFORE_A_PLAN = 2
_recent: deque[int] = deque(maxlen=256)  # the hashes of their calls without a plan


def kernel_op(launcher: Launcher) -> torch.library.CustomOpDef:
    """`torch.ops.tpcompile_kernels.NAME`, which takes the launcher's arguments after its runner."""
    name, signature = launcher.__name__, inspect.signature(launcher)

    @functools.wraps(launcher)
    def op(*arguments: Any) -> Any:
        if (device := _first_tensor(arguments).device).type == "cuda":
            return _by_signature(name, arguments)[0]
        return launcher(runner_for(device), *arguments)

    op.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    LAUNCHERS[name] = launcher
    return torch.library.custom_op(f"tpcompile_kernels::{name}", op, mutates_args=())


def checked_op(
    declines: Callable[..., str | None], outputs: Callable[..., Any], name: str | None = None
) -> Callable[[Launcher], torch.library.CustomOpDef]:
    """`kernel_op`, with a check of the arguments and a fake. The op is named as its launcher by default.

    `declines` returns why the op cannot take its arguments, or None. `outputs` allocates its results.
    Each is passed those of the op's arguments that it names.
    """

    def define(launcher: Launcher) -> torch.library.CustomOpDef:
        op_name, parameters = name or launcher.__name__, list(inspect.signature(launcher).parameters)[1:]
        reason_for, allocate = (_taking(parameters, function) for function in (declines, outputs))

        @functools.wraps(launcher)
        def checked(runner: Runner, *arguments: Any) -> Any:
            require(op_name, reason_for(arguments))
            return launcher(runner, *arguments)

        def fake(*arguments: Any) -> Any:
            require(op_name, reason_for(arguments))
            return allocate(arguments)

        checked.__name__ = op_name
        op = kernel_op(checked)
        op.register_fake(fake)
        return op

    return define


def _taking(parameters: list[str], function: Callable[..., Any]) -> Callable[[tuple[Any, ...]], Any]:
    """`function` as a function of the values of all `parameters`, of which it names some."""
    positions = [parameters.index(name) for name in inspect.signature(function).parameters]
    # The dispatcher leaves out the last arguments where they have their defaults.
    return lambda arguments: function(*(arguments[i] for i in positions if i < len(arguments)))


class _CallSites(dict[Hashable, LaunchPlan]):
    """For callers that know their tensors' sizes, strides and dtypes without looking, such as Inductor.

    `CALL_SITES[op, unused, ...](*arguments)` calls the op, and may give None for the results numbered
    in `unused`. The rest of the key must determine all of the arguments but the tensors' addresses.
    """

    def __missing__(self, key: tuple[Any, ...]) -> LaunchPlan:
        def first_call(*arguments: Any) -> Any:
            result, plan = _by_signature(key[0], arguments, key[1])
            if plan:
                _keep(self, key, plan)
            return result

        return first_call


CALL_SITES = _CallSites()
_plans: dict[Hashable, LaunchPlan] = {}


def forget_plans() -> None:
    """For when a tile or a peer buffer changes, since recorded plans have the old ones built in."""
    CALL_SITES.clear()
    _plans.clear()


def _by_signature(
    name: str, arguments: tuple[Any, ...], unused: tuple[int, ...] = ()
) -> tuple[Any, LaunchPlan | None]:
    first = _first_tensor(arguments)
    gpu, tf32 = gpu_at(first.device), allows_tf32(first.dtype)
    if plan := _plans.get(key := (name, unused, tf32, _signature_of(arguments))):
        if torch.cuda.current_device() == gpu.device.index:
            return plan(*arguments), plan
        with gpu.current():
            return plan(*arguments), plan
    if name in PLANNED_LATE and _recent.count(hash(key)) < _CALLS_BEFORE_A_PLAN:
        _recent.append(hash(key))
        with gpu.current():
            return LAUNCHERS[name](gpu, *arguments), None
    result, plan = record(
        gpu,
        LAUNCHERS[name],
        arguments,
        otherwise=lambda *others: _by_signature(name, others)[0],
        is_stale=(lambda: allows_tf32(torch.float32) != tf32) if first.dtype == torch.float32 else None,
        unused=unused,
    )
    if plan:
        _keep(_plans, key, plan)
    return result, plan


def _keep(plans: dict[Hashable, LaunchPlan], key: Hashable, plan: LaunchPlan) -> None:
    if len(plans) >= MOST_PLANS:
        plans.pop(next(iter(plans)), None)
    plans[key] = plan


def _first_tensor(arguments: tuple[Any, ...]) -> Tensor:
    first = arguments[0]
    return first if isinstance(first, Tensor) else first[0]


def _signature_of(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % ALIGNMENT
    return tuple(map(_signature_of, x)) if isinstance(x, list | tuple) else x
