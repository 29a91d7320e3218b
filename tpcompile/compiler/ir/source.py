"""The line of the user's code, and the module, behind a graph node."""

import functools
import os
import re
from pathlib import Path

import torch
from torch import fx

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
# The folders whose code Dynamo traces along with the model's.
_TRACED = tuple(
    os.path.join(Path(__file__).parents[2], name, "") for name in ("api", "model", "integrations")
)
_ROOT = re.compile(r"^[LG]\['self'\]|^[LG](?=\[)")
_KEY = re.compile(r"\['((?:[^'\\]|\\.)*)'\]|\[\"((?:[^\"\\]|\\.)*)\"\]|\[(\d+)\]")


def source_line(node: fx.Node) -> str:
    return _innermost_user_frame(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(trace: str) -> str:
    frames = _FRAME.findall(trace)
    foreign = [frame for frame in frames if not frame[0].startswith(_TRACED)]
    users = [frame for frame in foreign if not frame[0].startswith(_TORCH)] or foreign
    return ":".join(users[-1]) if users else "unknown"


def module_of(node: fx.Node) -> str:
    """Such as `model.layers.0.mlp`, and empty outside all submodules."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    paths = [path for path, _ in stack.values()] if stack else [""]
    # A helper that a global holds, as transformers wraps RoPE, belongs to the module that calls it.
    return module_path([path for path in paths if not path.startswith("G[") or path.startswith(paths[0])][-1])


@functools.lru_cache(maxsize=8192)
def module_path(source: str) -> str:
    """Dynamo's `L['self']._modules['layers'][0]` as `named_modules` spells it."""
    dotted = _KEY.sub(lambda key: f".{key[key.lastindex or 0]}", _ROOT.sub("", source))
    return ".".join(part for part in dotted.split(".") if part not in ("", "_modules", "_orig_mod"))
