"""What PyTorch's profiler sees of one real step."""

import itertools
import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

_ITEM_BYTES = {"float": 4, "c10::BFloat16": 2, "double": 8, "long int": 8, "int": 4, "unsigned char": 1}
_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Profile(NamedTuple):
    collectives: list  # (phase, kind, bytes), in the order of their starts
    transports: list
    calls_of_the_group: int  # of c10d, which would also count a collective that is not ours
    peak: int  # the most bytes that the step's own tensors took at once


def profile_step(forward):
    """`forward` returns the loss, or None if there is no backward."""
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        loss = forward()
        with torch.profiler.record_function("the backward"):
            if loss is not None:
                loss.backward()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = sorted(json.loads(path.read_text())["traceEvents"], key=lambda event: event.get("ts", 0))
    turn = next(event["ts"] for event in events if event["name"] == "the backward")
    found = list(_collectives(events))
    changes = (event["args"]["Bytes"] for event in events if event["name"] == "[memory]")
    return Profile(
        [("forward" if e["ts"] < turn else "backward", kind, _bytes(kind, e)) for kind, e in found],
        ["peer" if event["name"].startswith("tpcompile_peer") else "process_group" for _, event in found],
        sum(event["name"].startswith("c10d::") for event in events),
        max(itertools.accumulate(changes)),
    )


def _collectives(events):
    end = 0
    for event in events:
        space, _, name = event["name"].partition("::")
        kind = next((kind for kind in _KINDS if name.startswith(kind)), None)
        if kind and space in ("_c10d_functional", "tpcompile_peer") and event["ts"] >= end:
            end = event["ts"] + event["dur"]  # one op may call another
            yield kind, event


def _bytes(kind, event):
    """The larger of input and output."""
    shapes, item = event["args"]["Input Dims"], _ITEM_BYTES[event["args"]["Input type"][0]]
    given = math.prod(shapes[0])
    if event["name"].startswith("tpcompile_peer"):
        return item * max(given, math.prod(shapes[1]))
    if kind == "all_gather":
        return item * given * int(event["args"]["Concrete Inputs"][1])
    if kind == "all_to_all":
        return item * max(
            given, sum(json.loads(event["args"]["Concrete Inputs"][1])) * math.prod(shapes[0][1:])
        )
    return item * given
