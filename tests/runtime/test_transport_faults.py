"""Ranks that disagree, stall, die, or cannot set peer memory up."""

import functools
import multiprocessing
import os
import resource
import signal
import stat
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.checks import assert_same_on_all_ranks, check_model, last_report, new_mesh
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile import ShardingError, compat
from tpcompile.runtime.context import PROCESS, group_context
from tpcompile.runtime.peer import build, channel, memory
from tpcompile.runtime.peer import collectives as peer
from tpcompile.runtime.peer.agreement import Unavailable
from tpcompile.runtime.peer.connection import connect, peer_fallback_reasons


def connected():
    connect(mesh := new_mesh())
    return mesh.get_group().group_name


def summed(name):
    return peer.wait_tensor(peer.all_reduce(torch.ones(3), "sum", name))


@on_ranks(2)
def test_a_mismatch_is_an_error():
    me, x = dist.get_rank(), torch.ones(4)
    for words, ours, theirs in (
        ("16 bytes", (peer.all_reduce, x, "sum"), (peer.all_reduce, torch.ones(3_000_000), "sum")),
        ("int32", (peer.all_reduce, x, "sum"), (peer.all_reduce, x.int(), "sum")),
        ("max", (peer.all_reduce, x, "sum"), (peer.all_reduce, x, "max")),
        ("all_gather", (peer.all_to_all_single, x, [2, 2], [2, 2]), (peer.all_gather_into_tensor, x, 2)),
        ("4 bytes", (peer.all_to_all_single, x, [2, 1], [2, 2]), (peer.all_to_all_single, x, [1, 2], [2, 2])),
    ):
        name, (function, *arguments) = connected(), (ours, theirs)[me]
        with pytest.raises(ShardingError, match=f"Rank {me} runs .* rank {1 - me} ") as error:
            peer.wait_tensor(function(*arguments, name))
        assert words in str(error.value)
        with pytest.raises(dist.DistBackendError, match="earlier collective failed"):
            summed(name)


@on_ranks(4)
def test_a_wait_ends_at_the_groups_timeout_and_names_the_late_rank():
    name = connected()
    group = compat.process_group_named(name)
    dist.barrier()
    group._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=0.3)
    if dist.get_rank() != 2:
        result = peer.all_reduce(torch.ones(3), "sum", name)
    dist.barrier()
    if dist.get_rank() != 2:
        began = time.process_time()
        with pytest.raises(dist.DistBackendError, match=r"waited for rank 2 past .* timeout of 0.3 s"):
            peer.wait_tensor(result)
        assert time.process_time() - began < 0.15  # it slept
    dist.barrier()


@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_leaves_the_ranks_in_step():
    name = connected()
    if dist.get_rank() == 0:
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        with pytest.raises(KeyboardInterrupt):
            result = peer.all_reduce(torch.ones(3), "sum", name)
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            peer.wait_tensor(result)
        signal.signal(signal.SIGINT, before)
    dist.barrier()
    if dist.get_rank() == 1:
        summed(name)
    assert summed(name).tolist() == [2, 2, 2]


def live_then_die(rank, store, pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    for world in ("first", "second", "third"):  # the later ones have the first one's group names
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{store}{world}", rank=rank, world_size=2)
        name = new_mesh().get_group().group_name if world == "third" else connected()
        group_context(name)  # which drops the old channel, so the third world connects as a kept graph would
        assert summed(name).tolist() == [2, 2, 2]
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        summed(name)
    except dist.DistBackendError as error:
        pipe.send(str(error))


def test_a_killed_rank_is_noticed_long_before_the_timeout(tmp_path):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    ranks = [context.Process(target=live_then_die, args=(i, tmp_path / "store", theirs)) for i in range(2)]
    for rank in ranks:
        rank.start()
    try:
        assert ours.poll(120)  # the timeout is half an hour
        assert "waited for rank 1, which exited or failed" in ours.recv()
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


@on_ranks(2)
def test_shared_memory_is_common_private_and_in_no_file_system():
    me, shared = dist.get_rank(), memory.allocate(dist.group.WORLD, torch.device("cpu"), 5000)
    shared.buffers[1 - me][me] = 7 + me
    dist.barrier()
    assert [buffer[:3].tolist() for buffer in shared.buffers] == [[0, 8, 0], [7, 0, 0]]
    assert [buffer.shape for buffer in shared.buffers] == [(5000,)] * 2
    status = os.fstat(shared._file.fileno())
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)


def fallback_when_rank_1(fault):
    mesh = new_mesh()
    with fault if dist.get_rank() == 1 else mock.MagicMock():
        connect(mesh)
    assert_same_on_all_ranks(reason := peer_fallback_reasons(mesh.get_group().group_name).native)
    assert group_context(mesh.get_group().group_name).channel is None
    return mesh, reason


