"""A rank that is killed, raises or is interrupted in a step ends the others, and nothing is left behind.

The group's timeout is an hour, so a job that ends at all has not waited for it.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.pool import extended
from tests.support.processes import (
    PATIENCE,
    as_in_a_terminal,
    end_sessions,
    members_of,
    start_command,
    wait_until,
)

from .failing_job import SHORT_TIMEOUT, run_rank

TRANSPORTS = ("peer", "process_group")
FAULTS = ("kill", "exception", "ctrl-c")
PLACES = ("forward", "backward", "between steps")


class Job:
    """Its ranks are forks, which skip the imports and Python's shutdown, or scripts, or torchrun's."""

    def __init__(self, folder, start, ranks, *arguments):
        self.folder, self.start, self.ranks, self.facts = folder, start, ranks, []
        if start == "fork":
            logs = [folder / f"{rank}.log" for rank in range(ranks)]
            self.started = [
                start_command(x, run_rank, i, ranks, folder, *arguments) for i, x in enumerate(logs)
            ]
            return
        script = ["-m", "tests.runtime.failing_job", folder, *arguments]
        if start == "torchrun":
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            self.started = [self._python(0, *launcher, f"--nproc-per-node={ranks}", *script)]
        else:
            self.started = [self._python(rank, *script) for rank in range(ranks)]

    def _python(self, rank, *words):
        changes = {"RANK": str(rank), "WORLD_SIZE": str(self.ranks), "OMP_NUM_THREADS": "1"}
        with open(self.folder / f"{rank}.log", "w") as log:
            how = dict(cwd=ROOT, env=os.environ | changes, stderr=log, preexec_fn=as_in_a_terminal)
            return subprocess.Popen([sys.executable, *words], **how)

    def statuses(self):
        return [process.exitcode if self.start == "fork" else process.poll() for process in self.started]

    def log(self, rank):
        return (self.folder / f"{0 if self.start == 'torchrun' else rank}.log").read_text()

    def wait_for_the_fault(self):
        wait_until(lambda: (self.folder / "struck").exists() or any(self.statuses()))
        assert (self.folder / "struck").exists(), [self.log(rank) for rank in range(self.ranks)]
        self.facts = [json.loads((self.folder / f"rank{i}.json").read_text()) for i in range(self.ranks)]

    @property
    def sessions(self):
        return {process.pid for process in self.started} | {facts["session"] for facts in self.facts}

    def close(self):
        if self.start == "torchrun":  # only it knows its ranks until they have written their facts
            self.started[0].terminate()
            self.started[0].wait(PATIENCE)
        end_sessions(self.sessions)


def check_job(folder, start, transport, fault, place, ranks=2):
    victim, how = ranks - 1, "raise" if fault == "exception" else "stick"
    with contextlib.closing(Job(folder, start, ranks, transport, place, how)) as job:
        job.wait_for_the_fault()
        if fault == "ctrl-c":  # a terminal sends it to all that were started from it
            for process in job.started:
                os.kill(process.pid, signal.SIGINT)
        elif fault != "exception":
            os.kill(job.facts[victim]["pid"], signal.SIGKILL if fault == "kill" else signal.SIGINT)
        # No script is reaped before all have ended, so the others must take a zombie for dead.
        wait_until(lambda: not members_of(job.sessions))
        wait_until(lambda: None not in job.statuses())
    assert all(job.statuses())
    for facts in job.facts:
        assert facts["transports"] == ["process_group" if transport == "process_group" else "peer"]
        assert any("all_reduce" in name for name in facts["kernels"]) == (transport == "kernels")
        assert any("tpcompile" in segment for segment in facts["segments"])
        assert not [segment for segment in facts["segments"] if os.path.exists(segment)]
    if fault != "kill":
        assert ("the planted fault" if fault == "exception" else "KeyboardInterrupt") in job.log(victim)
    if fault != "ctrl-c" and start != "torchrun":  # which may end them before they notice
        gloos = "|Connection (closed|reset)|Broken pipe" * (transport == "process_group")
        assert re.search(f"rank {victim}, which exited or failed{gloos}", job.log(victim - 1))


def cases(quick, everything):
    return [case if case in quick else extended(*case) for case in everything]


@pytest.mark.parametrize(
    "transport, fault, place",
    cases(
        {
            ("peer", "exception", "backward"),
            ("process_group", "kill", "forward"),
            ("peer", "ctrl-c", "forward"),
        },
        [
            *((t, f, p) for t in TRANSPORTS for f in FAULTS for p in PLACES[:2]),
            *((t, "kill", "between steps") for t in TRANSPORTS),
            *((t, "ctrl-c on one rank", "backward") for t in TRANSPORTS),
            *(("kernels", f, "forward") for f in FAULTS),
        ],
    ),
)
def test_a_fault_ends_every_rank(transport, fault, place, tmp_path):
    check_job(tmp_path, "fork", transport, fault, place)


@pytest.mark.extended
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_death_reaches_ranks_that_share_no_axis_with_it(transport, tmp_path):
    check_job(tmp_path, "fork", transport, "kill", "backward", ranks=4)


@pytest.mark.extended
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("start", ["script", "torchrun"])
def test_a_fault_ends_every_script(start, fault, transport, tmp_path):
    check_job(tmp_path, start, transport, fault, "backward")


@pytest.mark.extended
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_exception_in_inductors_code_ends_every_rank(transport, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEGEN", "inductor")
    check_job(tmp_path, "script", transport, "exception", "backward")


@pytest.mark.extended
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("place", PLACES[1:])
def test_a_rank_that_is_stuck_ends_the_others_at_the_timeout(place, transport, tmp_path):
    with contextlib.closing(Job(tmp_path, "fork", 2, transport, place, "outstay")) as job:
        job.wait_for_the_fault()
        assert wait_until(lambda: job.statuses()[0])
        assert job.statuses()[1] is None
    assert re.search(f"timeout of {SHORT_TIMEOUT} s|Timed out waiting {SHORT_TIMEOUT}000ms", job.log(0))
