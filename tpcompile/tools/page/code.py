"""The code that the page shows: the user's lines, our Triton kernels and Inductor's."""

import ast
import functools
import inspect
import linecache
import re
import types
from collections.abc import Iterator
from typing import Any, TypedDict

from tpcompile.compat.provenance import custom_op_body

from ..recording import Generated

CONTEXT_LINES = 6
_PACKAGE = "tpcompile_kernels"
_CALL = re.compile(r"^ *# \[Provenance debug handles\] (\S+:\d+)\n((?:(?! *#).*\n)*)", re.MULTILINE)


class Listing(TypedDict):
    title: str
    first: int  # the number of its first line
    text: str


def excerpt(source: str) -> Listing | None:
    """The lines around `file:line`, if the file can be read."""
    path, _, number = source.rpartition(":")
    if not number.isdecimal() or not 0 < int(number) <= len(lines := linecache.getlines(path)):
        return None
    first = max(1, int(number) - CONTEXT_LINES)
    return Listing(title=source, first=first, text="".join(lines[first - 1 : int(number) + CONTEXT_LINES]))


@functools.cache
def triton_kernels(op: str) -> list[Listing]:
    """The kernels that `op` can launch, if it is one of ours, found through the globals that it names."""
    namespace, _, name = op.rpartition(".")[0].partition(".")
    body = custom_op_body(f"{namespace}::{name}") if namespace == _PACKAGE else None
    return [_listing_of(kernel) for kernel in _kernels_behind(body, set())] if body else []


def _listing_of(kernel: types.FunctionType) -> Listing:
    lines, first = inspect.getsourcelines(kernel)
    return Listing(title=f"{kernel.__module__}.{kernel.__name__}", first=first, text="".join(lines))


def _kernels_behind(thing: Any, seen: set[int]) -> Iterator[types.FunctionType]:
    from triton.runtime import KernelInterface  # loaded already, since the op exists

    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, KernelInterface):
        yield thing.fn
    elif str(getattr(thing, "__module__", "")).startswith(_PACKAGE):
        for part in _parts(inspect.unwrap(thing)):
            yield from _kernels_behind(part, seen)


def _parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, type):
        yield from vars(thing).values()
    elif isinstance(thing, types.FunctionType):
        yield from (thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def inductor_kernels(generated: Generated) -> tuple[list[Listing], dict[str, int]]:
    """Inductor's kernels and library calls, and for each node the index of the first that computes it.

    Later ones that only read a node may name it among their origins too.
    """
    definitions = _definitions(generated.code)
    listings: list[Listing] = []
    numbers: dict[str, int] = {}
    firsts: dict[str, int] = {}
    # Read from the code, since `origins` mixes forward and backward, whose nodes may have the same names.
    for handle, statements in _CALL.findall(generated.code):
        name = handle.rpartition(":")[0]
        call = next((line.strip() for line in statements.splitlines() if name in line), name)
        if (text := definitions.get(name, call)) not in numbers:
            numbers[text] = len(listings)
            listings.append(Listing(title=name, first=1, text=text))
        for node in generated.origins.get(handle, ()):
            firsts.setdefault(node, numbers[text])
    return listings, firsts


def _definitions(code: str) -> dict[str, str]:
    """Inductor defines a kernel as `name = async_compile.language(..., source)`."""
    return {
        ast.unparse(statement.targets[0]): ast.literal_eval(statement.value.args[-1]).strip("\n")
        for statement in ast.parse(code).body
        if isinstance(statement, ast.Assign)
        and isinstance(statement.value, ast.Call)
        and ast.unparse(statement.value.func).startswith("async_compile.")
        and any(isinstance(last, ast.Constant) for last in statement.value.args[-1:])
    }
