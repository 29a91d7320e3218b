"""The cost model, its calibration, and the pipeline that Inductor is left with."""

import functools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench import forecast
from tests.support.checks import (
    assert_same_on_all_ranks,
    check_model,
    last_report,
    observed,
    tp_mesh,
    train_step,
)
from tests.support.pool import on_ranks
from tpcompile.runtime import calibration
from tpcompile.runtime.calibration import Device, MeasuredLink, Measurements
from tpcompile.runtime.context import PROCESS, group_context
from tpcompile.runtime.mesh import axes_of

from .test_chunks import ALWAYS, Mlps, collectives_of_parts

SLOW_DEVICE = Device(flops_16=1e6, flops_32=1e6, bandwidth=1e9, launch=1e-6)
SLOW_LINK = MeasuredLink(latency=1e-5, bandwidth=1e5, launch=1e-5, load=0.05)


def uncalibrated(test):
    """The ranks live on, and other tests must not see this one's figures."""

    @functools.wraps(test)
    def run(**arguments):
        context = group_context(tp_mesh().get_group().group_name)
        with mock.patch.dict(PROCESS.figures, clear=True), mock.patch.object(context, "calibrated", set()):
            test(**arguments)

    return run


def assume(mesh, link):
    """Calibrates first, so that `parallelize` does not measure again."""
    calibration.calibrate(mesh)
    links = {calibration.route_of(axis): link for axis in axes_of(mesh)}
    PROCESS.figures[frozenset(links)] = Measurements(SLOW_DEVICE, links)


@pytest.mark.parametrize(
    "link, reason",
    [
        (SLOW_LINK, None),
        (SLOW_LINK._replace(bandwidth=1e9), "ms in parts"),
        (SLOW_LINK._replace(load=1.0), "keep the cores busy"),
    ],
)
@on_ranks(2)
@uncalibrated
def test_tokens_are_cut_only_where_the_link_makes_it_pay(link, reason):
    mesh, reference = tp_mesh(), Mlps()
    assume(mesh, link)
    check_model(reference, reference.inputs(), dict(Mlps.PLAN), {"transport": "process_group"})
    notes = [note.reason for note in last_report().declined if note.name == "overlap"]
    assert bool(collectives_of_parts()) == (reason is None)
    assert [reason in note for note in notes] == [True] * (reason is not None)


@on_ranks(2)
@uncalibrated
def test_calibration_runs_once_and_all_ranks_share_it():
    mesh, state = tp_mesh(), torch.get_rng_state()
    calibration.calibrate(mesh)
    (figures,) = PROCESS.figures.values()
    assert min(figures.device) > 0
    assert_same_on_all_ranks(figures)
    assert torch.equal(state, torch.get_rng_state())
    assert not observed(lambda: calibration.calibrate(mesh))
    reference = Mlps(depth=1)
    check_model(reference, reference.inputs(), dict(Mlps.PLAN), {"transport": "process_group"})
    assert not collectives_of_parts()
    assert "by the calibration" in last_report().declined[0].reason


@on_ranks(2)
@uncalibrated
def test_calibration_sees_a_link_that_leaves_the_cores_idle():
    mesh, all_reduce = tp_mesh(), dist.all_reduce

    def throttled(x, *args, **kwargs):
        time.sleep(x.nbytes / 10e6 * dist.get_rank())
        return all_reduce(x, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", throttled):
        calibration.calibrate(mesh)
    (link,) = (link for figures in PROCESS.figures.values() for link in figures.links.values())
    assert 0 < link.load < 0.5
    assert 1e6 < link.bandwidth < 25e6


@on_ranks(2)
def test_the_pipeline_survives_inductor():
    reference = Mlps()
    inputs = reference.inputs()
    run = check_model(reference, inputs, dict(Mlps.PLAN), ALWAYS | {"codegen": "inductor"})
    with torch.profiler.profile() as profile:
        train_step(run, inputs)
    letters = {
        "c10d::allreduce_": "(",
        "_c10d_functional::wait_tensor": ")",
        "aten::mm": "m",
        "aten::addmm": "m",
    }
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    trace = "".join(letters.get(event.name, "") for event in events)
    # Each part is waited for only once the other part's products and collective have started.
    assert trace.startswith("mm(mm()mm()mm())" + "mm(mm("), trace
    assert trace.count("(") == trace.count(")") == 8


@pytest.mark.extended
@on_ranks(2)
@uncalibrated
def test_the_projection_shows_a_gain_within_its_limit():
    assume(tp_mesh(), SLOW_LINK)
    row = forecast.project("tiny", forecast.Case((16, 2, 2, 8, 24), (2, 4), depth=1), tp_mesh())
    *_, gain, limit, _ = (cell.strip(" x") for cell in row.split("|"))
    assert 1.1 < float(gain) < float(limit)
