"""Checks the peer-memory kernels on one GPU, where each rank is a stream with a buffer of its own.

That shows races and stale reads between programs. It shows neither a link nor speed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.forked_ranks import run_ranks
from tpcompile_kernels import collective
from tpcompile_kernels.collective import Link, Peers
from tpcompile_kernels.collective.gather import launch_all_gather_gemm
from tpcompile_kernels.collective.reduce import launch_all_reduce, launch_all_reduce_norm
from tpcompile_kernels.collective.scatter import launch_gemm_reduce_scatter
from tpcompile_kernels.runtime import Runner, runner_for
from tpcompile_kernels.tuning.worker import Job, Outcome

_DTYPE = torch.bfloat16
_NORM = (None, None, 1e-5, False, 0.0, torch.float32)
_REPLAYS = 20

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class GroupSizes:
    ranks: int
    rows: int  # of each rank
    width: int
    features: int  # of each rank's weight
    rounds: int = 1  # in which the rows pass through the buffer

    @property
    def buffer_bytes(self) -> int:
        rows = math.ceil(self.rows / self.rounds)
        elements = self.ranks * rows * self.width
        return max(
            collective.rows_buffer_bytes(self.ranks, rows, self.width, _DTYPE),
            collective.all_reduce_buffer_bytes(self.ranks, elements, _DTYPE, self.link),
        )

    @property
    def link(self) -> Link:
        """One row is one chunk, too few for two shots. All ranks' rows take two."""
        return Link(chunk_bytes=min(2**13, self.rows * self.width * _DTYPE.itemsize), hop_bytes=0)

    def inputs(self, seed: int) -> list[list[Tensor]]:
        """For each rank. Their products and sums are whole numbers, which no order of adding changes."""
        generator = torch.Generator().manual_seed(seed)
        rows, tokens = self.rows, self.ranks * self.rows
        shapes = (
            (rows, self.width),
            (self.features, self.width),
            (tokens, self.width),
            (tokens, self.features),
        )
        return [
            [torch.randint(-2, 3, shape, generator=generator, dtype=_DTYPE) for shape in shapes]
            for _ in range(self.ranks)
        ]


def step(runner: Runner, peers: Peers, inputs: Sequence[Tensor]) -> Tensors:
    """An odd number of calls, so that each changes its slot from one step to the next."""
    x, weight, partial, hidden = inputs
    (product,), gathered = launch_all_gather_gemm(runner, peers, x, [weight], [None], keep=True)
    hidden = hidden.unflatten(0, (peers.ranks, -1))
    return {
        "product": product,
        "gathered": gathered,
        "scattered": launch_gemm_reduce_scatter(runner, peers, [hidden], [weight.T]),
        "one shot": launch_all_reduce(runner, peers, x[0]),
        "two shots": launch_all_reduce(runner, peers, partial),
        "normed": launch_all_reduce_norm(runner, peers, partial, partial.new_ones(partial.shape), *_NORM)[0],
    }


def _expected(inputs: Sequence[Sequence[Tensor]], rank: int) -> Tensors:
    xs, weights, partials, hiddens = zip(*inputs, strict=True)
    (product,), gathered = collective.all_gather_gemm_reference(xs, [weights[rank]], [None], keep=True)
    factors = [[hidden.unflatten(0, (len(xs), -1))] for hidden in hiddens]
    return {
        "product": product,
        "gathered": gathered,
        "scattered": collective.gemm_reduce_scatter_reference(
            factors, [[weight.T] for weight in weights], rank
        ),
        "one shot": collective.all_reduce_reference([x[0] for x in xs]),
        "two shots": collective.all_reduce_reference(partials),
        "normed": collective.all_reduce_norm_reference(partials, torch.ones_like(partials[0]), *_NORM)[0],
    }


def first_wrong(when: str, inputs: Sequence[Sequence[Tensor]], results: Sequence[Tensors]) -> Outcome | None:
    for rank, found in enumerate(results):
        for name, wanted in _expected(inputs, rank).items():
            if name == "normed":
                right = torch.allclose(found[name], wanted) and torch.equal(found[name], results[0][name])
            else:
                right = torch.equal(found[name], wanted)
            if not right:
                return {"status": "wrong", "reason": f"{when}, rank {rank} has a wrong result in {name!r}"}
    return None


