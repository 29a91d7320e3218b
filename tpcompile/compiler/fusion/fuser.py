"""What all fusions share: whether to use a kernel, putting it in, and reporting either way."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import fx

from tpcompile.api.report import Kernel, Note
from tpcompile.compat import aten, process_group_named
from tpcompile.runtime.context import group_context
from tpcompile.runtime.mesh import lacks_its_group
from tpcompile.runtime.votes import unanimous
from tpcompile_kernels.runtime.table import bucket
from tpcompile_kernels.tuning import Tuner, Verdict
from tpcompile_kernels.workload import Workload

from ..ir.node import collective_of, info, replace_node, set_info
from ..ir.program import Program, arg, has_data_dependent_size, is_wait, mutates, nodes_in, phase_of, value_of
from ..ir.recorder import Recorder, laid_out_like, same_place, traced_size
from ..ir.result import CompileResult
from ..ir.source import source_line
from .matching import FusionDeclined, is_forward, same_sizes
from .shared_tuning import shared_name, tuner_for

Shared = TypeVar("Shared")


class Fuser:
    """`upcoming` lists the workloads that the fusions will ask about, for the ranks to share out."""

    def __init__(
        self, program: Program, graph: fx.Graph, upcoming: Callable[[], Iterable[Workload]] = tuple
    ) -> None:
        self.program, self.graph, self.result, self._upcoming = program, graph, program.result, upcoming
        self._is_forced = program.options.kernels == "triton"
        self._recorder = Recorder(graph, program.fake_mode)
        self._writes = [node for node in graph.nodes if mutates(node)]
        self._shared: dict[Hashable, Any] = {}
        self._tuners: dict[torch.device, Tuner] = {}
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def find(self, *targets: Any) -> list[fx.Node]:
        """In forward, and in order."""
        found = (node for op in targets for node in self.graph.find_nodes(op="call_function", target=op))
        return sorted(filter(is_forward, found))

    @contextlib.contextmanager
    def attempt(self, name: str, node: fx.Node) -> Iterator[None]:
        """Reports a `FusionDeclined` as the reason why `name` was not fused, and goes on."""
        try:
            yield
        except FusionDeclined as reason:
            self.result.declined.append(Note(name, str(reason), source_line(node)))

    def require(self, x: fx.Node, declines: str | None, kind: type[Workload], **fields: Any) -> None:
        """Raises unless the kernel takes this call and, if there is a choice, is known to be quick enough."""
        value = value_of(x)
        if has_data_dependent_size(value):
            raise FusionDeclined("a size depends on data")
        if declines:
            raise FusionDeclined(declines)
        if not self._is_forced:
            sizes: Any = {
                key: traced_size(n) if isinstance(n, torch.SymInt) else n for key, n in fields.items()
            }
            workload = kind(dtype=str(value.dtype).removeprefix("torch."), **sizes)
            if not (verdict := self.verdict(value.device, workload)).use:
                raise FusionDeclined(verdict.reason)

    def verdict(self, device: torch.device, workload: Workload) -> Verdict:
        if device not in self._tuners:
            tuner = tuner_for(device, self.program, self._upcoming)
            self._tuners[device] = self._cleanup.enter_context(tuner)
        return self._tuners[device].verdict(workload)

    def all_vote(self, start: fx.Node, vote: bool) -> bool:
        """Whether all ranks of `start` vote yes. A fusion that adds collectives needs them all."""
        planned = collective_of(start)
        group = process_group_named(planned.group)
        if dist.get_backend(group) == "fake":
            return vote
        if lacks_its_group(self.program.mesh.axes[planned.axis]):
            return False
        site, size = f"{self._name}, collective {planned.number}", traced_size(value_of(start).numel())
        # A rank that compiles alone does what its peers' dynamic graph is likely to do.
        earlier = group_context(planned.group).votes
        earlier[site] = unanimous(group, f"{site}, {bucket(size)} elements", vote, earlier.get(site, False))
        return earlier[site] and vote

    @functools.cached_property
    def _name(self) -> str:
        return shared_name(self.program)

    def emit(self, before: fx.Node, function: Callable[..., Any], *operands: Any) -> Any:
        """Records `function` of `operands` just before `before`."""
        return self._recorder.insert(before, function, *operands)

    def share(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """What several layers need, such as RoPE's tables, is computed for the first."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def bring_before(self, anchor: fx.Node, operands: Any, replaced: Iterable[fx.Node | None] = ()) -> None:
        """Moves what computes `operands` above `anchor`, unless that reorders collectives or writes."""
        late: set[fx.Node] = set()
        stack = nodes_in(operands)
        while stack:
            if (node := stack.pop()) >= anchor and node not in late:
                late.add(node)
                stack += node.all_input_nodes
        if anchor in late or not late.isdisjoint(replaced):
            raise FusionDeclined("one of its inputs is computed from one of its results")
        # A gather of weights needs nothing, and the scheduler puts it in its turn.
        if any(is_wait(node) and not _gathers_weights(arg(node, 0)) for node in late):
            raise FusionDeclined("a collective lies between its parts")
        if late and any(anchor < write <= max(late) for write in self._writes):
            raise FusionDeclined("a write in place lies between its parts")
        for node in sorted(late):
            anchor.prepend(node)

    def insert(
        self,
        name: str,
        kernel: Callable[..., Sequence[torch.Tensor]],
        operands: Sequence[Any],
        replaces: Sequence[fx.Node | None],
        before: fx.Node | None = None,
    ) -> list[fx.Node]:
        """`replace`, for one of our kernels, which is reported."""
        anchor = min(node for node in (*replaces, before) if node is not None)
        entry = Kernel(name, phase_of(anchor), source_line(anchor))
        results = self.replace(kernel, operands, replaces, before, entry)
        self.result.kernels.append(entry)
        return results

    def replace(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        operands: Sequence[Any],
        replaces: Sequence[fx.Node | None],
        before: fx.Node | None = None,
        kernel: Kernel | None = None,
    ) -> list[fx.Node]:
        """Calls `function` where the first of `replaces` was, and lets its results stand in for them."""
        anchor = min(node for node in (*replaces, before) if node is not None)
        self.bring_before(anchor, operands, replaces)
        results = self.emit(anchor, lambda *values: list(function(*values)), *operands)
        for node in self._recorder.created if kernel else ():
            set_info(node, kernel=kernel)
        for new, old in zip(results, replaces, strict=True):
            if old is not None:
                self.substitute(old, new)
        return results

    def withdraw(self, node: fx.Node) -> None:
        """Removes from the report a kernel whose work another kernel has taken over."""
        if (kernel := info(node).kernel) and kernel in self.result.kernels and not node.meta.get("recompute"):
            self.result.kernels.remove(kernel)

    def substitute(self, old: fx.Node, new: fx.Node, users: Iterable[fx.Node] | None = None) -> None:
        """`new` has the elements of `old`. It is copied only for users that may rely on their strides."""
        like, chosen = value_of(old), sorted(old.users if users is None else users)
        if not chosen:
            return
        first = new

        def as_old(x: torch.Tensor) -> torch.Tensor:
            return (x if same_sizes(x.shape, like.shape) else x.reshape(like.shape)).to(like.dtype)

        new = self._recorder.insert(new.next, as_old, new, like=first)
        replace_node(old, new, users=())  # its labels stay even if only views read it
        if not same_place(value_of(new), like):
            for user in [user for user in chosen if _takes_any_strides(user)]:
                chosen.remove(user)
                op: Any = user.target
                self.substitute(
                    user, self.emit(user, functools.partial(op, **user.kwargs), new, *user.args[1:])
                )
            is_output = any(user.op == "output" or user.target is aten.as_strided.default for user in chosen)
            new = self._recorder.insert(
                new.next, lambda x: laid_out_like(x, like, is_output), new, like=first
            )
        replace_node(old, new, chosen)


class DryRun(Fuser):
    """Fuses a copy of the graph as if every verdict were good, to list the `workloads`."""

    def __init__(self, program: Program) -> None:
        graph = fx.Graph(program.module)
        graph.output(graph.graph_copy(program.graph, {}))
        super().__init__(program, graph)
        self.result, self.workloads = CompileResult(kernels=[*self.result.kernels]), list[Workload]()
        for node in graph.nodes:  # so that its decisions stay out of the real plan
            if planned := info(node).collective:
                set_info(node, collective=copy.copy(planned))

    def verdict(self, device: torch.device, workload: Workload) -> Verdict:
        self.workloads.append(workload)
        return Verdict(True, "")

    def all_vote(self, start: fx.Node, vote: bool) -> bool:
        return vote


def _gathers_weights(start: fx.Node) -> bool:
    planned = info(start).collective
    return planned is not None and planned.is_weight and planned.kind == "all_gather"


def _takes_any_strides(user: fx.Node) -> bool:
    is_dense_copy = user.target is aten.clone.default and "memory_format" in user.kwargs
    return is_dense_copy or user.target is aten.permute.default
