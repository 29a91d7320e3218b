"""Tells a peer that is late from one that will never reach a check, because it is waiting for this rank.

After `if rank == 0: torch.save(...)`, the other ranks usually wait in a barrier. Each process has a thread
that notices such a wait, and writes in the store how many collectives the process has started. A peer that
has started more of them than this rank, in a group of both, has skipped the check.
"""

import contextlib
import functools
import json
import os
import threading
import time

import torch.distributed as dist

from tpcompile.compat.groups import collective_counts, default_store, main_thread_is_in_a_collective

PERIOD = 0.5  # seconds


def _key(rank: int) -> str:
    return f"tpcompile/waiting/{rank}"


def start_reporting() -> None:
    default_store().set(_key(dist.get_rank()), "{}")  # a store may outlive a job that is restarted
    _start_thread(os.getpid())


@functools.cache
def _start_thread(process: int) -> None:
    threading.Thread(target=_report, name="tpcompile-deadlocks", daemon=True).start()


def _report() -> None:
    """Publishes the counts while the main thread is stuck in a collective, and otherwise `{}`."""
    last = passed = reported = dict[str, int]()
    while True:
        time.sleep(PERIOD)
        with contextlib.suppress(RuntimeError, ValueError):  # the process group has been destroyed
            now = collective_counts()
            is_at_rest, last = now == last and now != passed, now
            is_waiting = is_at_rest and main_thread_is_in_a_collective()
            if is_at_rest and not is_waiting:
                passed = now  # a new wait would change the counts, so there is no need to look again
            if (state := now if is_waiting else {}) != reported:
                reported = state
                default_store().set(_key(dist.get_rank()), json.dumps(state))


def waits_for_this_rank(peer: int) -> bool:
    try:
        theirs = json.loads(store.get(_key(peer))) if (store := default_store()).check([_key(peer)]) else {}
    except dist.DistError:  # the store has ended with its rank, which the caller finds out by itself
        return False
    return any(theirs.get(name, 0) > count for name, count in collective_counts().items())
