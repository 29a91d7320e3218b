"""Runs all ranks' graphs in one process, and fails where real ranks would hang or read past a buffer."""

import functools
import operator
from typing import NamedTuple

import torch
from torch import fx

from tpcompile.compat import collectives
from tpcompile.runtime.exchange import COMBINE


class Hang(AssertionError):
    pass


class Request(NamedTuple):
    kind: str
    group: str
    data: torch.Tensor
    arguments: tuple

    def __str__(self):
        sizes = (
            self.arguments if self.kind == "all_to_all_single" else (list(self.data.shape), *self.arguments)
        )
        return f"{self.kind} of {self.data.dtype} {sizes} over {self.group}"


def interpret(module, inputs):
    """Yields each collective, and is sent its result."""
    values, inputs = {}, iter(inputs)
    for node in module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(inputs)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "output":
            return args[0]
        elif node.target is collectives.wait_tensor.default:
            values[node] = args[0]
        elif getattr(node.target, "namespace", None) == collectives.name:
            values[node] = yield Request(node.target.overloadpacket.__name__, args[-1], args[0], args[1:-1])
        else:
            values[node] = node.target(*args, **kwargs)


def run_in_lockstep(runs, members):
    """Each run's result. `members` has the ranks of each group. A collective waits until all have come."""
    waiting, results = {}, {}

    def advance(rank, answer):
        try:
            waiting[rank] = runs[rank].send(answer)
        except StopIteration as done:
            waiting.pop(rank, None)
            results[rank] = done.value

    def have_met(group):
        return all(rank in waiting and waiting[rank].group == group for rank in members[group])

    for rank in range(len(runs)):
        advance(rank, None)
    while waiting:
        group = next((request.group for request in waiting.values() if have_met(request.group)), None)
        if group is None:
            states = (f"rank {rank}: {waiting.get(rank, 'finished')}" for rank in range(len(runs)))
            raise Hang("The ranks wait for each other.\n" + "\n".join(states))
        for rank, answer in zip(members[group], _answers([waiting[r] for r in members[group]]), strict=True):
            advance(rank, answer)
    return [results[rank] for rank in range(len(runs))]


def _answers(requests):
    first, size = requests[0], len(requests)
    assert all(request.data.is_contiguous() for request in requests), f"{first} takes a strided tensor"
    if first.kind == "all_to_all_single":
        _require(len({(request.kind, request.data.dtype) for request in requests}) == 1, requests)
        incoming, outgoing = zip(*(map(tuple, request.arguments) for request in requests), strict=True)
        _require(incoming == tuple(zip(*outgoing, strict=True)), requests)
        parts = [request.data.split(lengths) for request, lengths in zip(requests, outgoing, strict=True)]
        return [torch.cat(received) for received in zip(*parts, strict=True)]
    _require(len(set(map(str, requests))) == 1, requests)
    data = [request.data for request in requests]
    if first.kind == "all_gather_into_tensor":
        return [torch.cat(data) for _ in requests]
    total = functools.reduce(COMBINE[first.arguments[0]], data)
    return [x.clone() for x in ([total] * size if first.kind == "all_reduce" else total.tensor_split(size))]


def _require(agree, requests):
    if not agree:
        raise Hang("The ranks' collectives differ.\n" + "\n".join(map(str, requests)))
