"""Finds the layers that repeat. Tracing takes seconds for each, and all but a few tell nothing new."""

import contextlib
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from tpcompile.compat.dry_run import own_modules

FEWEST_SKIPPED = 10  # with fewer, compiling a short model twice saves little
LEAST_DEPTH = 3  # a first, a middle and a last layer


class Stack(NamedTuple):
    """From `start` on, each of its `depth` layers is like the one `period` later."""

    name: str
    depth: int
    start: int
    period: int

    @property
    def spare(self) -> int:
        """The periods that can go, and leave enough to show how layers meet."""
        return (self.depth - self.start - max(LEAST_DEPTH, 2 * self.period)) // self.period


class Repeats(NamedTuple):
    """The model is compiled with `skipped` periods fewer in each stack."""

    stacks: tuple[Stack, ...]
    skipped: int

    def kept(self, stack: Stack) -> int:
        return stack.depth - self.skipped * stack.period

    @contextlib.contextmanager
    def shortened(self, model: nn.Module) -> Iterator[None]:
        tables = [own_modules(model.get_submodule(stack.name)) for stack in self.stacks]
        whole = [dict(table) for table in tables]
        try:
            for stack, table in zip(self.stacks, tables, strict=True):
                for key in list(table)[self.kept(stack) :]:
                    del table[key]
            yield
        finally:
            for table, layers in zip(tables, whole, strict=True):
                table.update(layers)

    def stand_in(self, name: str) -> str:
        """The name in a compiled layer that is like the named one."""
        for stack in self.stacks:
            prefix = f"{stack.name}." if stack.name else ""
            found = re.match(rf"{re.escape(prefix)}(\d+)\b", name)
            if found and self.kept(stack) <= int(found[1]) < stack.depth:
                like = stack.start + stack.period + (int(found[1]) - stack.start) % stack.period
                return f"{prefix}{like}{name[found.end() :]}"
        return name

    def __str__(self) -> str:
        return f"{sum(map(self.kept, self.stacks))} of {sum(stack.depth for stack in self.stacks)} layers"


def find_repeats(model: nn.Module) -> Repeats | None:
    """The stack with the most parameters decides, and those that are as long go with it."""
    stacks = [stack for stack in _stacks(model, "") if stack.spare > 1]
    if not stacks:
        return None
    main = max(stacks, key=lambda s: sum(p.numel() for p in model.get_submodule(s.name).parameters()))
    repeats = Repeats(tuple(stack for stack in stacks if stack.spare >= main.spare), main.spare)
    return repeats if repeats.skipped * sum(s.period for s in repeats.stacks) >= FEWEST_SKIPPED else None


def _stacks(module: nn.Module, name: str, parent: nn.Module | None = None) -> Iterator[Stack]:
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > FEWEST_SKIPPED:
        # A list of layers that share weights has fewer children than entries.
        if len(list(module.children())) == len(module):
            yield Stack(name, len(module), *_pattern(_kinds(list(module), parent)))
        return
    if not re.search(r"(^|\.)\d+$", name):  # a list inside a layer holds experts or the like
        for key, child in module.named_children():
            yield from _stacks(child, f"{name}.{key}".lstrip("."), module)


def _kinds(layers: list[nn.Module], parent: nn.Module | None) -> list[Hashable]:
    """Layers are of a kind if they differ only in what differs for all, such as their number."""
    facts = [dict(_facts(layer)) for layer in layers]
    types = getattr(getattr(parent, "config", None), "layer_types", None) or ()  # Hugging Face's
    for each, layer_type in zip(facts, types, strict=False):
        each["type"] = layer_type
    counters = {
        key
        for key, value in facts[0].items()
        if type(value) in (int, float) and len({each.get(key) for each in facts}) == len(facts)
    }
    return [frozenset(item for item in each.items() if item[0] not in counters) for each in facts]


def _facts(layer: nn.Module) -> Iterator[tuple[str, Hashable]]:
    for name, module in layer.named_modules():
        yield name, type(module).__qualname__
        simple = bool | int | float | str | None
        yield from ((f"{name}:{key}", x) for key, x in vars(module).items() if isinstance(x, simple))
    for name, x in (*layer.named_parameters(), *layer.named_buffers()):
        yield name, (x.shape, x.dtype, x.requires_grad, getattr(x, "placements", None))


def _pattern(kinds: Sequence[Hashable]) -> tuple[int, int]:
    """The start and the period that leave the fewest layers to compile."""

    def start(period: int) -> int:
        return max((i + 1 for i in range(len(kinds) - period) if kinds[i] != kinds[i + period]), default=0)

    return min(((start(p), p) for p in range(1, len(kinds) // 3 + 1)), key=lambda x: x[0] + 3 * x[1])
