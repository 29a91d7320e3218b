"""Shows each rank of a process group a digest from every other. It uses only the host."""

import abc
import os
import threading
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from tpcompile.compat import on_real_tensors
from tpcompile.compat.checks import timeout_of_any_device
from tpcompile.runtime.context import writes_among
from tpcompile.runtime.peer.agreement import CHECK_SECONDS, Unavailable, together
from tpcompile.runtime.peer.memory import SharedMemory

from .deadlocks import PERIOD, start_reporting, waits_for_this_rank
from .facts import DIGEST_BITS, named
from .fingerprints import Fingerprints

_YIELDING, _LONGEST_SLEEP, _SLICE = 1e-3, 0.01, 0.1  # seconds


class Absence(Exception):
    """Some ranks did not come. The text says which, and what is known of them."""


class Deadlock(Absence):
    """A rank will never come, since it is waiting for this one elsewhere."""


class DigestExchange(abc.ABC):
    """It does not keep its group alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks, self.place = dist.get_process_group_ranks(group), group.rank()
        self.store = dist.PrefixStore("tpcompile/checks", group.get_group_store())
        self.timeout = timeout_of_any_device(group)
        self.members, self.turn = frozenset(self.ranks), 0
        self.is_off = False  # as the last graph that the ranks compared had it
        self.lock, self.is_crowded = threading.RLock(), False  # whether a thread has had to wait for the lock
        self.deferred: list[Fingerprints] = []  # to be compared at the next meeting
        self.writes = writes_among(self.members)  # at the last meeting
        self.has_own_rows = False  # the ranks load different data, so each keeps its random state
        start_reporting()

    @abc.abstractmethod
    def exchange(self, digest: int, patience: float | None = None) -> list[int] | None:
        """None if all ranks have this digest, or else each rank's."""

    def _give_up_if_in_vain(self, missing: list[int], waited: float, patience: float | None) -> None:
        if not missing:
            return
        if waited > self.timeout():
            raise _late(named(missing), self.timeout())
        if patience is not None and waited > patience:
            raise Absence(f"{named(missing)} for {patience:g} s")
        # One peer is asked, since thousands of ranks may be waiting.
        if waited > 2 * PERIOD and waits_for_this_rank(peer := missing[int(waited / PERIOD) % len(missing)]):
            raise Deadlock(f"rank {peer}, which has gone on to a barrier or another collective")


def open_board(group: dist.ProcessGroup) -> DigestExchange:
    """All ranks call this together, and get the same kind."""
    with on_real_tensors(), torch.device("cpu"):
        try:
            return SharedBoard(group)
        except Unavailable:
            pass
        try:
            return together(group, lambda: GlooBoard(group))
        except Unavailable as obstacle:
            warnings.warn(
                f"Each call of {named(dist.get_process_group_ranks(group))} is slower, since they compare "
                "through the store: they share no memory, and gloo could not connect them "
                f"({obstacle}). Set GLOO_SOCKET_IFNAME.",
                stacklevel=1,
            )
    return StoreBoard(group)


class SharedBoard(DigestExchange):
    """A rank writes its digest and the turn's number as one word, so no order of writes matters.

    It has two words, used in turns: a peer may still be reading the last, and never the one before.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._memory = SharedMemory(group, 4096)
        self._words = [buffer.numpy().data.cast("Q") for buffer in self._memory.buffers]

    def exchange(self, digest: int, patience: float | None = None) -> list[int] | None:
        turn, own = self.turn + 1, self._words[self.place]
        slot, stamp = turn & 1, turn & 0xFF
        word, before, agree = stamp << DIGEST_BITS | digest, own[slot], True
        try:
            own[slot] = word
            for words in self._words:
                if words[slot] != word:
                    self._wait(words, slot, stamp, patience)
                    agree &= words[slot] == word
        except BaseException:
            own[slot] = before  # the call is not made, so no latecomer may go on with it
            raise
        self.turn = turn
        return None if agree else [words[slot] % (1 << DIGEST_BITS) for words in self._words]

    def _wait(self, words: memoryview, slot: int, stamp: int, patience: float | None) -> None:
        began, next_look = time.monotonic(), _SLICE
        while words[slot] >> DIGEST_BITS != stamp:
            waited = time.monotonic() - began
            if waited < _YIELDING:
                os.sched_yield()
            else:  # so it oversleeps by a small part of the wait
                time.sleep(min(waited / 32, _LONGEST_SLEEP))
            if waited > next_look:
                next_look += _SLICE
                self._look_for_the_missing(slot, stamp, waited, patience)

    def _look_for_the_missing(self, slot: int, stamp: int, waited: float, patience: float | None) -> None:
        # In this order, since a rank may write its word and then exit.
        gone = set(filter(self._memory.has_left, range(len(self.ranks))))
        missing = [i for i, words in enumerate(self._words) if words[slot] >> DIGEST_BITS != stamp]
        if dead := [self.ranks[i] for i in missing if i in gone]:
            raise Absence(f"{named(dead)}, which exited or failed. Look for an error there")
        self._give_up_if_in_vain([self.ranks[i] for i in missing], waited, patience)


class GlooBoard(DigestExchange):
    """For ranks on several hosts. Its own connections keep it apart from the group's collectives."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        limit = timedelta(seconds=CHECK_SECONDS)
        self._gloo = dist.ProcessGroupGloo(self.store, self.place, len(self.ranks), limit)
        own, everyones = torch.zeros(1, dtype=torch.int64), torch.zeros(len(self.ranks), 1, dtype=torch.int64)
        self._tensors = [list(everyones)], [own]
        self._own, self._everyones = own.numpy(), everyones.numpy()[:, 0]
        self._is_broken = False

    def exchange(self, digest: int, patience: float | None = None) -> list[int] | None:
        if self._is_broken:
            raise Absence("its peers in an earlier call, which did not end. Start the job again")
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
                    raise Absence("a peer, which exited or failed. Look for an error there") from error
                peers = [rank for i, rank in enumerate(self.ranks) if i != self.place]
                self._give_up_if_in_vain(peers, min(time.monotonic() - began, limit), patience)
        self.turn += 1
        digests: list[int] = self._everyones.tolist()
        return None if digests.count(digest) == len(digests) else digests


class StoreBoard(DigestExchange):
    """The last resort, since every job has a store."""

    def exchange(self, digest: int, patience: float | None = None) -> list[int] | None:
        keys = [f"digest/{self.turn + 1}/{place}" for place in range(len(self.ranks))]
        self.store.set(keys[self.place], str(digest))
        began, next_look = time.monotonic(), _SLICE
        try:
            while not self.store.check(keys):
                time.sleep(min((waited := time.monotonic() - began) / 32, _LONGEST_SLEEP))
                if waited > next_look:
                    next_look += _SLICE
                    missing = [
                        rank
                        for rank, key in zip(self.ranks, keys, strict=True)
                        if not self.store.check([key])
                    ]
                    self._give_up_if_in_vain(missing, waited, patience)
        except BaseException:
            self.store.delete_key(keys[self.place])  # the call is not made, so no latecomer may go on with it
            raise
        digests = list(map(int, self.store.multi_get(keys)))
        self.store.delete_key(f"digest/{self.turn}/{self.place}")  # all have read the last turn's
        self.turn += 1
        return None if digests.count(digest) == len(digests) else digests


def _late(who: str, limit: float) -> Absence:
    return Absence(f"{who} past the process group's timeout of {limit:g} s")
