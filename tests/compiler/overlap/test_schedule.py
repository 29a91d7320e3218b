"""The order of each rank's graph, and the checks on it."""

import pytest
import torch
from torch import fx

from tests.support.checks import check_model, train_step
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_ranks
from tpcompile.compat import aten, collectives
from tpcompile.compiler.cost.machine import CPU_CORE, Machine, loopback
from tpcompile.compiler.ir.node import set_info
from tpcompile.compiler.ir.plan import CollectivePlan, PlannedCollective
from tpcompile.compiler.lowering.invariants import verify_half
from tpcompile.compiler.overlap.schedule import schedule
from tpcompile.errors import CompilerError
from tpcompile.layout import Axis


@pytest.mark.parametrize(
    "codegen, overlap", [("eager", True), extended("inductor", True), extended("eager", False)]
)
@on_ranks(2)
def test_weight_gradients_run_while_the_input_gradient_is_reduced(codegen, overlap):
    reference = Tower(bias=True)
    inputs = reference.inputs()
    run = check_model(reference, inputs, PLAN, {"codegen": codegen, "overlap": overlap})
    with torch.profiler.profile() as profile:
        train_step(run, inputs)
    letters = {"c10d::allreduce_": "(", "_c10d_functional::wait_tensor": ")", "aten::mm": "m"}
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    trace = "".join(letters.get(event.name, "") for event in events)
    hidden = [part.partition(")")[0].count("m") for part in trace.split("(")[1:]]
    # The MLP has three weights and attention has four.
    assert hidden == [0] * 4 + ([3, 4, 3, 4] if overlap else [0] * 4)


TP = Axis("tp", 2)
MACHINE = Machine("a test", CPU_CORE, {TP: loopback(2)})


def two_reductions(numbers, write_between=False):
    plan = CollectivePlan(
        [PlannedCollective(i, "all_reduce", "forward", TP, "group", 8, "", "", 1) for i in (0, 1)]
    )
    graph = fx.Graph()
    x = graph.placeholder("x")
    x.meta["val"] = torch.ones(2)
    before, waits = graph.call_function(aten.neg.default, (x,)), []
    for number in numbers:
        start = graph.call_function(collectives.all_reduce.default, (x, "sum", "group"))
        set_info(start, collective=plan.collectives[number])
        if write_between:
            graph.call_function(aten.copy_.default, (x, before))
        waits.append(graph.call_function(collectives.wait_tensor.default, (start,)))
    graph.output((before, *waits))
    return graph, plan


def test_the_planned_order_is_restored_and_checked():
    graph, plan = two_reductions((1, 0))
    with pytest.raises(CompilerError, match="the plan says"):
        verify_half(graph, plan, "forward")
    schedule(graph, MACHINE, overlap=True)
    verify_half(graph, plan, "forward")


def test_a_write_to_a_buffer_in_flight_is_caught():
    graph, plan = two_reductions((0, 1), write_between=True)
    with pytest.raises(CompilerError, match="writes to a buffer"):
        verify_half(graph, plan, "forward")
    schedule(graph, MACHINE, overlap=True)
    verify_half(graph, plan, "forward")
