"""A list scheduler for one stream of compute and its links. It knows tasks, and nothing of graphs."""

import heapq
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tpcompile.errors import CompilerError

from ..cost.ops import Task

# Estimates are rough, so a collective counts as finished only after this share more than its estimated time.
MARGIN = 0.1
# A Transformer block has about this many collectives in a half, and keeps about this many tensors of the size
# of its largest one.
BLOCK_COLLECTIVES, BLOCK_TENSORS = 4, 16


class Limits(NamedTuple):
    delay: int  # the number of collectives by which work may be put off
    memory: float  # the bytes by which the peak may exceed that of the given order


def limits_of(tasks: Sequence[Task], parts: int) -> Limits:
    """Work is put off by a block at most, and holds no more than a block's tensors meanwhile."""
    largest = max((task.buffer for task in tasks), default=0.0)
    return Limits(delay=BLOCK_COLLECTIVES * parts, memory=BLOCK_TENSORS * parts * largest)


def arrange(
    tasks: Sequence[Task], collectives: Sequence[int], limits: Limits | None
) -> tuple[list[int], float]:
    """Orders the tasks so that `collectives` start in turn, each as early as it can. Also gives the seconds.

    While the next one waits for an earlier one, other work runs, the soonest needed first. Where that would
    take too much memory, the given order takes over. Without `limits`, each wait follows its start.

    A linear layer's backward may come as `weight gradient, input gradient, start, wait`. It becomes
    `input gradient, start, weight gradient, wait`, since only the input gradient is needed for the start.
    """
    run = _Run(tasks, collectives, limits)
    while len(run.order) < len(tasks):
        run.place(run.choose())
    return run.order, run.now


def play(tasks: Sequence[Task]) -> list[tuple[float, float, float | None]]:
    """In the given order: when each task takes and leaves the stream, and when a collective arrives."""
    run = _Run(tasks, [number for number, task in enumerate(tasks) if task.link is not None], None)
    times = []
    for number in range(len(tasks)):
        began = run.now
        run.place(number)
        times.append((began, run.now, run.arrivals.get(number)))
    return times


def peak_memory(tasks: Sequence[Task], order: Sequence[int]) -> float:
    memory = _Memory(tasks)
    return max(map(memory.run, order), default=0.0)


class _Memory:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.live, self.readers = tasks, 0.0, [0] * len(tasks)
        for task in tasks:
            for owner in task.reads:
                self.readers[owner] += 1

    def run(self, number: int) -> float:
        """Returns the bytes in use during the task."""
        task = self.tasks[number]
        self.live = during = self.live + task.allocates
        for owner in task.reads:
            self.readers[owner] -= 1
            if not self.readers[owner]:
                self.live -= self.tasks[owner].allocates
        return during


class _Run:
    def __init__(self, tasks: Sequence[Task], collectives: Sequence[int], limits: Limits | None) -> None:
        self.tasks, self.overlaps, self.memory = tasks, limits is not None, _Memory(tasks)
        self.needs = [set(task.needs) for task in tasks]
        for earlier, later in itertools.pairwise(collectives):
            self.needs[later].add(earlier)
        self.users: list[list[int]] = [[] for _ in tasks]
        for number, needs in enumerate(self.needs):
            for need in needs:
                self.users[need].append(number)
        self.turns = {number: turn for turn, number in enumerate(collectives)}  # each one's place in order
        self.deadlines = self._deadlines(limits.delay if limits else 0)
        self.ceiling = peak_memory(tasks, range(len(tasks))) + limits.memory if limits else 0.0
        self.missing = [len(needs) for needs in self.needs]
        self.last_wait = [-1] * len(tasks)  # the turn of the latest collective whose result each task needs
        self.now, self.order, self.placed = 0.0, list[int](), set[int]()
        self.link_free: dict[Hashable, float] = {}
        self.arrivals: dict[int, float] = {}
        # Heaps of the tasks whose needs are placed.
        self.ready: list[tuple[int, int, int]] = []  # those that can run now, by deadline
        self.in_flight: list[tuple[float, int]] = []  # the waits, by when they will be over
        self.oldest: list[tuple[int]] = []  # all of them, in the given order
        for number, needs in enumerate(self.needs):
            if not needs:
                self._release(number)

    def _deadlines(self, delay: int) -> list[int]:
        """The turn of the collective before which each task has to run."""
        started = itertools.accumulate(number in self.turns for number in range(len(self.tasks)))
        deadlines = [-1 if task.is_urgent else n + delay for task, n in zip(self.tasks, started, strict=True)]
        seen = set()
        for goal, turn in self.turns.items():
            stack = [goal]
            while stack:
                if (number := stack.pop()) not in seen:
                    seen.add(number)
                    deadlines[number] = min(deadlines[number], turn)
                    stack += self.needs[number]
        return deadlines

    def _release(self, number: int) -> None:
        heapq.heappush(self.oldest, (number,))
        if (start := self.tasks[number].waits_for) is None:
            self._make_ready(number)
        else:
            self.last_wait[number] = self.turns[start]
            margin = self.tasks[start].seconds + MARGIN * self.tasks[start].link_seconds
            heapq.heappush(self.in_flight, (self.arrivals[start] + margin, number))

    def _make_ready(self, number: int) -> None:
        heapq.heappush(self.ready, (self.deadlines[number], self.last_wait[number], number))

    def _first(self, heap: list[Any]) -> int | None:
        while heap and heap[0][-1] in self.placed:
            heapq.heappop(heap)
        return heap[0][-1] if heap else None

    def choose(self) -> int:
        if (oldest := self._first(self.oldest)) is None:
            raise CompilerError("The planned order of the collectives contradicts the graph.")
        if not self.overlaps:
            wait = self._first(self.in_flight)
            return oldest if wait is None else wait
        while self._first(self.in_flight) is not None and (
            self.in_flight[0][0] <= self.now or self._first(self.ready) is None
        ):
            self._make_ready(heapq.heappop(self.in_flight)[1])
        best = self._first(self.ready)
        assert best is not None
        size = self.tasks[best].allocates
        return oldest if size and self.memory.live + size > self.ceiling else best

    def place(self, number: int) -> None:
        task = self.tasks[number]
        if task.waits_for is not None:
            self.now = max(self.now, self.arrivals[task.waits_for])
        elif number in self.turns:
            begins = max(self.now, self.link_free.get(task.link, 0.0))
            self.arrivals[number] = self.link_free[task.link] = begins + task.link_seconds
        self.now += task.seconds
        self.memory.run(number)
        self.order.append(number)
        self.placed.add(number)
        for user in self.users[number]:
            self.last_wait[user] = max(self.last_wait[user], self.last_wait[number])
            self.missing[user] -= 1
            if not self.missing[user]:
                self._release(user)
