"""The report's collectives are derived from the plan."""

from tpcompile.api.report import Collective
from tpcompile.compiler.ir.plan import CollectivePlan, PlannedCollective
from tpcompile.layout import Axis

TP, DP = Axis("tp", 4), Axis("dp", 2)


def planned(number, axis, **decisions):
    return PlannedCollective(
        number, "all_reduce", "forward", axis, axis.name, 64, "model.py:3", "why", 1, **decisions
    )


FOREIGN = Collective("broadcast", "forward", 4, "dp", "model.py:9", "the model calls it")
PLAN = CollectivePlan(
    [
        planned(0, TP, loss_gathers=(32, 16)),
        planned(1, TP, carrier="kernels"),
        planned(2, DP, is_native=True),
        planned(3, DP, is_widened=True),
    ],
    [FOREIGN],
)


def test_the_report_shows_each_decision_and_keeps_the_numbers():
    assert [(each.kind, each.bytes, each.transport) for each in PLAN.reported()] == [
        ("all_reduce", 64, "process_group"),
        ("all_reduce", 64, "peer"),
        ("all_reduce", 64, "peer"),
        ("all_reduce", 128, "process_group"),
        ("all_gather", 32, "process_group"),
        ("all_gather", 16, "process_group"),
        ("broadcast", 4, "process_group"),
    ]


def test_the_ranks_of_a_group_compare_only_its_choices():
    assert PLAN.protocols("tp") == {0: "preceded by the gathers of a loss", 1: "carried by kernels"}
    assert PLAN.protocols("dp") == {}
    assert (PLAN.uses_kernels(TP), PLAN.uses_kernels(DP), PLAN.uses_kernels()) == (True, False, True)
