"""Runs a rule sharded and unsharded, on a simulated mesh, and compares."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

import sympy
import torch

from tpcompile.compat import OpOverload, aten, aten_ops, is_only_composite, schema_of, select_decomp_table
from tpcompile.layout import Axis, Layout, Size, Split
from tpcompile.rules import Call, Rule, Strategy, has_rule, rule_for, run_local
from tpcompile.rules import call as call_module
from tpcompile.rules.strategy import choices_for, strategies

from .rule_samples import DYNAMIC
from .simulation import World

# Between them, these split small tensors evenly, unevenly, and so that some ranks hold nothing.
_WORLDS = [World([Axis("tp", size)]) for size in (2, 5)]
_ALONE = World([])
_UNINITIALIZED = (aten.empty.memory_format, aten.empty_strided.default, aten.new_empty_strided.default)
LENGTH = sympy.Symbol("length", integer=True, positive=True)


@dataclass
class Validation:
    strategies: int = 0
    wrong: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        return self.wrong + self.errors

    def __iadd__(self, other: "Validation") -> "Validation":
        self.strategies += other.strategies
        self.wrong += other.wrong
        self.errors += other.errors
        return self

    def __str__(self) -> str:
        counts = f"{self.strategies} sharded ways: {len(self.wrong)} wrong, {len(self.errors)} with an error"
        return "\n  ".join([counts, *self.failures])


def validate(call: Call, length: int = DYNAMIC) -> Validation:
    """Tries each dimension of each tensor split, and each tensor as a partial sum.

    Sizes that are multiples of the prime `length` are also tried as dynamic, and so with padding.
    """
    found = Validation()
    with _noting(found, call, "its rule"):
        if (rule := rule_for(call)) is not None:
            trials = [(rule, _ALONE, replicated) for replicated in strategies(rule, ())]
            trials += [(rule, world, s) for world in _WORLDS for s in _strategies(rule, *world.axes)]
            trials += _padded_trials(call, length)
            for rule, world, strategy in dict.fromkeys(trials):
                found.strategies += 1
                with _noting(found, call, strategy):
                    check_strategy(call, rule, strategy, world)
    return found


@contextlib.contextmanager
def _noting(found: Validation, call: Call, way: Strategy | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(way, Strategy):
            way = " -> ".join(" , ".join(map(str, side)) for side in (way.operands, way.results))
        failures = found.wrong if isinstance(error, AssertionError) else found.errors
        failures.append(f"{call}, {way}: {' '.join(str(error).split())[:200]}")


def dynamic_rule(call: Call, length: int = DYNAMIC) -> Rule | None:
    """The rule if each factor `length` of a size were the symbol `LENGTH`."""

    def symbolic(size: int) -> Size:
        return symbolic(size // length) * LENGTH if size and size % length == 0 else size

    with mock.patch.object(call_module, "size_of", symbolic):
        return rule_for(call)


def _padded_trials(call: Call, length: int) -> list[tuple[Rule, World, Strategy]]:
    rule, world = dynamic_rule(call, length), World(_WORLDS[0].axes, {LENGTH: length})
    if rule is None:
        return []
    dims = (dim for port in (*rule.operands, *rule.results) for dim in port.dims or ())
    if any(dim.window and not isinstance(rule.sizes[dim.factors[0]], int) for dim in dims):
        return []  # fixed windows that add up to a multiple of `length` by chance
    padded = (s for s in _strategies(rule, *world.axes) if any(x.digit.length for x in s.factors.splits))
    return [(rule, world, strategy) for strategy in padded]


def _strategies(rule: Rule, axis: Axis) -> Iterator[Strategy]:
    for number, port in enumerate((*rule.operands, *rule.results)):
        splits = [Split.chunked(dim, size, [axis]) for dim, size in enumerate(port.shape) if size]
        for layout in (*(Layout.of(port.shape, [x]) for x in splits), Layout.of(port.shape, partial=[axis])):
            yield from list(strategies(rule, choices_for(rule, number, layout)))[1:]


def check_strategy(call: Call, rule: Rule, strategy: Strategy, world: World) -> None:
    shards = [world.distribute(x, layout) for x, layout in zip(call.operands, strategy.operands, strict=True)]
    # A shard's strides are whatever an exchange or an earlier op left, so each other rank gets odd ones.
    shards = [[_column_major(x) if i % 2 else x for i, x in enumerate(each)] for each in shards]
    outputs = [
        run_local(call.with_operands(shard[i] for shard in shards), rule, strategy, rank)
        for i, rank in enumerate(world.ranks)
    ]
    for i, (want, layout) in enumerate(zip(call.results, strategy.results, strict=True)):
        if rule.results[i].dims is not None:
            got = [output[i] if isinstance(call.result, list | tuple) else output for output in outputs]
            if call.op in _UNINITIALIZED:
                got, want = [torch.zeros_like(x) for x in got], torch.zeros_like(want)
            world.assert_holds(got, layout, want)


def _column_major(x: torch.Tensor) -> torch.Tensor:
    backwards = list(reversed(range(x.ndim)))
    return x.permute(backwards).contiguous().permute(backwards)


def core_ops_without_a_rule() -> list[OpOverload]:
    """Those that neither have a rule nor decompose into other ops."""
    decomposed = select_decomp_table()
    core = (op for op in aten_ops() if torch.Tag.core in op.tags and not op.name().startswith("aten::sym_"))
    pure = (op for op in core if not schema_of(op).is_mutable and _reads_a_tensor(op))
    return [op for op in pure if not (has_rule(op) or op in decomposed or is_only_composite(op))]


def _reads_a_tensor(op: OpOverload) -> bool:
    return any(isinstance(argument.type, torch.TensorType) for argument in schema_of(op).arguments)
