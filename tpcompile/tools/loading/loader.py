"""Builds the model that a setting names, and inputs for it."""

import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api.plan import Plan
from tpcompile.compat import tree_map_only
from tpcompile.errors import ShardingError
from tpcompile.tools.setting import Setting

from . import function, hugging_face

DEFAULT_LENGTH = 2048


@dataclass
class Loaded:
    """Call it as `model(*args, **kwargs)`. At most one of the two is not empty."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    plan: Mapping[str, Any] | None

    @property
    def example_inputs(self) -> tuple[Any, ...] | dict[str, Any]:
        return self.kwargs or self.args


def load(
    setting: Setting,
    *,
    seed: int | None = None,
    mesh: DeviceMesh | None = None,
    default_length: int = DEFAULT_LENGTH,
    config_changes: Mapping[str, Any] | None = None,
) -> Loaded:
    """On `meta`, or with a seed on the CPU with random weights. `mesh` is for a function that takes one."""
    plan: Mapping[str, Any] | None = Plan.load(setting.plan) if setting.plan else None
    dtype = getattr(torch, setting.dtype) if setting.dtype else None
    batch, length = setting.batch or setting.replicas, setting.length or default_length
    device = torch.device("meta" if seed is None else "cpu")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            if setting.is_function:
                offered = {"batch": batch, "length": length, "dtype": dtype or torch.float32, "mesh": mesh}
                given = {name for name in offered if getattr(setting, name) is not None}
                model, inputs, own_plan = function.build(setting.model, device, offered, given)
                plan = own_plan if plan is None else plan
            else:
                with device:
                    model, inputs = hugging_face.build(setting, dtype, config_changes or {}), None
            with device:
                if inputs is None and _is_hugging_face(model):
                    inputs = hugging_face.inputs_for(model, setting, batch, default_length)
                elif inputs is None:
                    inputs = function.guess_inputs(model, batch, length)
    except ShardingError:
        raise
    except (Exception, SystemExit) as error:
        raise ShardingError(f"Cannot build the model {setting.model}: {summary(error, setting)}") from error
    if dtype is not None:
        if any(p.is_floating_point() and p.dtype != dtype for p in model.parameters()):
            model.to(dtype)
        inputs = tree_map_only(torch.Tensor, lambda t: _cast(t, dtype), inputs)
    if setting.inference:
        model.eval()
    return Loaded(model, (), inputs, plan) if isinstance(inputs, dict) else Loaded(model, inputs, {}, plan)


def summary(error: BaseException, setting: Setting) -> str:
    """An exception in one line, with its place in the model's code."""
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}{place_of(error, setting)}"


def place_of(error: BaseException, setting: Setting) -> str:
    file = os.path.abspath(setting.model.rpartition(":")[0])
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if f.filename == file or "modeling_" in f.filename
    ]
    return f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)


def _is_hugging_face(model: nn.Module) -> bool:
    return "transformers" in sys.modules and hasattr(model, "main_input_name") and hasattr(model, "config")