class _Share(Runner):
    """So small a share of a GPU that the waiting programs of all ranks leave room for each other."""

    def __init__(self, device: torch.device, ranks: int, *, dry_run: bool = False) -> None:
        self._gpu, self._dry_run = runner_for(device), dry_run
        whole = self._gpu.target
        self.target = replace(whole, multiprocessors=max(1, whole.multiprocessors // (2 * ranks)))

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self._gpu.launch(kernel, 0 if self._dry_run else programs, **arguments)


def _check_on_gpu(shape: GroupSizes) -> Outcome:
    device, ranks = torch.device("cuda", torch.cuda.current_device()), range(shape.ranks)
    buffers = [torch.zeros(shape.buffer_bytes, dtype=torch.uint8, device=device) for _ in ranks]
    group = [Peers(rank, buffers, timeout=20, link=shape.link) for rank in ranks]
    streams, graphs = [torch.cuda.Stream() for _ in ranks], [torch.cuda.CUDAGraph() for _ in ranks]
    inputs = [[tensor.to(device) for tensor in own] for own in shape.inputs(0)]

    def run(runner: Runner) -> list[Tensors]:
        torch.cuda.synchronize()
        results = []
        for rank in ranks:
            with torch.cuda.stream(streams[rank]):
                results.append(step(runner, group[rank], inputs[rank]))
        torch.cuda.synchronize()
        return results

    # Loading a kernel or allocating memory may wait for the GPU, while one rank there waits for the next.
    run(_Share(device, shape.ranks, dry_run=True))
    runner = _Share(device, shape.ranks)
    # Reported only after a replay, so that a dry run, whose results are all wrong, captures too.
    wrong = first_wrong("without a graph", inputs, run(runner))
    results = []
    for rank in ranks:
        with torch.cuda.graph(graphs[rank], stream=streams[rank]):
            results.append(step(runner, group[rank], inputs[rank]))
    for replay in range(1, 1 + _REPLAYS):
        for own in inputs:
            for tensor in own:
                tensor.random_(-2, 3)
        torch.cuda.synchronize()
        for rank in torch.randperm(shape.ranks).tolist():
            with torch.cuda.stream(streams[rank]):
                graphs[rank].replay()
        torch.cuda.synchronize()
        if wrong := wrong or first_wrong(f"in replay {replay}", inputs, results):
            return wrong
    return {"status": "ok"}


def _check_on_cpu(shape: GroupSizes) -> Outcome:
    runner, steps = runner_for(torch.device("cpu")), [shape.inputs(seed) for seed in range(2)]

    def body(peers: Peers) -> list[Tensors]:
        return [step(runner, peers, inputs[peers.rank]) for inputs in steps]

    by_rank = run_ranks(shape.ranks, shape.buffer_bytes, body, link=shape.link)
    for index, inputs in enumerate(steps):
        if wrong := first_wrong(f"in step {index}", inputs, [results[index] for results in by_rank]):
            return wrong
    return {"status": "ok"}


def _check_missing_rank(device: str) -> Outcome:
    """On a GPU the assertion prints the rank, and costs the process its CUDA context."""
    x = torch.ones(16, dtype=_DTYPE, device=device)
    buffers = [torch.zeros(2**17, dtype=torch.uint8, device=device) for _ in range(2)]
    try:
        launch_all_reduce(runner_for(x.device), Peers(0, buffers, timeout=0.05), x).cpu()
    except RuntimeError as error:
        if isinstance(error, collective.MissingRankError) or "device-side assert" in str(error):
            return {"status": "ok"}
        raise
    return {"status": "wrong", "reason": "an all-reduce returned although rank 1 never took part"}


def cases(device: str) -> Iterator[tuple[str, Job]]:
    if device == "cpu":
        check, shapes = _check_on_cpu, [GroupSizes(2, 3, 32, 16), GroupSizes(3, 5, 32, 16, rounds=3)]
    else:
        check = _check_on_gpu
        shapes = [
            GroupSizes(8, 333, 4096, 512, rounds=3),
            GroupSizes(8, 256, 4096, 512),
            GroupSizes(2, 333, 4096, 1792),
        ]
    for shape in shapes:
        rounds = f"-{shape.rounds}rounds" * (shape.rounds > 1)
        yield (
            f"peers-{shape.ranks}x{shape.rows}x{shape.width}x{shape.features}{rounds}",
            partial(check, shape),
        )
    yield "peers-missing-rank", partial(_check_missing_rank, device)
