"""What compiling a graph finds out, beside its code."""

from dataclasses import dataclass, field

from tpcompile.api.report import Kernel, Note, Report

from .plan import CollectivePlan


@dataclass
class CompileResult:
    plan: CollectivePlan = field(default_factory=CollectivePlan)
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Note] = field(default_factory=list)
    declined: list[Note] = field(default_factory=list)
    stage_seconds: dict[str, float] = field(default_factory=dict)

    def report(self) -> Report:
        lists = self.plan.reported(), [*self.kernels], [*self.fallbacks], [*self.declined]
        return Report(*lists, dict(self.stage_seconds))
