"""All-gathers one digest from each rank of a process group, on the host, and not by the group's backend."""

import abc
import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from tpcompile.compat import on_real_tensors, timeout_of

from ..context import writes_among
from ..peer.agreement import CHECK_SECONDS, Unavailable, together
from ..peer.memory import SharedMemory
from .deadlocks import PERIOD, start_reporting, waits_for_this_rank
from .facts import DIGEST_BITS, named
from .fingerprints import Fingerprints

_YIELDING, _LONGEST_SLEEP, _SLICE = 1e-3, 0.01, 0.1  # seconds
_yield_core = getattr(os, "sched_yield", lambda: None)  # not on Windows


class MissingRanks(Exception):
    """Some ranks did not reach a check. The text says which, and what is known of them."""


class Deadlock(MissingRanks):
    """A rank will never reach the check, since it is waiting for this one elsewhere."""


class DigestExchange(abc.ABC):
    """Also holds what the checks of one group remember between calls. It does not keep the group alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks, self.index = dist.get_process_group_ranks(group), group.rank()
        self.store = dist.PrefixStore("tpcompile/checks", group.get_group_store())
        self.timeout = timeout_of(group)
        self.members, self.turn = frozenset(self.ranks), 0  # `turn` counts the exchanges
        self.is_off = False  # the last graph that the ranks compared had `checks=False`
        self.lock = threading.RLock()
        self.is_contended = False  # a thread has had to wait for the lock
        self.deferred: list[Fingerprints] = []  # to be compared at the next check
        self.writes = writes_among(self.members)  # at the last check
        self.has_own_rows = False  # the ranks load different data, so each keeps its random state
        start_reporting()

    @abc.abstractmethod
    def compare(self, digest: int, patience: float | None = None) -> list[int] | None:
        """None if all ranks have this digest, or else each rank's."""

    def _poll(
        self, is_done: Callable[[], bool], missing: Callable[[], list[int]], patience: float | None
    ) -> None:
        began, next_look = time.monotonic(), _SLICE
        while not is_done():
            waited = time.monotonic() - began
            if waited < _YIELDING:
                _yield_core()
            else:  # so it oversleeps by only a small part of the wait
                time.sleep(min(waited / 32, _LONGEST_SLEEP))
            if waited > next_look:
                next_look += _SLICE
                self._give_up_if_in_vain(missing(), waited, patience)

    def _give_up_if_in_vain(self, missing: list[int], waited: float, patience: float | None) -> None:
        if not missing:
            return
        if waited > self.timeout():
            raise _late(named(missing), self.timeout())
        if patience is not None and waited > patience:
            raise MissingRanks(f"{named(missing)} for {patience:g} s")
        # One peer is asked, since thousands of ranks may be waiting.
        if waited > 2 * PERIOD and waits_for_this_rank(peer := missing[int(waited / PERIOD) % len(missing)]):
            raise Deadlock(f"rank {peer}, which has gone on to a barrier or another collective")


def open_digest_exchange(group: dist.ProcessGroup) -> DigestExchange:
    """All ranks call this together, and get the fastest kind that works for all of them."""
    with on_real_tensors(), torch.device("cpu"):
        with contextlib.suppress(Unavailable):
            return SharedMemoryExchange(group)
        try:
            return together(group, lambda: GlooExchange(group))
        except Unavailable as reason:
            warnings.warn(
                f"Each call of {named(dist.get_process_group_ranks(group))} is slower, since they compare "
                "through the store: they share no memory, and gloo could not connect them "
                f"({reason}). Set GLOO_SOCKET_IFNAME.",
                stacklevel=1,
            )
    return StoreExchange(group)


