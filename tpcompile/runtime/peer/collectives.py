"""PyTorch's functional collectives, with the same names and arguments, over a channel.

Compiled code calls these directly. It names the process group, so a cached graph holds no handle.
"""

import math
from collections.abc import Sequence
from ctypes import c_uint64
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.modes import is_profiling, profiled

from ..context import PROCESS
from .channel import CODES, Channel


def _channel(group: str) -> Channel:
    """Skips `group_context`, whose look-up of the process group would slow every collective."""
    context = PROCESS.groups.get(group)
    if context is None or context.channel is None:  # Dynamo kept the graph from an earlier group of this name
        from .connection import reconnect

        return reconnect(group)
    return context.channel


def all_reduce(x: Tensor, reduction: str, group: str) -> Tensor:
    x = x.contiguous()
    return _start(_channel(group), "all_reduce", reduction, x, torch.empty_like(x))


def reduce_scatter_tensor(x: Tensor, reduction: str, ranks: int, group: str) -> Tensor:
    channel, (rows, *rest) = _channel(group), x.shape
    if ranks != len(channel.ranks) or rows % ranks:
        raise ValueError(f"{rows} rows do not make {ranks} equal parts for {len(channel.ranks)} ranks.")
    return _start(channel, "reduce_scatter", reduction, x.contiguous(), x.new_empty((rows // ranks, *rest)))


def all_gather_into_tensor(x: Tensor, ranks: int, group: str) -> Tensor:
    channel, (rows, *rest) = _channel(group), x.shape or (1,)
    if ranks != len(channel.ranks):
        raise ValueError(f"The group has {len(channel.ranks)} ranks, not {ranks}.")
    return _start(channel, "all_gather", None, x.contiguous(), x.new_empty((rows * ranks, *rest)))


def all_to_all_single(x: Tensor, incoming: Sequence[int], outgoing: Sequence[int], group: str) -> Tensor:
    channel, (rows, *rest), counts = _channel(group), x.shape, (*outgoing, *incoming)
    fits = len(incoming) == len(outgoing) == len(channel.ranks) and min(counts) >= 0 and sum(outgoing) == rows
    if not fits or incoming[channel.rank] != outgoing[channel.rank]:
        raise ValueError(f"Rank {channel.rank} cannot send {rows} rows as {outgoing} and receive {incoming}.")
    row_bytes = math.prod(rest) * x.element_size()
    blocks = (c_uint64 * len(counts))(*[count * row_bytes for count in counts])
    return _start(channel, "all_to_all", None, x.contiguous(), x.new_empty((sum(incoming), *rest)), blocks)


def all_to_all_rows(x: Tensor, incoming: Tensor, outgoing: Tensor, rows: int, group: str) -> Tensor:
    """With counts that depend on data."""
    return all_to_all_single(x, incoming.tolist(), outgoing.tolist(), group)


def wait_tensor(result: Any, source: Tensor | None = None) -> Tensor:
    """A graph passes the collective's input as `source`, so that Inductor keeps its memory until here."""
    channel, ticket = result.__dict__.pop("_awaited")
    if is_profiling():
        with torch.profiler.record_function("tpcompile_peer::wait_tensor"):
            channel.wait(ticket)
    else:
        channel.wait(ticket)
    return result


def _start(channel: Channel, kind: str, reduction: Any, x: Tensor, result: Any, blocks: Any = None) -> Tensor:
    code = CODES[kind, reduction, x.dtype]
    if is_profiling():
        with profiled(f"tpcompile_peer::{kind}", [x, result]):
            result._awaited = channel, channel.start(code, x, result, blocks)
    else:
        result._awaited = channel, channel.start(code, x, result, blocks)
    return result