class NoMemory:
    def __enter__(self):
        self.limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, self.limits[1]))

    def __exit__(self, *error):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)


@on_ranks(2)
def test_all_ranks_fall_back_when_one_cannot_take_part():
    def on_another_host(size, create=memory._create):
        file, address = create(size)
        return file, memory._Address(address.path, "tpcompile-of-another-host")

    connected()
    _, reason = fallback_when_rank_1(mock.patch.object(memory, "_create", on_another_host))
    assert "memory of rank 1 is out of reach" in reason
    _, reason = fallback_when_rank_1(mock.patch.object(channel, "source_digest", lambda: "newer"))
    assert "different versions" in reason
    _, reason = fallback_when_rank_1(
        mock.patch.object(peer, "wait_tensor", lambda x, f=peer.wait_tensor: -f(x))
    )
    assert reason.startswith("on rank 1, all_reduce over peer memory differed")
    mesh, reason = fallback_when_rank_1(NoMemory())
    assert reason.startswith("on rank 1, ") and "shared memory were refused" in reason

    reference = Tower(depth=1)
    check_model(reference, reference.inputs(), PLAN, {"transport": "peer"}, mesh=mesh)
    (note,) = last_report().fallbacks
    assert reason in note.reason
    assert {collective.transport for collective in last_report().collectives} == {"process_group"}


@pytest.mark.parametrize(
    "compiler, words", [("no-such-c++", "no C\\+\\+ compiler"), ("false", "could not build")]
)
def test_a_missing_or_broken_compiler_is_a_reason(compiler, words, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(Unavailable, match=words):
        build.load_library()


DAMAGES = {
    "missing": None,
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed inside": lambda data: data[:4096] + bytes(4096) + data[8192:],
}


@pytest.mark.parametrize("damage", DAMAGES)
@on_ranks(2)
def test_racing_ranks_build_a_missing_or_damaged_library_once(damage, tmp_path):
    source, folder = tmp_path / "small.cpp", tmp_path / "tpcompile"
    with mock.patch.object(build, "_SOURCES", [source]), mock.patch.object(build, "source_digest", str):
        if dist.get_rank() == 0:
            source.write_text('extern "C" int answer() { return 42; }')
            # In another folder, since a process does not read a library that it has loaded again.
            with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "sound")):
                sound = Path(build.load_library()._name)
            folder.mkdir(0o700)
            if DAMAGES[damage]:
                (folder / sound.name).write_bytes(DAMAGES[damage](sound.read_bytes()))
        dist.barrier()
        with (
            mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path)),
            mock.patch.object(build, "_build", wraps=build._build) as builds,
        ):
            for library in (build.load_library(), build.load_library()):
                assert library.answer() == 42 and Path(library._name).parent == folder
    dist.all_reduce(count := torch.tensor(builds.call_count))
    assert count == 1


@on_ranks(2)
def test_symmetric_memory_reaches_its_rendezvous_on_all_ranks_or_none():
    def empty(size, dtype, device, fails=False):
        if fails:
            raise torch.OutOfMemoryError("full")
        return torch.ones(size, dtype=dtype)

    def allocate(**provider):
        with mock.patch.object(memory, "symmetric_memory", lambda: SimpleNamespace(**provider)):
            return memory.SymmetricMemory(dist.group.WORLD, torch.device("cpu"), 16)

    real = memory.symmetric_memory()
    rendezvous = mock.create_autospec(real.rendezvous)
    with pytest.raises(Unavailable, match="on rank 1, OutOfMemoryError: full"):
        allocate(empty=functools.partial(empty, fails=dist.get_rank() == 1), rendezvous=rendezvous)
    rendezvous.assert_not_called()
    rendezvous.return_value.get_buffer = lambda *arguments: arguments
    assert allocate(empty=empty, rendezvous=rendezvous).buffers == [(i, (16,), torch.uint8) for i in range(2)]
    assert not rendezvous.call_args.args[0].any()


@on_ranks(2)
@mock.patch.object(memory, "_identity_of", lambda device: f"GPU {dist.get_rank()}")
def test_no_rendezvous_is_tried_that_could_hang():
    def refused(words, index):
        with pytest.raises(Unavailable, match=words):
            memory.SymmetricMemory(dist.group.WORLD, torch.device("cuda", index), 16)

    refused("number their GPUs alike", 0)
    with mock.patch("torch.cuda.can_device_access_peer", lambda own, other: own.index == 0):
        refused("on rank 1, cuda:1 has no peer access to cuda:0", dist.get_rank())
    with mock.patch.object(PROCESS, "rendezvous_count", dist.get_rank()):
        refused("for more groups than others", dist.get_rank())
