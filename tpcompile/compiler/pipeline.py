"""The passes in order. The runner owns timing and dumps, so that no pass has to."""

import contextlib
import time
from collections.abc import Callable, Iterator

from torch import fx

from tpcompile.api.options import Options
from tpcompile.api.report import Phase, Report
from tpcompile.compat import FakeTensorMode, detect_fake_mode
from tpcompile.compat.cuda_graphs import NOT_CAPTURED
from tpcompile.runtime.mesh import Mesh

from .cost.machine import Machine, machine_of
from .fusion.passes import choose_carriers, fuse, fuse_collectives
from .importing.adoption.foreign import report_foreign
from .importing.adoption.groups import adopt_groups
from .importing.adoption.lift import lift
from .importing.adoption.merge import merge_reductions
from .importing.adoption.tidy import tidy
from .importing.canonicalize import canonicalize, deduplicate
from .importing.capture import capture
from .importing.randomness import is_random, share_randomness
from .ir.plan import AssumedPeerAccess
from .ir.program import DTensorInfo, Program, is_foreign_collective, value_of
from .ir.result import CompileResult
from .ir.schedule import CollectiveSchedule, schedule_of
from .lowering.bucket import bucket
from .lowering.direct_calls import shorten_op_calls
from .lowering.gathered_outputs import find_gathered_outputs
from .lowering.invariants import verify_half, verify_layouts
from .lowering.localize import localize
from .lowering.overwrites import keep_old_values
from .lowering.replicas import equalize_replicas
from .lowering.reshard import insert_moves
from .lowering.transport import assumed_peer_access, choose_transport, lower_transport, protocols_of
from .lowering.unused_collectives import anchor_backward, drop_anchor
from .overlap.chunking.choice import chunk
from .overlap.cuda_graphs import can_overlap, ops_on_the_host
from .overlap.fence import fence_waits
from .overlap.order import order_collectives
from .overlap.schedule import schedule
from .overlap.timeline import Forecast
from .sharding.propagate import propagate

Pass = Callable[[Program], None]
Observer = Callable[[str, fx.Graph], None]


def reshard(program: Program) -> None:
    """One stage, since the debugger takes the graph after it for the one that has every move."""
    insert_moves(program)
    equalize_replicas(program)
    find_gathered_outputs(program)


READING: tuple[Pass, ...] = (capture, deduplicate)
# On one device's joint forward and backward graph, which `localize` then turns into this rank's.
SHARDING: tuple[Pass, ...] = (
    choose_transport,
    share_randomness,
    canonicalize,
    propagate,
    reshard,
    chunk,
    bucket,
    order_collectives,
    verify_layouts,
)
# The same for a graph that is one rank's already.
ADOPTING: tuple[Pass, ...] = (
    choose_transport,
    tidy,
    merge_reductions,
    lift,
    chunk,
    order_collectives,
    verify_layouts,
)
LOWERING: tuple[Pass, ...] = (choose_carriers, fuse, keep_old_values, anchor_backward)


class Pipeline:
    """Compiles one graph: `run_joint` before the cut into forward and backward, `run_half` after."""

    def __init__(self, options: Options, *observers: Observer) -> None:
        self.options, self.result = options, CompileResult()
        self.observers = list(observers)  # each sees the graph after every pass, one that fails included
        self.survey = DTensorInfo()
        self.outline = CollectiveSchedule()
        self.has_backward = False
        self.draws = False  # random values
        self.protocols: dict[str, dict[int, str]] = {}  # by group and number, unless just the process group's
        self.forecast = Forecast()  # the cost model's, for the halves with collectives so far

    @property
    def report(self) -> Report:
        return self.result.report()

    @property
    def mesh(self) -> Mesh:
        """The axes that the graph uses. They are known from `capture` on."""
        return self._program.mesh

    @property
    def machine(self) -> Machine:
        """What the cost model takes the ranks for. It is known from `capture` on."""
        return machine_of(self._program)

    @property
    def presumptions(self) -> list[AssumedPeerAccess]:
        return assumed_peer_access(self._program) if hasattr(self, "_program") else []

    @property
    def gathered_outputs(self) -> dict[int, tuple[int, str]]:
        """The bytes and the source of each, by its number among the outputs of Dynamo's graph."""
        return self._program.gathered_outputs if hasattr(self, "_program") else {}

    def run_joint(self, module: fx.GraphModule) -> None:
        fake_mode = detect_fake_mode([value_of(node) for node in module.graph.find_nodes(op="placeholder")])
        program = Program(module, self.options, self.result, fake_mode or FakeTensorMode(), self.survey)
        self._program = program
        for each in READING:
            self._run(program, each)
        self.draws = any(map(is_random, program.graph.nodes))
        if not program.mesh.axes and any(map(is_foreign_collective, program.graph.nodes)):
            self._run(program, adopt_groups)
        if program.mesh.axes:
            for each in ADOPTING if program.is_adopted else SHARDING:
                self._run(program, each)
            self.outline = schedule_of(program)
            self._run(program, localize)
        for each in LOWERING:
            self._run(program, each)
        self.protocols = protocols_of(program)
        module.recompile()

    def run_half(self, module: fx.GraphModule, is_backward: bool) -> None:
        phase: Phase = "backward" if is_backward else "forward"
        self.has_backward |= is_backward
        with self._stage(f"cut_{phase}", module):
            drop_anchor(module.graph)
        with self._stage(f"overlap_{phase}", module):
            overlaps = bool(self.options.overlap) and can_overlap(module.graph, self.result)
            forecast = schedule(module.graph, self.machine, overlaps)
            self.forecast = self.forecast.then(forecast)
            verify_half(module.graph, self.result.plan, phase)
            report_foreign(self._program, module.graph, phase)
        with self._stage(f"transport_{phase}", module):
            fuse_collectives(self._program, module.graph)
            lower_transport(self._program, module.graph)
            if self.options.codegen == "inductor":
                fence_waits(module.graph)
                shorten_op_calls(module.graph)
                module.meta[NOT_CAPTURED] = ops_on_the_host(module.graph, self.result)
        module.recompile()

    def _run(self, program: Program, each: Pass) -> None:
        with self._stage(each.__name__, program.module):
            each(program)

    @contextlib.contextmanager
    def _stage(self, name: str, module: fx.GraphModule) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
            self.result.stage_seconds[name] = time.perf_counter() - began
        finally:
            for observer in self.observers:
                observer(name, module.graph)
