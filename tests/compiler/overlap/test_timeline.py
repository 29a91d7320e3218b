"""The scheduler, on tasks with known durations."""

import pytest

from tpcompile.compiler.cost.ops import Task
from tpcompile.compiler.overlap.order import StartOrder
from tpcompile.compiler.overlap.timeline import Limits, arrange, peak_memory
from tpcompile.errors import CompilerError

ROOMY = Limits(delay=100, memory=1e9)


class Tasks(list):
    def __init__(self):
        self.starts = []

    def add(self, *needs, seconds=1.0, allocates=0.0):
        self.append(Task(list(needs), seconds, allocates=allocates, reads=list(needs)))
        return len(self) - 1

    def reduce(self, partial, seconds=1.0):
        self.starts.append(len(self))
        self.append(Task([partial], link="tp", link_seconds=seconds))
        self.append(Task([len(self) - 1], waits_for=len(self) - 1))
        return len(self) - 1


def test_two_parts_hide_all_but_the_last_collective():
    tasks = Tasks()
    parts = [tasks.add(seconds=0)] * 2
    for _ in range(5):
        parts = [tasks.reduce(partial) for partial in [tasks.add(part) for part in parts]]
    assert arrange(tasks, tasks.starts, ROOMY)[1] == 11
    order, serial = arrange(tasks, tasks.starts, None)
    assert serial == 20
    assert all(order[order.index(start) + 1] == start + 1 for start in tasks.starts)


def test_a_weight_gradient_moves_behind_the_start_of_the_input_gradients_collective():
    tasks = Tasks()
    weight, partial = tasks.add(), tasks.add()
    wait = tasks.reduce(partial)
    assert arrange(tasks, tasks.starts, ROOMY)[0] == [partial, *tasks.starts, weight, wait]


def test_a_part_goes_through_a_segment_before_the_next_part():
    order = StartOrder()
    for op, operand in [
        ("scatter", "x"),
        ("gather", "scatter"),
        ("product", "gather"),
        ("reduce", "product"),
    ]:
        for part in (1, 2):
            order.add((op, part), [(operand, part)], ends_segment=op == "product")
            if op != "product":
                order.add_start((op, part), part)
    first_segment = [("scatter", 1), ("gather", 1), ("scatter", 2), ("gather", 2)]
    assert order.starts() == [*first_segment, ("reduce", 1), ("reduce", 2)]


def test_spare_work_is_kept_for_the_waits_that_need_it():
    tasks = Tasks()
    first = tasks.add()
    for _ in range(8):
        tasks.add(first)
    tasks.reduce(tasks.add(tasks.reduce(first, seconds=1.5)), seconds=6)
    assert arrange(tasks, tasks.starts, ROOMY)[1] == 10


@pytest.mark.parametrize("room", [0, 25, 1000])
def test_work_runs_ahead_only_as_far_as_memory_allows(room):
    """As with checkpoints, every block could be recomputed during the first wait."""
    tasks = Tasks()
    gradient = tasks.add()
    for _ in range(6):
        arrived = tasks.reduce(gradient, seconds=50)
        gradient = tasks.add(arrived, tasks.add(allocates=10))
    order, _ = arrange(tasks, tasks.starts, Limits(delay=100, memory=room))
    assert peak_memory(tasks, order) == min(60, 10 + room // 10 * 10)


def test_an_impossible_order_of_collectives_is_an_error():
    tasks = Tasks()
    tasks.reduce(tasks.reduce(tasks.add()))
    with pytest.raises(CompilerError, match="contradicts"):
        arrange(tasks, tasks.starts[::-1], ROOMY)
