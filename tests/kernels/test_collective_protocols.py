"""The protocols on real processes. Faults are planted in the forked ranks, and end with them."""

import random
import time
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl

from bench.forked_ranks import run_ranks, shared_zeros
from bench.gpu import peers as peer_checks
from tpcompile_kernels.collective import Link, MissingRankError, Peers, buffer, clocks, flags
from tpcompile_kernels.runtime import Interpreter

from .collective_support import (
    FP16,
    FP32,
    ONE_SHOT,
    ROOMY,
    TWO_SHOT,
    WAITING_MODULES,
    AllReduce,
    Gather,
    Scatter,
    after,
    interpret_once,
    runner_of,
    wrong_calls,
)

OPS = {
    "all_reduce": lambda seed: AllReduce(seed, 4, 64),
    "all_reduce_norm": lambda seed: AllReduce(seed, 4, 64, fusing=(0, 1, 2, 3)),
    "gather": lambda seed: Gather(seed, 4, 32, ((16,),)),
    "scatter": lambda seed: Scatter(seed, 4, 32, ((16,),)),
}


def setup_module():
    interpret_once()


def mixed_calls(seed):
    """Ragged and empty shapes, and shards that differ by rank or are empty on some."""
    calls = [
        AllReduce(seed, 7, 100, fusing=(1, 2)),
        AllReduce(seed + 1, 1, 5, FP32, fusing=(0,)),
        AllReduce(seed + 2, 0, 16, fusing=(0,)),
        Gather(seed + 3, 45, 20, ((40, 8, 3), (0, 0, 0), (0, 16, 0))),
        Gather(seed + 4, 1, 16, ((0,), (16,)), FP32, keep=False),
        Gather(seed + 5, 0, 16, ((16,),)),
        Scatter(seed + 6, 45, 20, ((16, 3, 40), (0, 0, 0), (0, 8, 0))),
        Scatter(seed + 7, 1, 16, ((16,),), FP16),
        Scatter(seed + 8, 0, 16, ((16,),)),
    ]
    random.Random(seed).shuffle(calls)
    return calls


def run_with_delays(ranks, calls, buffer_bytes, link, seed=0):
    def body(peers):
        chance = random.Random(f"{seed} {peers.rank}")
        for name in ("wait", "take_ticket"):
            after(name, WAITING_MODULES, lambda: chance.random() < 0.1 and time.sleep(chance.random() / 30))
        # Results are read only at the end, when later calls would have changed any that alias a buffer.
        return [call.run(runner_of(peers.rank + index), peers) for index, call in enumerate(calls)]

    return run_ranks(ranks, buffer_bytes, body, link=link)


@pytest.mark.parametrize(
    ("ranks", "link", "rounds"),
    [
        pytest.param(2, ONE_SHOT, 1, marks=pytest.mark.quick),
        (4, TWO_SHOT, 1),
        pytest.param(2, TWO_SHOT, 4, marks=pytest.mark.extended),
        pytest.param(3, TWO_SHOT, 2, marks=pytest.mark.extended),
        pytest.param(4, ONE_SHOT, 2, marks=pytest.mark.extended),
    ],
)
def test_mixed_calls_with_random_delays(ranks, link, rounds):
    calls = [call for index in range(rounds) for call in mixed_calls(100 * index + ranks)]
    assert wrong_calls(calls, run_with_delays(ranks, calls, ROOMY, link)) == []


def test_gathered_tiles_that_lie_within_one_rank():
    calls = [Gather(0, 128, 16, ((272,), (16,))), Gather(1, 200, 16, ((16, 16),)), Gather(2, 128, 0, ((8,),))]
    assert wrong_calls(calls, run_with_delays(2, calls, ROOMY, Link(chunk_bytes=1500))) == []


@pytest.mark.parametrize("link", [TWO_SHOT, pytest.param(ONE_SHOT, marks=pytest.mark.extended)])
def test_inputs_larger_than_the_buffers_go_in_rounds(link):
    calls = [
        AllReduce(0, 9, 70, fusing=(1,)),
        Gather(1, 13, 60, ((16, 5), (0, 8))),
        Gather(2, 9, 60, ((8,),), keep=False),
        Scatter(3, 13, 60, ((16,), (0,))),
    ]
    assert wrong_calls(calls, run_with_delays(2, calls, buffer.buffer_bytes(2048), link)) == []


def remove_the_barrier():
    for module in WAITING_MODULES:
        module.wait = lambda *arguments: None


def use_a_single_buffer():
    flags.slot_of = lambda epoch: (epoch & 0).to(tl.int32)


def run_with_a_laggard(calls, plant, link=None):
    """Rank 1 begins, and later reads what it waited for, only once rank 0 has gone as far as it can."""
    blocked_in = shared_zeros(1)  # the last call, counted from 1, in which rank 0 has had to wait

    def until_blocked_in(call):
        while blocked_in < call:
            time.sleep(0.001)

    def body(peers):
        plant()
        results = []
        if peers.rank == 0:

            def nap(seconds):
                blocked_in.fill_(len(results) + 1)
                time.sleep(seconds)

            clocks.time = SimpleNamespace(sleep=nap)
        else:
            after("wait", WAITING_MODULES, lambda: until_blocked_in(2))
            until_blocked_in(1)
        for call in calls:
            results.append(call.run(Interpreter(), peers))
        blocked_in.fill_(255)
        return results

    return wrong_calls(calls, run_ranks(2, ROOMY, body, link=link))


