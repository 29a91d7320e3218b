"""Settles a call in which the ranks' graphs differ only in which sizes are dynamic.

One rank may recompile alone. Its static graph and its peers' dynamic one mostly send the same bytes, but not
always: a dynamic length is padded to two rows a rank, and priced as a long one. When the ranks find that they
would send different things, each that has a dynamic graph compiles it for the sizes of this call, and they
compare once more.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpcompile.compat.static import float_in
from tpcompile.errors import ShardingError

Run = Callable[..., Any]

MOST_KEPT = 8
# Every rank of the mesh gets the same verdict, and these only if they agree on the inputs and the modes.
_OF_THE_PLAN = tuple(f"The ranks disagree on the {x}:" for x in ("collectives", "operations", "transports"))


def specializing(run: Run, traced: Sequence[Any], compile_static: Callable[[Sequence[Any]], Run]) -> Run:
    """`run` was traced with the values `traced`. It and the static graphs check before they do anything."""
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
            static[sizes] = compile_static(args)
        return static[sizes]

    def call(*args: Any) -> Any:
        try:
            return (static.get(sizes_of(args), run) if static else run)(*args)
        except ShardingError as error:
            if not str(error).startswith(_OF_THE_PLAN):
                raise
        return (static_graph(args) if positions or floats else run)(*args)

    return call


def _is_dynamic(x: Any) -> bool:
    return any(isinstance(n, torch.SymInt) for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
