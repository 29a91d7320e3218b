"""Sets peer memory up for a graph whose mesh `parallelize` has not seen.

No collective may run while compiling, since one rank may compile alone. So such a graph is compiled as if
the set-up had succeeded, and its first run, which all ranks make, does the set-up. If that fails, it fails on
all of them, and they compile again with what they then know.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.compat import on_real_tensors, process_group_named
from tpcompile.compat.guards import guard_condition
from tpcompile.runtime.calibration import calibrate
from tpcompile.runtime.peer.connection import connect_group, is_connected, peer_fallback_reasons, peers_of

from ..ir.plan import AssumedPeerAccess
from .compilation import Compilation, Run


def connect_peers(compilation: Compilation, run: Run) -> Run:
    assumed = [each for each in compilation.result.peer_access if not is_connected(each.group)]
    if not assumed:
        return run
    if any(isinstance(x, torch.SymInt | torch.SymFloat) for x in compilation.inputs):
        guard_condition(lambda: all(map(_holds, assumed)), "peer memory is as it was assumed")

    current: Run

    def first(*args: Any) -> Any:
        nonlocal current
        if _connect(assumed):
            current = run
        else:  # for arguments of these sizes only. The first graph never ran, so its report goes.
            changed = replace(compilation, inputs=args)
            current = compilation.recompile(changed, connect_peers)
        return current(*args)

    current = first
    return lambda *args: current(*args)


def _holds(access: AssumedPeerAccess) -> bool:
    if not is_connected(access.group):
        return True
    found = peer_fallback_reasons(access.group, access.device_type)
    return not (access.native and found.native) and not (access.kernels and found.kernels)


def _connect(assumed: Sequence[AssumedPeerAccess]) -> bool:
    """Returns whether all the assumptions hold."""
    with on_real_tensors(), torch.device("cpu"):
        for each in assumed:
            connect_group(group := process_group_named(each.group), each.device_type)
            if not _holds(each):  # on the process group, the link's speed decides whether to cut the tokens
                calibrate(DeviceMesh.from_group(group, each.device_type))
            elif each.kernels:
                peers_of(each.group)
    return all(map(_holds, assumed))
