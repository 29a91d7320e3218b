"""Two ranks that share the stub GPU, over gloo and PyTorch's real symmetric memory."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tpcompile
from tests.stub_gpu.device import activity_of, listening
from tests.support.checks import assert_same_on_all_ranks
from tests.support.pool import extended, on_stub, on_stub_as_rank_0_of_8
from tpcompile.compiler.dynamo.consistency import calls
from tpcompile.compiler.fusion.collectives import carriers
from tpcompile.runtime import votes
from tpcompile.runtime.context import group_context
from tpcompile.runtime.mesh import backend_of
from tpcompile.runtime.peer import connection, race
from tpcompile.runtime.peer.contenders import KERNELS, PROCESS_GROUP, SYMMETRIC
from tpcompile.runtime.peer.memory import PeerMemory
from tpcompile_kernels import collective
from tpcompile_kernels.tuning.timing import Timing

from .support import batch_of, gpus, last_collectives, last_kernels, sharded, training, verdicts


def own_mesh():
    """Its races are its own."""
    group = dist.new_group()
    return DeviceMesh.from_group(group, "cuda", mesh_dim_names=(f"group{group.group_name}",))


def mlp(mesh, sequence_parallel=False):
    layers = [torch.nn.Linear(64, 128, bias=False), torch.nn.ReLU(), torch.nn.Linear(128, 64, bias=False)]
    model = torch.nn.Sequential(*layers, torch.nn.RMSNorm(64), torch.nn.Linear(64, 128, bias=False))
    plan = {"[04]": "colwise", "2": "rowwise"}
    model = tpcompile.parallelize(model.cuda().bfloat16(), mesh, plan, sequence_parallel=sequence_parallel)
    return lambda x: model(x).float().sum()


def compiled(function, dynamic=None):
    return torch.compile(function, backend="tpcompile", dynamic=dynamic, options={"codegen": "eager"})


def rows(tokens):
    return torch.zeros(1, tokens, 64, dtype=torch.bfloat16, device="cuda")


@contextlib.contextmanager
def winning(*winners):
    """Of the ranges of tokens, in order. The contenders still run, at the smallest sizes."""
    ranges = tuple((8 * (i + 1),) for i in range(len(winners)))

    def winner_of(timings, host_counts, failure):
        assert not failure and all(
            each.keys() == {PROCESS_GROUP, KERNELS, SYMMETRIC} for each in timings.values()
        )
        return winners[(max(timings) - 1) // 8], "planted"

    with mock.patch.multiple(race, RANGES=ranges, ROUNDS=2, winner_of=winner_of), verdicts(False):
        yield


def transports():
    return Counter(each.transport for each in last_collectives() if each.bytes > 4)


@pytest.mark.quick
@on_stub(2)
@torch.no_grad()
def test_static_and_dynamic_graphs_take_the_winner_for_their_tokens():
    function = mlp(own_mesh())
    with winning(KERNELS, PROCESS_GROUP), mock.patch.object(carriers, "race", wraps=race.race) as racing:
        dynamic, graphs = compiled(function, dynamic=True), len(tpcompile.reports())
        launched = [activity_of(lambda n=n: dynamic(rows(n))).ours for n in (4, 8, 5, 9, 16, 40)]
        assert [set(each) for each in launched[1:]] == [{"all_reduce_norm"}] * 2 + [set()] * 3
        assert len(tpcompile.reports()) == graphs + 2
        for tokens, transport in ((8, "peer"), (9, "process_group")):
            torch.compiler.reset()
            compiled(function, dynamic=False)(rows(tokens))
            assert transports() == {transport: 1}
    assert racing.call_count == 1


@pytest.mark.parametrize(
    "winner, prefix", [(KERNELS, ""), (SYMMETRIC, "symmetric_"), extended(PROCESS_GROUP, None)]
)
@on_stub(2)
def test_sequence_parallelism_takes_the_winner(winner, prefix):
    with winning(winner):
        compiled(mlp(own_mesh(), sequence_parallel=True))(rows(8).requires_grad_()).backward()
    wanted = set() if prefix is None else {f"{prefix}all_gather_gemm", f"{prefix}gemm_reduce_scatter"}
    assert wanted <= set(last_kernels()) and bool(last_kernels()) == bool(wanted)
    assert_same_on_all_ranks(transports())


@on_stub(2)
@torch.no_grad()
@verdicts(False)
def test_a_kernel_that_fails_on_one_rank_is_used_by_none():
    function, real = mlp(own_mesh()), torch.equal
    wrong = mock.patch.object(race.torch, "equal", lambda x, y: real(x, y) and dist.get_rank() == 0)
    with mock.patch.multiple(race, RANGES=((8,),), ROUNDS=2), wrong:
        compiled(function)(rows(8))
    assert transports() == {"process_group": 1}
    reasons = [
        note.reason for note in tpcompile.reports()[-1].declined if note.name == "all_reduce in a kernel"
    ]
    assert "our kernels failed (on rank 1, its result differed" in reasons[0]


@on_stub(2)
@torch.no_grad()
@verdicts(False)
def test_ranks_that_do_not_compile_together_measure_nothing():
    function = mlp(own_mesh())
    with mock.patch.object(votes, "PATIENCE", 0.0), mock.patch.object(carriers, "race", None):
        store = dist.group.WORLD.get_group_store()
        if dist.get_rank() == 1:
            store.wait(["rank 0 gave up"])
        with mock.patch.object(
            carriers, "unanimous", lambda *xs: (votes.unanimous(*xs), store.set("rank 0 gave up", ""))[0]
        ):
            compiled(function)(rows(8))
    assert transports() == {"process_group": 1}


@on_stub(2)
@torch.no_grad()
def test_ranks_that_would_carry_a_collective_differently_are_told():
    function = mlp(own_mesh())
    own = lambda tokens, results: (KERNELS if dist.get_rank() else PROCESS_GROUP, "planted")  # noqa: E731
    with winning(KERNELS), mock.patch.object(carriers, "_result_for", own):  # noqa: SIM117
        with pytest.raises(
            tpcompile.ShardingError, match=r"the transports:\n.*carried by our kernels on rank 1"
        ):
            compiled(function)(rows(8))


@on_stub(2)
def test_the_self_check_passes_under_any_default_dtype():
    mesh = own_mesh()
    torch.set_default_dtype(torch.bfloat16)
    try:
        connection.connect(mesh)
    finally:
        torch.set_default_dtype(torch.float32)
    assert connection.peer_fallback_reasons(mesh.get_group().group_name, "cuda").kernels is None
    peers = connection.peers_of(mesh.get_group().group_name)
    peers.buffers[1 - peers.rank][-1] = 1 + peers.rank
    dist.barrier()
    assert peers.buffers[peers.rank][-1].item() == 2 - peers.rank  # the peer's write


@on_stub_as_rank_0_of_8
def test_with_no_measurement_every_collective_stays_with_the_process_group():
    group = gpus().get_group()
    memory = PeerMemory([torch.empty(1 << 20, dtype=torch.uint8, device="cuda")] * 8, 0)
    reasons, reserved = (
        connection.FallbackReasons("only kernels", None),
        connection.KernelMemory(memory, lambda: 600.0),
    )
    context = group_context(group.group_name)
    with mock.patch.multiple(context, fallback_reasons=reasons, kernel_memory=reserved), verdicts(False):
        training(sharded(sequence_parallel=True), codegen="eager")(batch_of(1, 4096))
    assert set(transports()) == {"process_group"} and not last_kernels()


@on_stub_as_rank_0_of_8
def test_a_waiting_kernel_leaves_room_for_nccl():
    x, grids = torch.zeros(2048, 256, dtype=torch.bfloat16, device="cuda"), {}
    collective.register_group("roomy", collective.Peers(0, [x.new_zeros(1 << 25, dtype=torch.uint8)] * 8))
    with listening(lambda name, programs, _: grids.update({name: programs})):
        collective.all_gather_gemm(x, [x], [None], False, "roomy", 8, None)
        collective.all_reduce(x, "roomy", 8, None)
    collective.unregister_group("roomy")
    assert grids["all_gather_gemm_kernel"] == grids["all_reduce_kernel"] == 132 - 32


def timings(usual, ours, pytorchs, spread=0.0, host=0.0):
    medians = {PROCESS_GROUP: usual, KERNELS: ours, SYMMETRIC: pytorchs}
    hosts = {PROCESS_GROUP: host, KERNELS: 5, SYMMETRIC: host}
    return {
        name: Timing(us, (us * (1 - spread), us * (1 + spread)), hosts[name], 7)
        for name, us in medians.items()
    }


@pytest.mark.parametrize(
    "by_size, host_counts, winner",
    [
        ([timings(100, 80, 90)], False, KERNELS),
        ([timings(100, 80, 70)], False, SYMMETRIC),
        ([timings(100, 99, 120)], False, PROCESS_GROUP),
        ([timings(100, 90, 120, spread=0.1)], False, PROCESS_GROUP),
        ([timings(100, 50, 120), timings(100, 101, 120)], False, PROCESS_GROUP),
        ([timings(10, 12, 20, host=40)], False, PROCESS_GROUP),
        ([timings(10, 12, 20, host=40)], True, KERNELS),
    ],
    ids=["ours", "PyTorch's", "a tie", "noise", "not at every size", "captured", "launch-bound"],
)
def test_the_winner_beats_the_process_group_clearly(by_size, host_counts, winner):
    assert race.winner_of(dict(enumerate(by_size)), host_counts)[0] == winner


@on_stub(2)
def test_each_of_nccls_names_is_recognised():
    group = gpus().get_group().group_name
    assert backend_of(group, "cuda") == "gloo" and not calls._uses_nccl(group)
    for name in ("nccl", "nccl2", "nccl-lazy"):
        with mock.patch.object(dist, "get_backend_config", return_value=f"cpu:gloo,cuda:{name}"):
            assert calls._uses_nccl(group)


@pytest.mark.skipif(
    getattr(dist, "ProcessGroupNCCL", 0) is getattr(dist.distributed_c10d, "ProcessGroupNCCL2", None),
    reason="this torch connects NCCL as it makes a group, and the stub has no NCCL",
)
@on_stub(2)
def test_nccl_is_recognised_where_pytorch_chose_it():
    """As when `init_device_mesh` starts the job."""
    assert backend_of(gpus().get_group().group_name, "cuda") == "gloo"
    assert backend_of(dist.new_group(backend="cpu:gloo,cuda:nccl").group_name, "cuda") == "nccl"
    group = dist.new_group(backend="undefined")
    assert "nccl" not in dist.get_backend(group) and calls._uses_nccl(group.group_name)
