"""What a cache holds never changes a result or a report."""

import dataclasses
import os
import shutil
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import DeviceMesh

import tpcompile
import tpcompile_kernels
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    compiled,
    last_report,
    sharded_copy,
    tp_mesh,
)
from tests.support.pool import extended, on_ranks
from tpcompile.compat import caches
from tpcompile_kernels.files import source_digest

X = torch.arange(20.0).view(5, 4)


def weighted_mean(x, mesh, scale=1):
    """Each rank has its own rows and its own weights for them."""
    rows = tpcompile.mark_sharding(x, mesh, ("tp", None))
    return (rows * torch.arange(x.shape[0])[:, None] * scale).mean(0)


class Run(NamedTuple):
    result: list
    report: tpcompile.Report
    hit: bool


def cached_in(folder):
    """As in a new process, only what is in `folder` is known."""
    torch.compiler.reset()
    counters.clear()
    return mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder))


def was_hit():
    hits, misses = (counters["inductor"][f"fxgraph_cache_{what}"] for what in ("hit", "miss"))
    assert hits or misses, "the cache was bypassed"
    return not misses


def run(folder, mesh=None, scale=1, **options):
    mesh, before = mesh or tp_mesh(), len(tpcompile.reports())
    with cached_in(folder):
        result = compiled(weighted_mean, codegen="inductor", **options)(X, mesh, scale)
    assert result.tolist() == [scale * mean for mean in (24, 26, 28, 30)]
    (report,) = tpcompile.reports()[before:]
    assert [c.kind for c in report.collectives] == ["all_reduce"]
    return Run(result.tolist(), dataclasses.replace(report, pass_seconds={}), was_hit())


def own(folder):
    return folder / str(dist.get_rank())


@pytest.mark.quick
@on_ranks(2)
def test_warm_equals_cold_in_a_shared_folder(tmp_path):
    cold, warm = run(tmp_path), run(tmp_path)
    assert not cold.hit and warm == cold._replace(hit=True)


@on_ranks(2)
def test_one_rank_may_be_cold(tmp_path):
    cold = run(own(tmp_path))
    if dist.get_rank() == 1:
        shutil.rmtree(own(tmp_path))
    assert run(own(tmp_path)) == cold._replace(hit=dist.get_rank() == 0)


@on_ranks(2)
def test_a_rank_does_not_take_another_ranks_entry(tmp_path):
    run(own(tmp_path))
    dist.barrier()
    assert not run(tmp_path / str(1 - dist.get_rank())).hit


@on_ranks(2)
def test_an_entry_that_was_cut_short_is_compiled_again(tmp_path):
    cold = run(own(tmp_path))
    (entry,) = own(tmp_path).glob("fxgraph/*/*/*")
    entry.write_bytes(entry.read_bytes()[:1000])
    assert run(own(tmp_path)) == cold


@on_ranks(2)
def test_saved_artifacts_of_any_rank_may_be_loaded(tmp_path):
    cold = run(tmp_path / "saving")
    artifacts = [None, None]
    dist.all_gather_object(artifacts, torch.compiler.save_cache_artifacts()[0])
    with cached_in(own(tmp_path)):
        torch.compiler.load_cache_artifacts(artifacts[0])
    assert run(own(tmp_path)) == cold._replace(hit=dist.get_rank() == 0)


@pytest.mark.parametrize("change", ["option", extended("mesh"), extended("scalar")])
@on_ranks(2)
def test_a_change_misses(change, tmp_path):
    tmp_path = own(tmp_path)  # on the reversed mesh, a rank rightly takes its peer's entry
    first = run(tmp_path)
    if change == "option":
        second = run(tmp_path, transport="peer")
        assert [c.transport for c in second.report.collectives] == ["peer"]
    elif change == "mesh":
        second = run(tmp_path, DeviceMesh("cpu", [1, 0], mesh_dim_names=("tp",)))
    else:
        second = run(tmp_path, scale=3)
    assert not second.hit
    assert run(tmp_path) == first._replace(hit=True)


@on_ranks(2)
def test_the_environment_cannot_make_a_cache_skip_the_passes(tmp_path):
    setting = torch._functorch.config._config["enable_autograd_cache"]
    with mock.patch.object(setting, "env_value_force", True):  # as TORCHINDUCTOR_AUTOGRAD_CACHE=1 does
        cold, warm = run(tmp_path), run(tmp_path)
    assert warm == cold._replace(hit=True)


