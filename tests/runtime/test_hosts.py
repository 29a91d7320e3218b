"""torchrun on two hosts, which are network namespaces joined by a veth pair."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support import ROOT
from tests.support.pool import TIMEOUT

IP = shutil.which("ip", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]))
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # the namespaces have no other route
# As on another machine: its own processes, mounts and /dev/shm.
APART = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--ipc", "sh", "-c"]
APART += ['mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]


def run_or_skip(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"namespaces cannot be made here: {done.stderr.strip()}")


def remove(namespace):
    members = subprocess.run([IP, "netns", "pids", namespace], capture_output=True, text=True).stdout
    for pid in members.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    subprocess.run([IP, "netns", "delete", namespace], check=True)  # and its end of the link


@pytest.fixture
def hosts():
    if not IP or not shutil.which("unshare"):
        pytest.skip("it needs ip and unshare, from iproute2 and util-linux")
    run_or_skip(*APART, "true")
    names = [f"tpcompile-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as made:
        for name in names:
            run_or_skip(IP, "netns", "add", name)
            made.callback(remove, name)
        pair = f"link add wire type veth peer name wire netns {names[1]}"
        run_or_skip(IP, "-n", names[0], *pair.split())
        for name, address in zip(names, ADDRESSES, strict=True):
            for change in (f"address add {address}/30 dev wire", "link set wire up", "link set lo up"):
                subprocess.run([IP, "-n", name, *change.split()], check=True)
        yield names


def run_job(hosts, prefix, folder):
    """What each rank saw."""
    logs, agents = [folder / f"{name}.log" for name in hosts], []
    for number, (name, log) in enumerate(zip(hosts, logs, strict=True)):
        options = f"--nnodes 2 --nproc-per-node 2 --node-rank {number} --master-addr {ADDRESSES[0]}"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        with log.open("w") as output:
            agent = subprocess.Popen(
                [IP, "netns", "exec", name, *prefix, *torchrun, "-m", "tests.runtime.hosts_job", folder],
                cwd=ROOT,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        agents.append(agent)
    deadline = time.monotonic() + 2 * TIMEOUT
    while None in (codes := [agent.poll() for agent in agents]) and not any(codes):
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
    assert codes == [0, 0], "\n".join(log.read_text()[-4000:] for log in logs)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


def test_hosts_apart_use_the_process_group_between_them_and_shared_memory_within(hosts, tmp_path):
    for seen in run_job(hosts, APART, tmp_path):
        assert dict(seen["transports"]) == {"all": "process_group", "dp": "process_group", "tp": "peer"}
        assert len(seen["transports"]) == 3
        for axis, reason in zip(("dp", "all"), seen["fallbacks"], strict=True):
            assert reason.startswith(f"the process group is used over {axis}: ")
            assert "out of reach: it has another host" in reason


@pytest.mark.extended
def test_ranks_with_only_a_network_between_them_share_memory(hosts, tmp_path):
    for seen in run_job(hosts, [], tmp_path):
        assert seen == {"transports": [["all", "peer"], ["dp", "peer"], ["tp", "peer"]], "fallbacks": []}
