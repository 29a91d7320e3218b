"""The line of the user's code behind a graph node."""

import functools
import os
import re

import torch
from torch import fx

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_FRONTEND = os.path.join(os.path.dirname(__file__), "frontend", "")


def source_line(node: fx.Node) -> str:
    return _innermost_user_frame(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(trace: str) -> str:
    frames = _FRAME.findall(trace)
    foreign = [frame for frame in frames if not frame[0].startswith(_FRONTEND)]
    users = [frame for frame in foreign if not frame[0].startswith(_TORCH)] or foreign
    return ":".join(users[-1]) if users else "unknown"
