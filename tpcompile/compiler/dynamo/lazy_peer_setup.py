"""Sets peer memory up for a graph whose mesh `parallelize` has not seen.

No collective may run while compiling, since one rank may compile alone. So such a graph is compiled as if
the set-up had succeeded, and its first run, which all ranks make, does the set-up. If that fails, it fails on
all of them, and they compile again with what they then know.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.compat import on_real_tensors, process_group_named
from tpcompile.compat.adoption import guard_condition
from tpcompile.compiler.ir.plan import AssumedPeerAccess
from tpcompile.runtime.calibration import calibrate
from tpcompile.runtime.peer.connection import connect_group, is_connected, obstacles_to_peer_memory
from tpcompile.runtime.peer.kernel_group import peers_of

Run = Callable[..., Any]


def connecting_first(
    run: Run,
    presumptions: Sequence[AssumedPeerAccess],
    is_dynamic: bool,
    compile_again: Callable[[list[Any]], Run],
) -> Run:
    """`compile_again` compiles the graph again, for arguments of the given sizes only."""
    if not presumptions:
        return run
    if is_dynamic:
        guard_condition(lambda: all(map(_stands, presumptions)), "peer memory is as it was presumed")

    current: Run

    def first(*args: Any) -> Any:
        nonlocal current
        current = run if _connect(presumptions) else compile_again(list(args))
        return current(*args)

    current = first
    return lambda *args: current(*args)


def _stands(presumption: AssumedPeerAccess) -> bool:
    if not is_connected(presumption.group):
        return True
    found = obstacles_to_peer_memory(presumption.group, presumption.device_type)
    return not (presumption.native and found.native) and not (presumption.kernels and found.kernels)


def _connect(presumptions: Sequence[AssumedPeerAccess]) -> bool:
    """Returns whether they all stand."""
    with on_real_tensors(), torch.device("cpu"):
        for each in presumptions:
            connect_group(group := process_group_named(each.group), each.device_type)
            if not _stands(each):  # on the process group, the link's speed decides about token parts
                calibrate(DeviceMesh.from_group(group, each.device_type))
            elif each.kernels:
                peers_of(each.group)
    return all(map(_stands, presumptions))