@pytest.mark.parametrize("op", OPS)
def test_the_barrier_and_the_second_buffer_are_both_needed(op):
    calls = [OPS[op](0), OPS[op](1)]
    assert run_with_a_laggard(calls, lambda: None) == []
    assert (0, calls[0]) in run_with_a_laggard(calls, remove_the_barrier)
    assert run_with_a_laggard(calls, use_a_single_buffer) == [(1, calls[0])]


def test_two_shots_need_the_barrier_too():
    calls = [OPS["all_reduce"](0)]
    assert (0, calls[0]) in run_with_a_laggard(calls, remove_the_barrier, TWO_SHOT)


def lone_rank(rank, ranks, **options):
    return Peers(rank, [shared_zeros(ROOMY) for _ in range(ranks)], **options)


@pytest.mark.quick
@pytest.mark.parametrize("op", OPS)
def test_a_wait_ends_in_an_error_and_the_group_stays_failed(op):
    peers = lone_rank(0, 2, timeout=0.002, link=TWO_SHOT)
    for _ in range(2):
        with pytest.raises(MissingRankError, match=r"rank 0 waited 0\.002 s in a collective for rank 1\."):
            OPS[op](0).run(Interpreter(), peers)


@pytest.mark.parametrize("op", OPS)
def test_the_error_names_the_one_rank_that_is_missing(op):
    buffers = [shared_zeros(ROOMY) for _ in range(4)]
    # In turn and in one process. Each rank sends before it waits, so the last misses only rank 2.
    for rank in (0, 1, 3):
        with pytest.raises(MissingRankError) as raised:
            OPS[op](0).run(Interpreter(), Peers(rank, buffers, timeout=0.001, link=ONE_SHOT))
    assert raised.value.missing == 2


def test_an_owner_that_gave_up_passes_on_no_sum():
    buffers = [shared_zeros(ROOMY) for _ in range(2)]
    for rank in (0, 1):  # rank 1 comes too late for rank 0, and finds its partial sum but not the total
        with pytest.raises(MissingRankError) as raised:
            OPS["all_reduce"](0).run(Interpreter(), Peers(rank, buffers, timeout=0.001, link=TWO_SHOT))
        assert raised.value.missing == 1 - rank


def test_ranks_that_make_different_calls_do_not_take_each_others_data():
    buffers = [shared_zeros(ROOMY) for _ in range(2)]
    for rank, call in enumerate([AllReduce(0, 1, 32), AllReduce(0, 1, 32, FP16)]):
        with pytest.raises(MissingRankError):
            call.run(Interpreter(), Peers(rank, buffers, timeout=0.001))


def test_time_without_a_core_does_not_count(monkeypatch):
    naps = []

    def oversleep(seconds):
        naps.append(seconds)
        time.sleep(0.02)

    monkeypatch.setattr(clocks, "time", SimpleNamespace(sleep=oversleep))
    with pytest.raises(MissingRankError):
        OPS["scatter"](0).run(Interpreter(), lone_rank(0, 2, timeout=0.005))
    assert len(naps) > 1 and sum(naps) > 0.005


class Recording(Interpreter):
    """Keeps launches as a CUDA graph does: with their arguments fixed, and without running them."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def launch(self, kernel, programs, **arguments):
        self.launches.append((kernel, programs, arguments))

    def replay(self):
        for kernel, programs, arguments in self.launches:
            super().launch(kernel, programs, **arguments)


def test_recorded_launches_can_be_replayed_on_new_values():
    shape = peer_checks.GroupSizes(2, 3, 32, 16)
    steps = [shape.inputs(seed) for seed in range(3)]

    def body(peers):
        graph, inputs, replays = Recording(), shape.inputs(9)[peers.rank], []
        results = peer_checks.step(graph, peers, inputs)
        for fresh in steps:
            for tensor, values in zip(inputs, fresh[peers.rank], strict=True):
                tensor.copy_(values)
            graph.replay()
            replays.append({name: result.clone() for name, result in results.items()})
        return replays

    by_step = list(zip(*run_ranks(2, shape.buffer_bytes, body, link=shape.link), strict=True))
    assert [peer_checks.first_wrong("", *pair) for pair in zip(steps, by_step, strict=True)] == [None] * 3
    assert peer_checks.first_wrong("", steps[0], by_step[1])["status"] == "wrong"


def test_epochs_pass_32_bits():
    calls = [OPS["all_reduce"](seed) for seed in range(3)]

    def body(peers):
        peers.buffers[peers.rank].view(torch.int64)[buffer.EPOCH.value] = 2**32 - 2
        return [call.run(Interpreter(), peers) for call in calls]

    assert wrong_calls(calls, run_ranks(2, ROOMY, body)) == []


@pytest.mark.extended
def test_the_benchmarks_checks_pass_in_the_interpreter():
    assert [job() for _, job in peer_checks.cases("cpu")] == [{"status": "ok"}] * 3
