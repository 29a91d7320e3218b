"""The text that `verify` prints: what was compared, and the first difference."""

import linecache
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx

from tpcompile.api.report import Report
from tpcompile.compat import OpOverload
from tpcompile.compiler.ir.node import info, move_of
from tpcompile.compiler.ir.ops import move
from tpcompile.compiler.ir.program import arg, is_tensor, value_of
from tpcompile.compiler.ir.source import module_of, source_line

from ..recording import type_of
from ..text import counted, table
from .ops import Difference, Findings
from .reference import computes_nothing, is_given, maker_of
from .results import Comparison
from .rounding import Mismatch

_MAX_LISTED = 5


class Conclusion(NamedTuple):
    agrees: bool
    text: str


def conclude(
    findings: Findings,
    reports: list[Report],
    comparison: Comparison,
    options: Mapping[str, Any],
    without_dropout: bool,
) -> Conclusion:
    by_inductor = options.get("codegen") == "inductor"
    faults = list(_faults(findings, comparison, by_inductor))
    lines = [
        *_compared_ops(findings, reports),
        *_compared_results(comparison, by_inductor, without_dropout),
        *(f"Not checked: {what}" for what in _left_out(findings, comparison, options)),
        "",
        *(faults or ["No difference beyond rounding."]),
    ]
    return Conclusion(not faults, "\n".join(lines))


def _faults(findings: Findings, comparison: Comparison, by_inductor: bool) -> Iterator[str]:
    if findings.differences:
        yield from _first(findings.differences[0])
        yield from _others(findings.differences[1:])
    elif comparison.mismatches:
        yield from _only_at_the_end(comparison, by_inductor)
    elif comparison.undefined:
        yield f"The unsharded model gives NaN in {_listed(comparison.undefined)}, so this proves nothing."
    elif not findings.values:
        yield "No op was compiled. Check that forward runs some, and that TORCHDYNAMO_DISABLE is not set."


def _left_out(findings: Findings, comparison: Comparison, options: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{op}, which fails on full tensors ({why})" for op, why in findings.unchecked.items())
    if comparison.is_random:
        yield "the results against the unsharded model, which draws random numbers even in eval()"
    if not findings.kernels and options.get("kernels", "auto") == "auto":
        yield "the kernels, since none ran. --kernels triton runs them, also on a CPU"
    if options.get("codegen") != "inductor":
        yield "Inductor's code. --codegen inductor adds a run of it"


def _compared_ops(findings: Findings, reports: list[Report]) -> Iterator[str]:
    values = " and ".join(f"{count:,} in {phase}" for phase, count in findings.values.items()) or "none"
    yield f"Values compared with the same op on full tensors: {values}"
    if len(reports) > 1:
        yield f"  graphs       {len(reports)} calls; the code between them is covered by the next check only"
    collectives = Counter(each.kind for report in reports for each in report.collectives)
    yield f"  collectives  {', '.join(f'{n} {kind}' for kind, n in collectives.items()) or 'none'}"
    if findings.kernels:
        yield f"  kernels      {', '.join(sorted(findings.kernels))}"


def _compared_results(comparison: Comparison, by_inductor: bool, without_dropout: bool) -> Iterator[str]:
    if comparison.is_random:
        return
    gradients = sum(name.startswith("the gradient") for name in comparison.errors)
    counts = f"{counted(len(comparison.errors) - gradients, 'output')} and {counted(gradients, 'gradient')}"
    how = ", from Inductor's code" * by_inductor + ", without dropout" * without_dropout
    yield f"Results compared with the unsharded model: {counts}{how}"
    # The median, since a gradient that should be zero, such as the key bias's, has a huge relative error.
    if errors := sorted(comparison.errors.values()):
        median, wrong = errors[len(errors) // 2], len(comparison.mismatches) or "none"
        yield f"  error        {median:.1e} of the norm in the median, and {wrong} beyond rounding"


def _first(difference: Difference) -> Iterator[str]:
    group, op = difference.group, _blamed(difference)
    result, source = group.ops[-1], source_line(op)
    file, _, line = source.rpartition(":")
    code = linecache.getline(file, int(line)).strip() if file else ""
    computed = Counter(_name(each) for each in group.ops if is_tensor(each) and not computes_nothing(each))
    rows = [
        ("source", source),
        ("", code),
        ("module", module_of(op)),
        ("covers", _listed(computed, 12) if difference.kernels or len(computed) > 1 else ""),
        *(("operand", _described(x)) for x in group.inputs if is_tensor(x)),
        ("result", _described(result)),
        ("where", _ranks(difference.ranks, result)),
        *_sizes(difference.mismatch),
    ]
    yield f"First difference: {_title(difference)}"
    yield from table([row for row in rows if row[1]])
    if difference.kernels:
        yield "If --kernels torch shows no difference, the kernel or its fusion is at fault, not a rule."


def _others(differences: list[Difference]) -> Iterator[str]:
    places = Counter(f"{_title(each)}, at {source_line(_blamed(each))}" for each in differences)
    if places:
        yield "Later differences:"
    yield from (f"  {count} x {place}" for place, count in list(places.items())[:_MAX_LISTED])
    if len(places) > _MAX_LISTED:
        yield f"  and {len(places) - _MAX_LISTED} more"


def _only_at_the_end(comparison: Comparison, by_inductor: bool) -> Iterator[str]:
    (name, mismatch), *others = comparison.mismatches.items()
    yield f"First difference: {name}, against the unsharded model"
    rows = [("type", mismatch)] if isinstance(mismatch, str) else _sizes(mismatch)
    yield from table(rows + [("also", _listed(name for name, _ in others))] * bool(others))
    yield (
        "Each op agrees with the traced graph. So look at tracing, code that is not compiled"
        + (", or Inductor's code." if by_inductor else ", or the rewrites before sharding.")
    )


def _blamed(difference: Difference) -> fx.Node:
    """The last op that computes anything, since views of a kernel's result may follow it."""
    ops = [maker_of(op) for op in reversed(difference.group.ops)]
    return next((op for op in ops if not computes_nothing(op)), ops[0])


def _title(difference: Difference) -> str:
    op = _blamed(difference)
    what = f"the kernel {' or '.join(difference.kernels)}" if difference.kernels else _name(op)
    if is_given(op):
        what = f"{what} is not the same on all ranks"
    return f"{what}, in {difference.phase}"


def _name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "an input"
    if node.target is move:
        step = move_of(node).step
        return f"{step.kind} over {step.axis.name}" if step.axis else step.kind
    if node.target is operator.getitem:
        return _name(arg(node, 0))
    return str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")


def _described(node: fx.Node) -> str:
    return f"{type_of(value_of(node))}  [{info(node).layout or 'replicated'}]"


def _ranks(ranks: list[int], result: fx.Node) -> str:
    text = f"rank{'s' * (len(ranks) > 1)} {_listed(map(str, ranks), 8)}"
    layout = info(result).layout
    return f"in the partial {layout.reduction} on {text}" if layout and layout.partial else f"on {text}"


def _sizes(mismatch: Mismatch) -> list[tuple[str, str]]:
    explained = f", where rounding explains {mismatch.rounding:.1e}" if mismatch.rounding else ""
    elements = f"{int(mismatch.wrong.sum()):,} of {mismatch.wrong.numel():,} are wrong"
    worst = f"{list(mismatch.worst) or 'it'} is {mismatch.got:.6g}, and should be {mismatch.wanted:.6g}"
    return [("error", f"{mismatch.error:.1e} of the norm{explained}"), ("elements", f"{elements}; {worst}")]


def _listed(names: Iterable[str], most: int = _MAX_LISTED) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
