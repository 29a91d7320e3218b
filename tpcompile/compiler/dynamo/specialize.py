"""Resolves a call in which the ranks' graphs differ only in which sizes are dynamic.

One rank may recompile alone. Its static graph and its peers' dynamic one mostly send the same bytes, but not
always: a dynamic length is padded to two rows a rank, and priced as a long one. When the ranks find that they
would send different things, each that has a dynamic graph compiles it for the sizes of this call, and they
compare once more.
"""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tpcompile.compat import with_local_tensors
from tpcompile.compat.sizes import at_fixed_sizes, float_in
from tpcompile.runtime.consistency.compare import announce_failure
from tpcompile.runtime.consistency.facts import RankMismatch

from ..ir.dynamo_graph import example_of
from .compilation import Compilation, Run
from .consistency.failures import groups_that_may_wait
from .graph_inputs import awaited

MOST_KEPT = 8
# Every rank of the mesh gets the same verdict, and these only if they agree on the inputs and the modes.
_OF_THE_PLAN = ("the collectives", "the operations", "the transports")


def specialize(compilation: Compilation, run: Run) -> Run:
    """`run` and the static graphs compare the ranks before they do anything, so a call can be repeated."""
    traced = [example_of(node) for node in compilation.module.graph.find_nodes(op="placeholder")]
    positions = [i for i, x in enumerate(traced) if _is_dynamic(x)]
    floats = [i for i, x in enumerate(traced) if float_in(x) is not None]
    static: dict[tuple[Any, ...], Run] = {}

    def sizes_of(args: Sequence[Any]) -> tuple[Any, ...]:
        return *(getattr(args[i], "shape", args[i]) for i in positions), *(args[i].item() for i in floats)

    def static_graph(args: Sequence[Any]) -> Run:
        if (sizes := sizes_of(args)) not in static:
            if len(static) == MOST_KEPT:
                del static[next(iter(static))]
                warnings.warn(
                    "The ranks have different dynamic dimensions, so they compile again for each new size. "
                    "Call mark_dynamic and torch.compiler.reset() alike on every rank.",
                    stacklevel=1,
                )
            static[sizes] = _compile_static(compilation, args)
        return static[sizes]

    def call(*args: Any) -> Any:
        try:
            return (static.get(sizes_of(args), run) if static else run)(*args)
        except RankMismatch as error:
            if error.topic not in _OF_THE_PLAN:
                raise
        return (static_graph(args) if positions or floats else run)(*args)

    return call


def _compile_static(compilation: Compilation, arguments: Sequence[Any]) -> Run:
    module, call = compilation.module, compilation.call
    inputs = awaited(with_local_tensors(arguments, call.unwrapped_inputs), call.awaited_inputs)
    try:
        with at_fixed_sizes(module, inputs) as (graph, examples):
            static = replace(compilation, module=graph, inputs=examples, checks=copy.copy(compilation.checks))
            return compilation.recompile(replace(static, report_key=object()), specialize)
    except Exception as error:
        announce_failure(groups_that_may_wait(module), "compile for these sizes alone", error)
        raise


def _is_dynamic(x: Any) -> bool:
    return any(isinstance(n, torch.SymInt) for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
