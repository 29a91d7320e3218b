"""Runs a rule sharded and whole, on a simulated mesh, and compares."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..layout import Axis, Layout, Split
from ..rules import Call, Rule, Strategy, has_rule, rule_for, run_local
from ..rules.strategy import choices_for, strategies
from ..torch_internals import OpOverload, aten, aten_ops, is_only_composite, schema_of, select_decomp_table
from .simulation import World

# Between them, these cut small tensors evenly, unevenly, and so that some ranks hold nothing.
MESH_SIZES = (2, 5)


class Validation(NamedTuple):
    op: OpOverload
    strategies: int
    failures: list[str]


def validate(call: Call) -> Validation:
    """Tries each dimension of each tensor split, and each tensor as terms of a sum."""
    rule, tried, failures = rule_for(call), 0, []
    for world in (World([Axis("tp", size)]) for size in MESH_SIZES) if rule else ():
        assert rule is not None
        for strategy in dict.fromkeys(_strategies(rule, *world.axes)):
            tried += 1
            try:
                check_strategy(call, rule, strategy, world)
            except Exception as error:
                sides = (" , ".join(map(str, side)) for side in (strategy.operands, strategy.results))
                failures.append(f"{call.op} {' -> '.join(sides)}: {' '.join(str(error).split())[:200]}")
    return Validation(call.op, tried, failures)


def _strategies(rule: Rule, axis: Axis) -> Iterator[Strategy]:
    for number, port in enumerate((*rule.operands, *rule.results)):
        split = [
            Layout.of(port.shape, [Split.chunked(d, size, [axis])])
            for d, size in enumerate(port.shape)
            if size
        ]
        for layout in (*split, Layout.of(port.shape, pending=[axis])):
            yield from list(strategies(rule, choices_for(rule, number, layout)))[1:]


def check_strategy(call: Call, rule: Rule, strategy: Strategy, world: World) -> None:
    shards = [world.distribute(x, layout) for x, layout in zip(call.operands, strategy.operands, strict=True)]
    outputs = [
        run_local(call.with_operands(shard[i] for shard in shards), rule, strategy, rank)
        for i, rank in enumerate(world.ranks)
    ]
    for i, (want, layout) in enumerate(zip(call.results, strategy.results, strict=True)):
        if rule.results[i].dims is not None:
            got = [output[i] if isinstance(call.result, list | tuple) else output for output in outputs]
            if call.op is aten.empty.memory_format:
                got, want = [torch.zeros_like(x) for x in got], torch.zeros_like(want)
            world.assert_holds(got, layout, want)


def core_ops_without_a_rule() -> list[OpOverload]:
    """Those that neither have a rule nor decompose into other ops."""
    decomposed = select_decomp_table()
    core = (op for op in aten_ops() if torch.Tag.core in op.tags and not op.name().startswith("aten::sym_"))
    pure = (op for op in core if not schema_of(op).is_mutable and _reads_a_tensor(op))
    return [op for op in pure if not (has_rule(op) or op in decomposed or is_only_composite(op))]


def _reads_a_tensor(op: OpOverload) -> bool:
    return any(isinstance(argument.type, torch.TensorType) for argument in schema_of(op).arguments)