class SharedMemoryExchange(DigestExchange):
    """A rank writes its digest and the turn's number as one 64-bit word, so it needs no memory fence.

    It alternates between two words, since a peer may still be reading the previous turn's.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._memory = SharedMemory(group, 4096)
        self._words = [buffer.numpy().data.cast("Q") for buffer in self._memory.buffers]

    def compare(self, digest: int, patience: float | None = None) -> list[int] | None:
        turn, own = self.turn + 1, self._words[self.index]
        slot, stamp = turn & 1, turn & 0xFF
        word, before, agree = stamp << DIGEST_BITS | digest, own[slot], True
        try:
            own[slot] = word
            for words in self._words:
                if words[slot] != word:
                    self._wait(words, slot, stamp, patience)
                    agree &= words[slot] == word
        except BaseException:
            own[slot] = before  # this rank skips the call, so a late peer must not make it
            raise
        self.turn = turn
        return None if agree else [words[slot] % (1 << DIGEST_BITS) for words in self._words]

    def _missing(self, slot: int, stamp: int) -> list[int]:
        # In this order, since a rank may write its word and then exit.
        gone = set(filter(self._memory.has_left, range(len(self.ranks))))
        missing = [i for i, words in enumerate(self._words) if words[slot] >> DIGEST_BITS != stamp]
        if dead := [self.ranks[i] for i in missing if i in gone]:
            raise MissingRanks(f"{named(dead)}, which exited or failed. Look for an error there")
        return [self.ranks[i] for i in missing]

    def _wait(self, words: memoryview, slot: int, stamp: int, patience: float | None) -> None:
        self._poll(lambda: words[slot] >> DIGEST_BITS == stamp, lambda: self._missing(slot, stamp), patience)


class GlooExchange(DigestExchange):
    """For ranks on several hosts. Its own connections keep it apart from the group's collectives."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        limit = timedelta(seconds=CHECK_SECONDS)
        self._gloo = dist.ProcessGroupGloo(self.store, self.index, len(self.ranks), limit)
        own, everyones = torch.zeros(1, dtype=torch.int64), torch.zeros(len(self.ranks), 1, dtype=torch.int64)
        self._tensors = [list(everyones)], [own]
        self._own, self._everyones = own.numpy(), everyones.numpy()[:, 0]
        self._is_broken = False

    def compare(self, digest: int, patience: float | None = None) -> list[int] | None:
        if self._is_broken:
            raise MissingRanks("its peers in an earlier call, which did not end. Start the job again")
        self._own[0], self._is_broken, limit = digest, True, self.timeout()
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout, began = timedelta(seconds=limit), time.monotonic()
        work = self._gloo.allgather(*self._tensors, options)  # type: ignore[attr-defined]
        while self._is_broken:
            has_ended = work.is_completed()
            try:
                work.wait(timedelta(seconds=_SLICE))  # in between, Python handles signals
                self._is_broken = False
            except RuntimeError as error:
                if has_ended and time.monotonic() - began >= limit:
                    raise _late("a peer", limit) from error
                if has_ended:
                    raise MissingRanks("a peer, which exited or failed. Look for an error there") from error
                peers = [rank for i, rank in enumerate(self.ranks) if i != self.index]
                self._give_up_if_in_vain(peers, min(time.monotonic() - began, limit), patience)
        self.turn += 1
        digests: list[int] = self._everyones.tolist()
        return None if digests.count(digest) == len(digests) else digests


class StoreExchange(DigestExchange):
    """The last resort, since every job has a store."""

    def compare(self, digest: int, patience: float | None = None) -> list[int] | None:
        keys = [f"digest/{self.turn + 1}/{i}" for i in range(len(self.ranks))]
        self.store.set(own := keys[self.index], str(digest))

        def missing() -> list[int]:
            return [rank for rank, key in zip(self.ranks, keys, strict=True) if not self.store.check([key])]

        try:
            self._poll(lambda: self.store.check(keys), missing, patience)
        except BaseException:
            self.store.delete_key(own)  # this rank skips the call, so a late peer must not make it
            raise
        digests = list(map(int, self.store.multi_get(keys)))
        self.store.delete_key(f"digest/{self.turn}/{self.index}")  # all have read the last turn's
        self.turn += 1
        return None if digests.count(digest) == len(digests) else digests


def _late(who: str, limit: float) -> MissingRanks:
    return MissingRanks(f"{who} past the process group's timeout of {limit:g} s")