@pytest.mark.quick
@on_ranks(2)
def test_one_ranks_profile_of_an_earlier_job_changes_no_layout(tmp_path):
    """Dynamo notes which sizes changed. A length that is dynamic on one rank only would be padded there."""
    mesh = tp_mesh()

    def double(x):
        return tpcompile.mark_sharding(x, mesh, ("tp",)) * 2

    def job(*lengths):
        with cached_in(own(tmp_path)), torch.compiler.config.patch(job_id="job"):
            for length in lengths:
                assert_close(compiled(double)(torch.arange(length)), 2 * torch.arange(length))

    job(5, 6)
    (profile,) = own(tmp_path).glob("dynamo/*.pkl")
    if dist.get_rank() == 1:
        profile.unlink()
    before = len(tpcompile.reports())
    job(2)
    assert [[c.bytes for c in report.collectives] for report in tpcompile.reports()[before:]] == [[16]]


def test_other_functions_keep_their_profile_of_an_earlier_job(tmp_path):
    def note_sizes(module, inputs):
        dynamic.append(any(isinstance(x, torch.SymInt) for x in inputs))
        return module

    def ours(x):
        return x.sin()

    def theirs(x):
        return x.cos()

    for lengths in (5, 6), (7,):
        dynamic = []
        with cached_in(tmp_path), torch.compiler.config.patch(job_id="job"):
            for x in map(torch.ones, lengths):
                compiled(ours)(x)
                torch.compile(theirs, backend=note_sizes)(x)
    assert dynamic == [True]


@on_ranks(2)
def test_one_function_under_several_options_and_meshes():
    backwards = DeviceMesh("cpu", [1, 0], mesh_dim_names=("tp",))

    def owners(x, mesh):
        return tpcompile.mark_sharding(x, mesh, ("tp",)) * 1

    signed = torch.full((3,), dist.get_rank())
    for mesh, transport in (tp_mesh(), "process_group"), (backwards, "process_group"), (tp_mesh(), "peer"):
        got = compiled(owners, transport=transport, checks=False)(signed, mesh)
        assert got.tolist() == ([1, 1, 0] if mesh is backwards else [0, 0, 1])
        assert [c.transport for c in last_report().collectives] == [transport]


@pytest.mark.extended
@on_ranks(2)
def test_a_warm_rank_trains_at_every_length_with_one_compile(tmp_path):
    reference = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 8), torch.nn.RMSNorm(8))

    def job(*lengths):
        model = sharded_copy(reference, {"0": "colwise", "1": "rowwise"}, sequence_parallel=True)
        reference.zero_grad()
        before = len(tpcompile.reports())
        with cached_in(own(tmp_path)):
            step = compiled(model, codegen="inductor", transport="auto")
            for length in lengths:
                torch._dynamo.mark_dynamic(x := torch.randn(2, length, 8), 1)
                assert_trains_alike(step, model, reference, {"input": x})
        assert len(tpcompile.reports()) == before + 1
        return was_hit()

    assert not job(16, 3)
    if dist.get_rank() == 1:
        shutil.rmtree(own(tmp_path) / "fxgraph")
    assert job(15, 3, 2, 33) == (dist.get_rank() == 0)


def test_a_custom_op_that_changed_misses(tmp_path):
    def job(dtype):
        copy = torch.library.custom_op(
            "cache_test::copy", lambda x: x.to(dtype), mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        copy.register_fake(lambda x: torch.empty_like(x, dtype=dtype))
        with cached_in(tmp_path):
            assert compiled(lambda x: copy(x), codegen="inductor")(X).dtype == dtype
        return was_hit()

    assert [job(dtype) for dtype in (torch.int32, torch.int32, torch.float16)] == [False, True, False]


def test_a_cached_backward_does_not_write_over_an_output(tmp_path):
    """Both functions have the same backward graph, which only the first may run in place."""

    def loss_alone(weight):
        return ((X @ weight).sin().sum(),)

    def with_product(weight):
        return (product := X @ weight).sin().sum(), product.detach()

    for function in (loss_alone, with_product):
        weight = torch.eye(4, requires_grad=True)
        with cached_in(tmp_path):
            outputs = compiled(function, codegen="inductor")(weight)
        outputs[0].backward()
    assert_close(outputs[1], X)


def test_a_new_release_misses(tmp_path):
    packages = [
        shutil.copytree(package.__path__[0], tmp_path / package.__name__, ignore=lambda *_: ["__pycache__"])
        for package in (tpcompile, tpcompile_kernels)
    ]

    def job(digest):
        with cached_in(tmp_path), mock.patch.object(caches, "SOURCE_DIGEST", digest):
            assert compiled(lambda x: x @ x.t(), codegen="inductor")(X)[0, 0] == 14
        return was_hit()

    assert not job(caches.SOURCE_DIGEST)
    assert job(source_digest(packages))
    for changed in (packages[0] / "runtime/peer/ops.py", packages[1] / "norm/ops.py"):
        changed.write_text(changed.read_text() + "RELEASE = 2")
        assert not job(source_digest(packages))
