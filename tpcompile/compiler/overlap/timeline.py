"""A list scheduler for one stream of compute and its links. It knows tasks, and nothing of graphs."""

import heapq
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpcompile.errors import CompilerError

# A wait is trusted to be over this share of its collective's duration after the estimate.
PATIENCE = 0.1


@dataclass
class Task:
    needs: list[int]
    seconds: float = 0.0  # on the stream of compute
    link: Hashable = None
    link_seconds: float = 0.0
    waits_for: int | None = None
    allocates: float = 0.0
    reads: list[int] = field(default_factory=list)  # the tasks whose memory this one keeps alive
    is_urgent: bool = False


class Limits(NamedTuple):
    delay: int  # the number of collectives by which work may be put off
    memory: float  # the bytes by which the peak may exceed that of the given order


class Forecast(NamedTuple):
    """In seconds: from start to end, of compute alone, and of collectives alone."""

    total: float = 0.0
    compute: float = 0.0
    communication: float = 0.0

    def then(self, other: "Forecast") -> "Forecast":
        return Forecast(*(a + b for a, b in zip(self, other, strict=True)))


def arrange(
    tasks: Sequence[Task], collectives: Sequence[int], limits: Limits | None
) -> tuple[list[int], Forecast]:
    """Orders the tasks so that `collectives` start in turn, each as early as it can.

    While the next one is held up by a wait, other work runs, the most pressing first. Where that would
    take too much memory, the given order takes over. Without `limits`, each wait follows its start.
    """
    run = _Run(tasks, collectives, limits)
    while len(run.order) < len(tasks):
        run.place(run.choose())
    return run.order, Forecast(
        run.now,
        sum(task.seconds for task in tasks if task.link is None),
        sum(task.link_seconds for task in tasks),
    )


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
        self.turns = {number: turn for turn, number in enumerate(collectives)}
        self.deadlines = self._deadlines(limits.delay if limits else 0)
        self.ceiling = peak_memory(tasks, range(len(tasks))) + limits.memory if limits else 0.0
        self.missing = [len(needs) for needs in self.needs]
        self.last_wait = [-1] * len(tasks)  # the turn of the latest collective whose result each task needs
        self.now, self.order, self.placed = 0.0, list[int](), set[int]()
        self.link_free: dict[Hashable, float] = {}
        self.arrivals: dict[int, float] = {}
        # Heaps of the tasks whose needs are placed. The last holds them all.
        self.pressing: list[tuple[int, int, int]] = []
        self.in_flight: list[tuple[float, int]] = []
        self.oldest: list[tuple[int]] = []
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
            self._offer(number)
        else:
            self.last_wait[number] = self.turns[start]
            margin = self.tasks[start].seconds + PATIENCE * self.tasks[start].link_seconds
            heapq.heappush(self.in_flight, (self.arrivals[start] + margin, number))

    def _offer(self, number: int) -> None:
        heapq.heappush(self.pressing, (self.deadlines[number], self.last_wait[number], number))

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
            self.in_flight[0][0] <= self.now or self._first(self.pressing) is None
        ):
            self._offer(heapq.heappop(self.in_flight)[1])
        best = self._first(self.pressing)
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
