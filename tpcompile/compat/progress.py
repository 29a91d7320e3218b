"""How far this process has come in its process groups' collectives."""

import gc
import sys
import threading

from torch.distributed import distributed_c10d as c10d


def collective_counts() -> dict[str, int]:
    """By the name of each group of this rank, how many collectives it has started there."""
    counts = {}
    for group, name in list(c10d._world.pg_names.items()):
        try:
            counts[str(name)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        except RuntimeError:  # this backend does not count
            continue
    return counts


def main_thread_is_in_a_collective() -> bool:
    was_collecting = gc.isenabled()
    gc.disable()  # on Python 3.11, a collection inside the next call can deadlock
    try:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if was_collecting:
            gc.enable()
    return frame is not None and frame.f_globals is vars(c10d)
