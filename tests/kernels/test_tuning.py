"""Where a verdict and its tiles come from, and that ranks end with the same ones."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from torch import distributed
from triton.runtime import _allocation

from tests.support.checks import tp_mesh
from tests.support.pool import TIMEOUT, on_ranks
from tpcompile.compiler.fusion import shared_tuning
from tpcompile.runtime.mesh import Mesh, axes_of
from tpcompile_kernels.runtime import H100, Gpu, table
from tpcompile_kernels.runtime.table import Table, Verdict
from tpcompile_kernels.tuning import Tuner, cache, tuner
from tpcompile_kernels.tuning.cache import Cache, Decision
from tpcompile_kernels.tuning.tuner import workload_key

from .tuning_support import GPU, Tile, Tripling, outcome_of, pretend_gpu

pytestmark = pytest.mark.quick

CUDA = torch.device("cuda", 0)
CANDIDATES = [Tile(16), Tile(32), Tile(64)]


def measured(speedup, size=32):
    return outcome_of(ours=100, inductors=100 * speedup) | {"tiles": {"f tokens=128": {"size": size}}}


@pytest.fixture(autouse=True)
def planted_machine(monkeypatch, tmp_path):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(table, "SHIPPED", tmp_path)


@pytest.fixture
def process(monkeypatch):
    """Asks as a new process would, whose measurements give `outcomes`. Returns the verdicts and its tile."""

    def ask(*outcomes, workloads=None, **sharing):
        gpu, left = Gpu(CUDA), list(outcomes)

        def run(job, seconds, is_cancelled):
            if not left:
                pytest.fail("it measured once too often")
            return left.pop(0)

        monkeypatch.setattr(tuner, "gpu_at", lambda device: gpu)
        monkeypatch.setattr(tuner, "Worker", lambda environment: SimpleNamespace(run=run, close=dict))
        with Tuner(CUDA, **sharing) as asked:
            found = [asked.verdict(workload) for workload in workloads or [Tripling()]]
        assert not left
        return *found, gpu.choose("f", {"tokens": 100}, CANDIDATES).size

    return ask


def ship(**contents):
    shipped = Table(GPU, **contents)
    (table.SHIPPED / shipped.file_name).write_text(shipped.to_json())


def test_a_gpu_takes_the_tables_tile_for_the_whole_bucket():
    ship(tiles={"f causal=True tokens=128": {"size": 64}, "f causal=True tokens=256": {"size": 8}})
    gpu = Gpu(CUDA)
    taken = [gpu.choose("f", {"tokens": n, "causal": True}, CANDIDATES).size for n in (64, 65, 128, 129)]
    assert taken == [16, 64, 64, 16]  # the last entry is no candidate
    assert gpu.choose("f", {"tokens": 128, "causal": False}, CANDIDATES).size == 16
    assert gpu.target.capability == H100.capability


def test_a_table_of_another_version_is_refused():
    (table.SHIPPED / Table(GPU).file_name).write_text('{"version": 2}')
    with pytest.raises(ValueError, match="not a table of version 1"):
        Gpu(CUDA)


def test_a_launch_has_an_allocator_and_leaves_the_callers_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    seen, before = [], _allocation._allocator.get()
    kernel = {(7,): lambda **arguments: seen.append((arguments, _allocation._allocator.get()))}
    Gpu(torch.device("cpu")).launch(kernel, 7, SIZE=4)
    ((arguments, allocate),) = seen
    assert (arguments, allocate(256, 128, None).nbytes) == ({"SIZE": 4, "enable_fp_fusion": True}, 256)
    assert _allocation._allocator.get() is before


def test_a_tables_refusal_comes_before_the_cache_and_a_measurement(process):
    assert process(measured(1.5)) == (Verdict(True, f"measured 1.50x of Inductor on {GPU}"), 32)
    ship(verdicts={workload_key(Tripling()): Verdict(False, "shipped")})
    assert process() == (Verdict(False, "shipped"), 16)


def test_a_table_alone_lets_no_kernel_be_used(process):
    ship(verdicts={workload_key(Tripling()): Verdict(True, "shipped")})
    verdict, _ = process({"status": "wrong", "reason": "planted", "reference": "fp64"})
    assert not verdict.use


def test_one_measurement_serves_captured_and_launch_bound_graphs(process):
    slow_to_launch = outcome_of(ours=10, inductors=20, our_host=60) | {"tiles": {}}
    assert process(slow_to_launch)[0].use and not process(is_launch_bound=True)[0].use


def test_a_workload_is_measured_once_for_its_bucket(process):
    first = process(measured(1.5))
    assert process(workloads=[Tripling(tokens=128)]) == first
    verdict, _ = process(measured(0.93), workloads=[Tripling(tokens=129)])
    assert verdict == Verdict(False, f"measured 0.93x of Inductor on {GPU}, and 1.02x is needed")


def test_tf32_is_another_workload(monkeypatch):
    keys = [workload_key(Tripling(dtype=dtype)) for dtype in ("float32", "bfloat16")]
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert [workload_key(Tripling(dtype=d)) for d in ("float32", "bfloat16")] == [f"{keys[0]} tf32", keys[1]]


@pytest.mark.parametrize("change", ["gpu", "torch", "triton", "source"])
def test_the_cache_is_keyed_on_everything(change, process, monkeypatch, tmp_path):
    for name, text in {"old": "SIZE = 1", "new": "SIZE = 2"}.items():
        (tmp_path / name / "family").mkdir(parents=True)
        (tmp_path / name / "family" / "kernel.py").write_text(text)
    monkeypatch.setattr(cache, "PACKAGE", tmp_path / "old")
    process(measured(1.5))
    if change == "gpu":
        pretend_gpu(monkeypatch, "Another GPU")
    elif change == "source":
        monkeypatch.setattr(cache, "PACKAGE", tmp_path / "new")
    else:
        monkeypatch.setattr({"torch": torch, "triton": triton}[change], "__version__", "99.0")
    assert not process(measured(0.5))[0].use


@pytest.mark.parametrize("status", ["error", "crashed", "timeout"])
def test_a_transient_failure_is_a_verdict_for_this_compile_only(status, process):
    failure = Verdict(False, f"could not be measured on {GPU}: planted")
    assert process({"status": status, "reason": "planted"}, workloads=[Tripling()] * 2) == (
        failure,
        failure,
        16,
    )
    assert process(measured(1.5))[0].use


def test_a_wrong_result_is_remembered(process):
    first = process({"status": "wrong", "reason": "planted", "reference": "fp64"})
    assert process() == first == (Verdict(False, f"failed its check on {GPU}: planted"), 16)


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b'{"version": 1, "use": tr',
        b"\xff\xfe",
        b"[]",
        b'{"version": 1, "use": true, "reason": "", "tiles": {}}',
    ],
)
def test_a_corrupt_cache_is_measured_over(contents, process):
    process(measured(1.5))
    (path,) = Cache(GPU).folder.iterdir()
    path.write_bytes(contents)
    assert process(measured(1.2, size=64)) == process()


def test_an_unwritable_cache_is_no_error(process, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert process(measured(1.5))[0].use and not process(measured(0.5))[0].use


def test_eight_writers_leave_one_whole_file():
    decisions = [Decision(*[Verdict(True, str(rank) * 100_000)] * 2) for rank in range(8)]

    def keep_and_load(decision):
        return [(Cache(GPU).keep(str(key), decision), Cache(GPU).load(str(key))) for key in range(20)]

    with ThreadPoolExecutor(8) as pool:
        seen = [one for pairs in pool.map(keep_and_load, decisions) for pair in pairs for one in pair]
    assert all(decision in decisions for decision in seen)
    assert len([json.loads(path.read_text()) for path in Cache(GPU).folder.iterdir()]) == 20


@pytest.fixture
def rank(process, monkeypatch, tmp_path):
    """A process on a host of its own, in one job with the others."""
    store, hosts = distributed.HashStore(), iter(range(8))
    monkeypatch.setattr(shared_tuning, "default_store", lambda: store)

    def ask(*outcomes, **given):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"host{next(hosts)}"))
        return process(
            *outcomes, agree=shared_tuning.first_proposal, is_agreed=shared_tuning.is_proposed, **given
        )

    return ask


def test_every_rank_takes_the_first_verdict_and_its_tiles_and_measures_nothing(rank):
    first = rank(measured(1.5, size=64))
    assert first[0].use and first[1] == 64 and rank() == first


def test_ranks_with_different_workloads_agree_on_a_shared_tile(rank):
    assert rank(measured(1.5, size=64))[1] == 64
    assert rank(measured(1.5, size=32), workloads=[Tripling(training=True)])[1] == 64


def together(monkeypatch, outcome_on, workloads):
    """Two ranks as threads that start each measurement at once. Returns verdicts, and who measured what."""
    store, gpu, measuring, log = distributed.HashStore(), Gpu(CUDA), threading.local(), []
    monkeypatch.setattr(shared_tuning, "default_store", lambda: store)
    monkeypatch.setattr(tuner, "gpu_at", lambda device: gpu)
    monkeypatch.setattr(Cache, "load", lambda cache, key: None)

    def run(job, seconds, is_cancelled):
        log.append((measuring.rank, job.args[0].tokens))
        return outcome_on(measuring.rank, log, store)

    def ask(rank):
        measuring.rank = rank
        with Tuner(
            CUDA,
            shared_tuning.first_proposal,
            is_agreed=shared_tuning.is_proposed,
            upcoming=lambda: workloads,
        ) as own:
            return [own.verdict(workload) for workload in workloads]

    monkeypatch.setattr(tuner, "Worker", lambda environment: SimpleNamespace(run=run, close=dict))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(ask, range(2))), log


def test_ranks_share_the_work_and_show_progress(monkeypatch, capsys):
    both_are_measuring = threading.Barrier(2, timeout=60)

    def outcome_on(rank, log, store):
        both_are_measuring.wait()
        return measured(1.5)

    workloads = [Tripling(tokens=tokens) for tokens in (100, 200, 400, 800)]
    (first, second), log = together(monkeypatch, outcome_on, workloads)
    assert first == second and all(verdict.use for verdict in first)
    assert sorted(tokens for _, tokens in log) == [100, 200, 400, 800] and sum(rank for rank, _ in log) == 2
    assert "tuning kernels: 100%" in capsys.readouterr().err


def test_one_ranks_lack_of_memory_is_not_the_verdict(monkeypatch):
    def outcome_on(rank, log, store):
        store.wait([f"tpcompile/tuning/backup {GPU} {workload_key(Tripling())}"])
        return {"status": "error", "reason": "out of memory"} if len(log) == 1 else measured(1.5)

    ((first,), (second,)), log = together(monkeypatch, outcome_on, [Tripling()])
    assert first.use and second.use and sorted(log) == [(0, 100), (1, 100)]


def test_all_measurements_together_end_in_time(process, monkeypatch):
    clock = itertools.count(step=100)
    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    workloads = [Tripling(tokens=tokens) for tokens in (100, 200, 400)]
    *found, last, _ = process(measured(2), measured(2), workloads=workloads, seconds=150)
    assert all(verdict.use for verdict in found) and "raise the process group's timeout" in last.reason
    assert process(measured(2), workloads=workloads, seconds=150)[2].use


@on_ranks(2)
def test_real_ranks_agree_without_waiting_for_each_other():
    if distributed.get_rank() == 1:
        assert not shared_tuning.is_proposed("a workload")
        assert shared_tuning.first_proposal("a workload", "rank 1's") == "rank 1's"
    distributed.barrier()
    assert shared_tuning.is_proposed("a workload")
    assert shared_tuning.first_proposal("a workload", "a later one") == "rank 1's"
    mesh = Mesh()
    mesh.adopt(axes_of(tp_mesh()))
    with (
        mock.patch.object(shared_tuning, "Tuner") as made,
        mock.patch.object(shared_tuning, "captures", lambda: True),
    ):
        shared_tuning.tuner_for(CUDA, SimpleNamespace(mesh=mesh), tuple)
    assert made.call_args.kwargs["seconds"] == TIMEOUT / 2


def test_other_devices_are_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for device, reason in {"cpu": "not faster on cpu tensors", "cuda": "no GPU"}.items():
        with Tuner(torch.device(device), agree=pytest.fail) as asked:
            verdict = asked.verdict(Tripling())
        assert not verdict.use and reason in verdict.reason


def test_a_real_worker_that_finds_no_gpu_gives_a_verdict(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(tuner, "gpu_at", Gpu)
    with Tuner(CUDA) as asked:
        verdict = asked.verdict(Tripling())
    assert not verdict.use and verdict.reason.startswith(f"could not be measured on {GPU}: ")
    assert any(word in verdict.reason for word in ("NVIDIA driver", "CUDA"))
