"""Drives the rule validator with the ATen calls that PyTorch's OpInfo samples make, forward and backward."""

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.fx.node import map_aggregate

from tpcompile.compat import (
    TorchDispatchMode,
    aten,
    is_only_composite,
    select_decomp_table,
    tree_leaves,
    tree_map_only,
)
from tpcompile.compat.modes import functional, functionalizing
from tpcompile.rules import Call, rule_for

from .validate import Validation, validate

SAMPLES_PER_DTYPE = 16
COMMONEST_SIZE = 5
# Of each group, the first that an op takes.
_DTYPES = [
    (torch.float64, torch.float32),
    (torch.int64, torch.int32),
    (torch.bool,),
    (torch.complex128, torch.complex64),
]
# An op has the last of these that any of its samples shows.
OUTCOMES = (
    "have no sample that can be traced on a CPU",
    "have a rule",
    "decompose into ops with rules",
    "fall back to gathered inputs",
    "fail",
    "are wrong",
)
UNTRACED, HAS_RULE, DECOMPOSES, FALLS_BACK, FAILS, WRONG = OUTCOMES


class Census:
    """What becomes of each OpInfo op. Calls of one form are validated once between all of them."""

    def __init__(self, infos: Iterable[Any]) -> None:
        self.outcomes: dict[str, str] = {}
        self.fallbacks: set[str] = set()
        self.validation = Validation()
        self.forms: dict[Hashable, str] = {}  # the outcome of each
        with warnings.catch_warnings(action="ignore"):
            for info in infos:
                found = (outcome for sample in _samples(info) for outcome in self._outcomes(info, sample))
                self.outcomes[info.full_name] = max(found, key=OUTCOMES.index, default=UNTRACED)

    def _outcomes(self, info: Any, sample: Any) -> Iterator[str]:
        forward, backward = _calls_of(info, sample)
        if len(forward) > 1:
            yield DECOMPOSES
        for call in (*forward, *backward):
            if (form := _form_of(call)) not in self.forms:
                self.forms[form] = self._outcome_of(call)
            yield self.forms[form]

    def _outcome_of(self, call: Call) -> str:
        if not _is_dense((call.operands, call.results)):
            return UNTRACED
        if any(x.is_conj() or x.is_neg() for x in call.operands):  # inside a mode, the op ignored that
            call = dataclasses.replace(call, result=call.run())
        self.validation += (found := validate(call, COMMONEST_SIZE))
        if found.failures:
            return WRONG if found.wrong else FAILS
        if rule_for(call) is None and _is_reported(call):
            self.fallbacks.add(str(call.op))
            return FALLS_BACK
        return HAS_RULE

    def __str__(self) -> str:
        outcomes = list(self.outcomes.values())
        return "\n".join(
            [
                f"{len(outcomes)} OpInfo ops, up to {SAMPLES_PER_DTYPE} samples for each dtype:",
                *(f"  {outcomes.count(outcome):4} {outcome}" for outcome in (*OUTCOMES[1:], UNTRACED)),
                "ATen ops that fall back, in some form or in all:",
                *(f"  {op}" for op in sorted(self.fallbacks)),
                f"{len(self.forms)} forms of call, run in {self.validation}",
            ]
        )


def _is_reported(call: Call) -> bool:
    """As a fallback, if it has no rule. An op that reads only numbers has nothing to gather."""
    if torch.Tag.nondeterministic_seeded in call.op.tags:
        return call.op is not aten.rand.default
    return any(x.ndim for x in call.operands) and any(map(torch.is_tensor, tree_leaves(call.result)))


def _samples(info: Any) -> Iterator[Any]:
    """Spread evenly over those that an op has, since each kind of sample comes in a run."""
    for group in _DTYPES:
        for dtype in [dtype for dtype in group if dtype in info.supported_dtypes("cpu")][:1]:
            has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradient))
            count = min(len(samples), SAMPLES_PER_DTYPE)
            yield from (samples[i * len(samples) // count] for i in range(count))


def _calls_of(info: Any, sample: Any) -> tuple[list[Call], list[Call]]:
    """In forward and in backward. A phase has none if PyTorch cannot trace it, with any backend."""
    arguments = (sample.input, *sample.args), sample.kwargs
    if not _is_dense(arguments):
        return [], []
    args, kwargs = tree_map_only(torch.Tensor, functional, arguments)
    forward, backward = _Decomposing(), _Decomposing()
    try:
        with functionalizing(), forward:
            outputs = _differentiable(info(*args, **kwargs))
    except Exception:
        return [], []
    try:
        with functionalizing():
            gradients = [torch.randn_like(output) for output in outputs]
            with backward:
                torch.autograd.grad(outputs, _differentiable((args, kwargs)), gradients, allow_unused=True)
    except Exception:
        return forward.calls, []
    return forward.calls, backward.calls


def _is_dense(values: Any) -> bool:
    return all(x.layout == torch.strided for x in tree_leaves(values) if torch.is_tensor(x))


def _differentiable(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if torch.is_tensor(x) and x.requires_grad]


class _Decomposing(TorchDispatchMode):
    """Keeps the calls that would be nodes of the compiler's graph, with real values."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._decompositions = select_decomp_table()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._decompositions or is_only_composite(func):
            with self:
                result = self._decompositions.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if func is aten.empty.memory_format:
            result.zero_()  # so that a run can be repeated
        if func is not aten.detach.default:
            self.calls.append(Call(func, args, kwargs, result))
        return result


def _form_of(call: Call) -> Hashable:
    """Equal for calls that differ only in values, or in sizes and numbers that are alike to a rule."""
    places: dict[Any, int] = {0: 0, 1: 1}  # which sizes are equal matters, and not what they are

    def coarse(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.dtype, tuple(places.setdefault(size, len(places)) for size in x.shape)
        if isinstance(x, int) and abs(x) > 3:
            return places.get(x, x > 0)
        if isinstance(x, float | complex):
            return x if x in (0, 1) else str(x - x)  # finite or not
        return x

    return call.op, str(map_aggregate((call.args, call.kwargs, call.result), coarse))
