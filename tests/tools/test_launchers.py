"""However a command that starts ranks ends, it leaves no process and no file behind."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest
import torch.distributed as dist

import bench.__main__
import tpcompile_cli
from tests.support.pool import extended
from tests.support.processes import end_sessions, members_of, running, start_command, wait_until
from tpcompile import ShardingError
from tpcompile.tools.local_ranks import RankFailure, RankKilled, run_on_ranks

COMMANDS = {
    "demo": "tpcompile demo --steps 100000",
    "verify": f"tpcompile verify {os.path.dirname(__file__)}/verify_models.py:endless --mesh tp=2",
    "block": "bench block --rounds 100000 --codegen eager --device cpu",
    "link": "bench block --rounds 100000 --codegen eager --link",
    "forecast": "bench forecast cpu",
    "memory": "bench memory --ranks 2 --out .",
    "soak": "bench soak --steps 1000000",
}
ENDINGS = {
    "ctrl-c": (signal.SIGINT, 130),
    "kill": (signal.SIGTERM, 143),
    "hang-up": (signal.SIGHUP, 129),
    "kill -9": (signal.SIGKILL, -signal.SIGKILL),
    "a rank's death": (signal.SIGKILL, 1),
}


def run_command(line, folder):
    os.chdir(folder)
    os.environ["TMPDIR"], tempfile.tempdir, sys.argv = str(folder), None, line.split()
    return (tpcompile_cli.main if sys.argv[0] == "tpcompile" else bench.__main__.main)()


@pytest.mark.parametrize(
    "name, ending",
    [
        *(("verify", ending) for ending in ENDINGS),
        ("block", "kill"),
        extended("block", "ctrl-c"),
        extended("block", "a rank's death"),
        *(extended(name, "kill -9") for name in COMMANDS if name not in ("demo", "verify")),
    ],
)
def test_nothing_outlives_a_command(name, ending, tmp_path):
    if name == "link" and subprocess.run("unshare -rn true", shell=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    command = start_command(log := tmp_path / "log", run_command, COMMANDS[name], tmp_path)
    (number, status), ranks = ENDINGS[ending], []

    def have_met():
        assert command.is_alive(), log.read_text()
        ranks[:] = sorted(x.pid for x in running() if x.parent == command.pid and x.session == x.pid)
        return len(ranks) == 2 and list(tmp_path.glob("tpcompile-*/store"))

    try:
        wait_until(have_met)
        os.kill(ranks[1] if ending == "a rank's death" else command.pid, number)
        assert wait_until(lambda: command.exitcode) == status
        wait_until(lambda: not members_of({command.pid, *ranks}))
    finally:
        end_sessions({command.pid, *ranks})
    assert not list(tmp_path.glob("tpcompile-*"))
    assert ("was killed, perhaps for lack of memory" in log.read_text()) == (ending == "a rank's death")
    assert "Traceback" not in log.read_text()


def fail_with(error):
    def run(site):
        if dist.get_rank() == 1:
            raise error
        time.sleep(3600)

    return run


@pytest.mark.parametrize(
    "error, kind, words",
    [
        (KeyError("lost"), RankFailure, "(?s)Rank 1 failed:.*raise error.*KeyError: 'lost'"),
        (SystemExit("It differs."), RankFailure, "Rank 1 failed:\nIt differs.$"),
        (ShardingError("Fix it."), ShardingError, "^Fix it.$"),
    ],
)
def test_an_exception_on_one_rank_ends_the_others_and_is_reported(error, kind, words, tmp_path):
    before = {x.pid for x in running() if x.parent == os.getpid()}
    with pytest.raises(kind, match=words):
        run_on_ranks(fail_with(error), 2, "cpu", tmp_path)
    assert {x.pid for x in running() if x.parent == os.getpid()} <= before
    assert not os.listdir(tmp_path)


def test_a_child_that_a_dead_rank_left_neither_hides_the_death_nor_survives(tmp_path):
    def run(site):
        (tmp_path / f"{os.getpid()}.pid").touch()
        dist.barrier()
        if dist.get_rank() == 1 and os.fork():  # as a DataLoader does, with every descriptor
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)

    with pytest.raises(RankKilled, match="Rank 1 was killed"):
        run_on_ranks(run, 2, "cpu")
    sessions = {int(path.stem) for path in tmp_path.glob("*.pid")}
    with contextlib.ExitStack() as stack:
        stack.callback(end_sessions, sessions)
        assert len(sessions) == 2
        wait_until(lambda: not members_of(sessions))
