"""Builds the model that a scenario names, and inputs for it."""

import os
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api.plan import Plan
from tpcompile.compat import tree_map_only
from tpcompile.errors import ShardingError
from tpcompile.integrations.transformers import from_config

from ..scenario import Scenario
from . import function

DEFAULT_LENGTH = 2048
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class LoadedModel(NamedTuple):
    model: nn.Module
    inputs: Inputs  # positional or by keyword, and never both
    plan: Mapping[str, Any] | None


def load(
    scenario: Scenario,
    *,
    seed: int | None = None,
    mesh: DeviceMesh | None = None,
    default_length: int = DEFAULT_LENGTH,
    config_changes: Mapping[str, Any] | None = None,
) -> LoadedModel:
    """Builds on `meta`, or with a `seed` on the CPU with random weights. A function may ask for `mesh`."""
    plan: Mapping[str, Any] | None = Plan.load(scenario.plan) if scenario.plan else None
    dtype = getattr(torch, scenario.dtype) if scenario.dtype else None
    batch, length = scenario.batch or scenario.replicas, scenario.length or default_length
    name, device = scenario.model, torch.device("meta" if seed is None else "cpu")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            if scenario.is_function:
                offered = {"batch": batch, "length": length, "dtype": dtype or torch.float32, "mesh": mesh}
                given = {key for key in offered if getattr(scenario, key) is not None}
                model, inputs, own_plan = function.build(name, device, offered, given)
                plan = own_plan if plan is None else plan
            else:
                changes, inputs = config_changes or {}, None
                with device:
                    model = from_config.build_model(name, dtype, changes, scenario.trust_remote_code)
            with device:
                if inputs is None and from_config.is_transformers_model(model):
                    inputs = from_config.random_inputs(
                        model, batch, scenario.length, default_length, with_labels=not scenario.inference
                    )
                elif inputs is None:
                    inputs = function.guess_inputs(model, batch, length)
    except ShardingError:
        raise
    except (Exception, SystemExit) as error:
        raise ShardingError(f"Cannot build the model {name}: {error_summary(error, scenario)}") from error
    if isinstance(inputs, Mapping):
        inputs = (), dict(inputs)
    else:
        inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    if dtype is not None:
        if any(p.is_floating_point() and p.dtype != dtype for p in model.parameters()):
            model.to(dtype)
        inputs = tree_map_only(torch.Tensor, lambda t: _cast(t, dtype), inputs)
    if scenario.inference:
        model.eval()
    return LoadedModel(model, inputs, plan)


def error_summary(error: BaseException, scenario: Scenario) -> str:
    """An exception in one line, with its place in the model's code."""
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}{error_location(error, scenario)}"


def error_location(error: BaseException, scenario: Scenario) -> str:
    """The innermost line of the model's code in the traceback, as ` (file.py:line)`."""
    file = os.path.abspath(scenario.model.rpartition(":")[0])
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [f for f in frames if f.filename == file or from_config.is_modeling_file(f.filename)]
    return f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
