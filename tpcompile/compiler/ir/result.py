"""What compiling a graph finds out, beside its code. It holds no tensor, graph or group, so it pickles."""

from dataclasses import dataclass, field

from tpcompile.api.report import Kernel, Note, Report

from .plan import AssumedPeerAccess, CollectivePlan, CollectiveSchedule


@dataclass
class CompileResult:
    plan: CollectivePlan = field(default_factory=CollectivePlan)
    schedule: CollectiveSchedule = field(default_factory=CollectiveSchedule)
    peer_access: list[AssumedPeerAccess] = field(default_factory=list)
    # The bytes and the source line of each output that is all-gathered, by its number in Dynamo's graph.
    gathered_outputs: dict[int, tuple[int, str]] = field(default_factory=dict)
    has_backward: bool = False
    is_random: bool = False  # it draws random values
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Note] = field(default_factory=list)
    declined: list[Note] = field(default_factory=list)
    repeated_work: list[Note] = field(default_factory=list)
    moved_weights: list[Note] = field(default_factory=list)
    stage_seconds: dict[str, float] = field(default_factory=dict)

    def report(self) -> Report:
        lists = self.plan.reported(), [*self.kernels], [*self.fallbacks], [*self.declined]
        return Report(*lists, dict(self.stage_seconds), [*self.repeated_work], [*self.moved_weights])
