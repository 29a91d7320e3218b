"""One step's outputs and gradients, and their comparison with those of the unsharded model."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.compat import tree_map_only
from tpcompile.errors import ShardingError

from ..loading.calling import loss_in, loss_of
from ..loading.loader import Inputs
from ..recording import type_of
from .rounding import Mismatch, compare, is_inexact, relative_error, unit_of, widened

SAMPLES = 16
Results: TypeAlias = dict[str, torch.Tensor]  # by what they are, as in "the gradient of head.weight"


@dataclass(frozen=True)
class ModelStep:
    """One step of a model. Backward starts from the loss, or else from random gradients of all outputs."""

    inputs: Inputs
    trains: bool
    loss_only: bool

    def run(
        self,
        model: nn.Module,
        compiled: Callable[[Any], Any] = lambda function: function,
        placed: Callable[[Inputs], Inputs] = lambda inputs: tree_map_only(DTensor, _full, inputs),
        perturb: Callable[[torch.Tensor], torch.Tensor] = lambda seed: seed,
    ) -> Results:
        inputs = tree_map_only(torch.Tensor, copy.deepcopy, self.inputs)
        model.zero_grad()
        with torch.set_grad_enabled(self.trains):
            args, kwargs = placed(inputs)
            if not self.loss_only:
                output = compiled(model)(*args, **kwargs)
            elif (output := compiled(loss_of)(model, args, kwargs)) is None:
                raise ShardingError("The model returns no loss here. Leave out --loss-only.")
            outputs = {name: _full(x) for name, x in _tensors_in(output, "output")}
            if self.trains:
                roots = [_full(loss)] if (loss := loss_in(output)) is not None else [*outputs.values()]
                _backward(roots, perturb)
        leaves = (*_tensors_in(inputs[0] or inputs[1], "input"), *model.named_parameters())
        gradients = {f"the gradient of {name}": _full(x.grad) for name, x in leaves if x.grad is not None}
        return {name: x.detach() for name, x in (outputs | gradients).items()}


def _backward(outputs: list[torch.Tensor], perturb: Callable[[torch.Tensor], torch.Tensor]) -> None:
    generator, roots = torch.Generator().manual_seed(0), [x for x in outputs if x.requires_grad]
    seeds = [torch.randn(x.shape, generator=generator).to(x) if x.ndim else torch.ones_like(x) for x in roots]
    if roots:
        torch.autograd.backward(roots, [perturb(seed) if seed.ndim else seed for seed in seeds])


def _full(x: torch.Tensor) -> torch.Tensor:
    return (x.full_tensor() if isinstance(x, DTensor) else x).to_dense()


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from _tensors_in(item, f"{name}[{i}]")
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _tensors_in(item, f"{name}.{key}")


@dataclass
class Comparison:
    errors: dict[str, float] = field(default_factory=dict)  # relative, of each result that was compared
    mismatches: dict[str, Mismatch | str] = field(default_factory=dict)
    undefined: list[str] = field(default_factory=list)  # results that are NaN in the unsharded model too
    is_random: bool = False  # the model draws random numbers, so nothing was compared


def compare_results(
    got: Results, model: nn.Module, step: ModelStep, on_any: Callable[[bool], bool]
) -> Comparison:
    """A difference is allowed if `model`'s own results move as far when its weights move by a rounding.

    `on_any` says whether a condition holds on any of the ranks that call this, which must stay in step.
    """
    states = _generator_states()
    wanted = step.run(copy.deepcopy(model))
    if not all(map(torch.equal, states, _generator_states())):
        return Comparison(is_random=True)
    comparison, in_doubt = Comparison(), dict[str, tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]]()
    for name in dict.fromkeys(itertools.chain(wanted, got)):
        # Compiled code gives zeros for some gradients that autograd leaves out.
        ours = got[name] if name in got else torch.zeros_like(wanted[name])
        theirs = wanted[name] if name in wanted else torch.zeros_like(ours)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            comparison.mismatches[name] = f"{type_of(ours)}, and unsharded it is {type_of(theirs)}"
            continue
        comparison.errors[name], in_doubt[name] = relative_error(ours, theirs), (ours, theirs, [])
        if theirs.isnan().any():
            comparison.undefined.append(name)
    generator = torch.Generator().manual_seed(0)
    for drawn in itertools.count():
        found = {name: compare(x, widened(y), y, samples) for name, (x, y, samples) in in_doubt.items()}
        in_doubt = {name: in_doubt[name] for name, mismatch in found.items() if mismatch}
        if drawn == SAMPLES or not on_any(bool(in_doubt)):
            break
        # The last bias's gradient is a sum of the outputs' gradients, which no weight affects.
        perturbed = step.run(_perturbed(model, generator), perturb=lambda seed: _moved(seed, generator))
        for name, (_, theirs, samples) in in_doubt.items():
            if name in perturbed and perturbed[name].shape == theirs.shape:
                samples.append(perturbed[name])
    comparison.mismatches |= {name: mismatch for name, mismatch in found.items() if mismatch}
    return comparison


def _generator_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _perturbed(model: nn.Module, generator: torch.Generator) -> nn.Module:
    model = copy.deepcopy(model)
    for weight in (parameter.detach() for parameter in model.parameters() if is_inexact(parameter)):
        weight.copy_(_moved(weight, generator))
    return model


def _moved(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """By up to two roundings, since less than one would be rounded away."""
    noise = 4 * torch.rand(x.shape, generator=generator).to(x.device) - 2
    return (x + x * (noise * unit_of(x.dtype))).to(x.dtype)
