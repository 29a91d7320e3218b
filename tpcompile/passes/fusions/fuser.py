"""What all fusions share: whether to use a kernel, putting it in, and reporting either way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...report import Kernel, Note
from ...source import source_line
from ...torch_internals import select_decomp_table
from ..program import Program, has_data_dependent_size, phase_of, provenance, value_of
from ..recorder import Recorder, laid_out_like


class Fuser:
    def __init__(self, program: Program, has_triton: bool) -> None:
        self.graph, self.report, self._has_triton = program.graph, program.report, has_triton
        self._is_forced = program.options.kernels == "triton"
        self._recorder = Recorder(program.graph, program.fake_mode, select_decomp_table())

    def find(self, *targets: Any) -> list[fx.Node]:
        return sorted(
            node for target in targets for node in self.graph.find_nodes(op="call_function", target=target)
        )

    def accepts(self, name: str, node: fx.Node, operand: fx.Node, declines: Callable[[], str | None]) -> bool:
        """`declines` gives the reason against this call. It may import the kernels."""
        value = value_of(operand)
        if not self._is_forced and value.device.type == "cpu":
            return False
        if not self._has_triton:
            reason: str | None = "Triton is not installed"
        elif has_data_dependent_size(value):
            reason = "a size depends on data"
        else:
            reason = declines()
        if reason is None and not self._is_forced:
            reason = "it has not been timed against PyTorch's ops on this GPU; kernels='triton' uses it"
        if reason is not None:
            self.report.declined.append(Note(name, reason, source_line(node)))
        return reason is None

    def insert(
        self,
        name: str,
        anchor: fx.Node,
        kernel: Callable[..., Any],
        operands: Sequence[Any],
        replaces: Sequence[fx.Node | None],
    ) -> list[fx.Node]:
        """Calls `kernel` just before `anchor`. From there on its results stand in for `replaces`."""

        def emit(*values: Any) -> list[torch.Tensor]:
            pairs = zip(kernel(*values), replaces, strict=True)
            return [new if old is None else _shaped_like(new, value_of(old)) for new, old in pairs]

        with self.graph.inserting_before(anchor):
            results = self._recorder.call(emit, *operands, meta=provenance(anchor))
        for new, old in zip(results, replaces, strict=True):
            if old is not None:
                old.replace_all_uses_with(new, lambda user: user >= anchor)
        self.report.kernels.append(Kernel(name, phase_of(anchor), source_line(anchor)))
        return results


def _shaped_like(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return laid_out_like(new if new.ndim == old.ndim else new.view(old.shape), old)
