"""Warns when a graph gathers a large output beside a loss, usually the logits, and nothing reads it."""

import warnings
import weakref
from typing import Any

import torch

from tpcompile.compat import skip_code, tree_leaves, without_subclass_overrides
from tpcompile.compat.provenance import graph_break_of

from ..ir.dynamo_graph import example_of, outputs_of
from .compilation import Compilation, Run

LARGE_BYTES = 4 << 20
_warned: set[str] = set()  # the sources, so that a recompile does not repeat it


class Unread(torch.Tensor):
    """The class of an output in a graph's first call, until anything is done with it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _note_reads(args, kwargs)
        with without_subclass_overrides():
            return func(*args, **(kwargs or {}))

    skip_code(__torch_function__.__func__.__code__)  # type: ignore[attr-defined]


@torch.compiler.disable
def _note_reads(*arguments: Any) -> None:
    for x in tree_leaves(arguments):
        if isinstance(x, Unread):
            vars(x).pop("warning").detach()
            x.__class__ = torch.Tensor  # type: ignore[assignment]


def watch_unread_outputs(compilation: Compilation, run: Run) -> Run:
    module, gathered = compilation.module, compilation.result.gathered_outputs
    values = list(map(example_of, outputs_of(module)))
    has_loss = any(isinstance(x, torch.Tensor) and x.ndim == 0 and x.is_floating_point() for x in values)
    large = ((i, size, source) for i, (size, source) in gathered.items() if size >= LARGE_BYTES)
    watched = {i: (size, source) for i, size, source in large if source not in _warned}
    # After a graph break, the outputs are the function's own variables.
    if not watched or not has_loss or graph_break_of(module):
        return run

    def watching(*args: Any) -> Any:
        results = run(*args)
        while watched:
            number, facts = watched.popitem()
            if type(x := results[number]) is torch.Tensor:
                vars(x)["warning"], x.__class__ = weakref.finalize(x, _warn, *facts), Unread
        return results

    return watching


def _warn(size: int, source: str) -> None:
    if source not in _warned:
        _warned.add(source)
        warnings.warn(
            f"Each call gathers {size / 2**20:,.0f} MiB for an output that the first call's caller never "
            f"read ({source}). Compile a function that returns only what you need, such as "
            "torch.compile(lambda **batch: model(**batch).loss, backend='tpcompile').",
            stacklevel=1,
        )
