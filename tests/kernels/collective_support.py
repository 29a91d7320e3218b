"""Calls whose inputs every rank can derive, and ways to hold a rank up inside a kernel."""

from dataclasses import dataclass, replace

import torch

from bench.forked_ranks import shared_zeros
from tpcompile_kernels import collective
from tpcompile_kernels.collective import Link, Peers, gather, reduce, scatter
from tpcompile_kernels.runtime import A100, CPU, H100

from .support import NthCandidate

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROOMY = 2**21  # buffer bytes
ONE_SHOT, TWO_SHOT = Link(chunk_bytes=256), Link(chunk_bytes=256, hop_bytes=0)
WAITING_MODULES = (gather, reduce, scatter)


def runner_of(index):
    """Ranks with different indices use different tiles, grids and kinds of load."""
    sm90, sm80 = replace(H100, multiprocessors=3), replace(A100, multiprocessors=2)
    return NthCandidate(*[(sm90, 0), (sm80, 1), (CPU, 0), (sm90, 1), (sm80, 0)][index % 5])


def values(seed, dtype, *shape, whole=False):
    """Products of `whole` values sum to the same bits in any order."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    tensor = torch.randn(shape, generator=generator)
    return (tensor.mul(2).round() if whole else tensor).to(dtype)


@dataclass(frozen=True)
class AllReduce:
    seed: int
    rows: int
    width: int
    dtype: torch.dtype = BF16
    fusing: tuple[int, ...] = ()  # the ranks that use the kernel with the norm

    def partial_sum(self, rank):
        return values((self.seed, rank), self.dtype, self.rows, self.width)

    def run(self, runner, peers):
        x = self.partial_sum(peers.rank)
        if peers.rank in self.fusing:
            return [
                reduce.launch_all_reduce_norm(runner, peers, x, None, None, None, 1e-5, False, 0, FP32)[1]
            ]
        return [reduce.launch_all_reduce(runner, peers, x)]

    def expected(self, ranks, rank):
        return [collective.all_reduce_reference([self.partial_sum(each) for each in range(ranks)])]


@dataclass(frozen=True)
class Gather:
    seed: int
    rows: int
    width: int
    features: tuple[tuple[int, ...], ...]  # of each weight, for the ranks in turn
    dtype: torch.dtype = BF16
    keep: bool = True
    whole: bool = True

    def x(self, rank):
        return values((self.seed, rank), self.dtype, self.rows, self.width, whole=self.whole)

    def parameters(self, rank):
        weights, biases = [], []
        for index, size in enumerate(self.features[rank % len(self.features)]):
            both = values((self.seed, rank, index), self.dtype, size, self.width + 1, whole=self.whole)
            weights.append(both[:, 1:].contiguous())
            biases.append(None if index == 1 else both[:, 0])
        return weights, biases

    def run(self, runner, peers):
        arguments = self.x(peers.rank), *self.parameters(peers.rank), self.keep
        products, gathered = gather.launch_all_gather_gemm(runner, peers, *arguments)
        return [*products, gathered]

    def expected(self, ranks, rank):
        xs = [self.x(each) for each in range(ranks)]
        products, gathered = collective.all_gather_gemm_reference(xs, *self.parameters(rank), self.keep)
        return [*products, gathered]


@dataclass(frozen=True)
class Scatter:
    seed: int
    rows: int
    width: int
    depths: tuple[tuple[int, ...], ...]  # of each product, for the ranks in turn
    dtype: torch.dtype = BF16
    whole: bool = True

    def factors(self, ranks, rank):
        xs, weights = [], []
        for index, depth in enumerate(self.depths[rank % len(self.depths)]):
            xs.append(values((self.seed, rank, index), self.dtype, ranks, self.rows, depth, whole=self.whole))
            weight = values((self.seed, rank, index, 0), self.dtype, self.width, depth, whole=self.whole)
            weights.append(weight.T.contiguous().T if rank % 2 else weight)
        return xs, weights

    def run(self, runner, peers):
        return [scatter.launch_gemm_reduce_scatter(runner, peers, *self.factors(peers.ranks, peers.rank))]

    def expected(self, ranks, rank):
        xs, weights = zip(*(self.factors(ranks, each) for each in range(ranks)), strict=True)
        return [collective.gemm_reduce_scatter_reference(xs, weights, rank)]


def interpret_once():
    """What the interpreter prepares on a kernel's first launch, every forked rank then inherits."""
    peers = Peers(0, [shared_zeros(ROOMY)])
    calls = [
        AllReduce(0, 1, 8),
        AllReduce(0, 1, 8, fusing=(0,)),
        Gather(0, 1, 8, ((8,),)),
        Scatter(0, 1, 8, ((8,),)),
    ]
    for call in calls:
        call.run(runner_of(0), peers)


def wrong_calls(calls, results_by_rank):
    """The pairs (rank, call) with a result that is not exactly the reference's."""
    ranks = len(results_by_rank)
    return [
        (rank, call)
        for rank, results in enumerate(results_by_rank)
        for call, found in zip(calls, results, strict=True)
        if not all(torch.equal(*pair) for pair in zip(found, call.expected(ranks, rank), strict=True))
    ]


def after(name, modules, action):
    """Has interpreted kernels call `action` after the device function `name`. Only for a forked rank."""
    function = getattr(modules[0], name)

    def followed(*arguments):
        result = function(*arguments)
        action()
        return result

    for module in modules:
        setattr(module, name, followed)
