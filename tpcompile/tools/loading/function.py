"""A model from `file.py:function`, which returns `model`, `(model, inputs)` or `(model, inputs, plan)`."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpcompile.errors import ShardingError, suggestion


def build(
    name: str, device: torch.device, offered: Mapping[str, Any], given: Collection[str]
) -> tuple[nn.Module, Any, Mapping[str, Any] | None]:
    """The function may take any argument in `offered`. Its own default wins unless that one was `given`."""
    function = _find(name)
    arguments = {}
    for parameter in inspect.signature(function).parameters.values():
        is_required = parameter.default is parameter.empty
        if parameter.name in given or (is_required and parameter.name in offered):
            arguments[parameter.name] = offered[parameter.name]
        elif is_required and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ShardingError(
                f"{name} needs the argument {parameter.name!r}. Give that a default: "
                f"the function may ask only for {', '.join(offered)}."
            )
    try:
        with device:
            result = function(**arguments)
    except RuntimeError as error:
        if device.type != "meta" or "meta" not in str(error).lower():
            raise
        result = function(**arguments)  # it reads values, which `meta` tensors lack, so build it for real
    model, inputs, plan = (*(result if isinstance(result, tuple | list) else [result]), None, None, None)[:3]
    if not isinstance(model, nn.Module) or not isinstance(plan, Mapping | None):
        raise ShardingError(
            f"{name} returned a {type(result).__name__}. "
            "Return a torch.nn.Module, or (model, inputs), or (model, inputs, plan)."
        )
    unused = [flag for flag in ("batch", "length") if flag in given and flag not in arguments]
    if inputs is not None and unused:
        print(f"{name} makes its own inputs and takes no {' or '.join(unused)}: ignored.", file=sys.stderr)
    return model, inputs, plan


def _find(name: str) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    path = Path(os.path.abspath(file))
    module_name = path.stem if path.stem.isidentifier() else "tpcompile_model"
    if getattr(sys.modules.get(module_name), "__file__", str(path)) != str(path):
        module_name = f"tpcompile_model_{module_name}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise ShardingError(f"{file} is not a Python file. Write the model as file.py:function.")
    # Like a script, it may import the files beside it. It is in `sys.modules` since Dynamo looks it up there.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found = getattr(module, attribute, None)
    if isinstance(found, nn.Module):
        return lambda: found
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
        raise ShardingError(f"{file} has no function {attribute!r}. {suggestion(attribute, own) * bool(own)}")
    return found


def guess_inputs(model: nn.Module, batch: int, length: int) -> torch.Tensor:
    """One tensor that suits the model's first layer."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            return torch.randint(module.num_embeddings, (batch, length))
        for attribute in ("in_features", "embed_dim", "normalized_shape"):
            if width := getattr(module, attribute, None):
                features = (width,) if isinstance(width, int) else tuple(width)
                dtype = next(model.parameters(), torch.empty(0)).dtype
                return torch.randn(batch, length, *features, dtype=dtype)
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            break
    raise ShardingError("Cannot tell what inputs the model takes. Have the function return (model, inputs).")
