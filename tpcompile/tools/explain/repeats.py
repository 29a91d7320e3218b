"""Finds the layers that repeat, so that only a few need compiling. Tracing takes seconds for each."""

import contextlib
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from tpcompile.compat.ops import own_modules
from tpcompile.integrations.transformers.from_config import layer_types

from ..loading.calling import layer_lists, truncate

MIN_SKIPPED = 10  # with fewer, compiling a short model twice saves little
MIN_DEPTH = 3  # a first, a middle and a last layer


class LayerPattern(NamedTuple):
    """In the list `name` of `depth` layers, each layer from `start` on is like the one `period` later.

    Two dense layers, and then local and global attention in turns, have `start=2` and `period=2`.
    """

    name: str
    depth: int
    start: int
    period: int

    @property
    def removable(self) -> int:
        """How many periods can go, so that enough layers stay to show what passes between them."""
        return (self.depth - self.start - max(MIN_DEPTH, 2 * self.period)) // self.period


class Shortening(NamedTuple):
    """The model is compiled with `skipped` periods fewer in each list of layers."""

    patterns: tuple[LayerPattern, ...]
    skipped: int

    def kept(self, pattern: LayerPattern) -> int:
        return pattern.depth - self.skipped * pattern.period

    @contextlib.contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for pattern in self.patterns:
                layers = model.get_submodule(pattern.name)
                restore.callback(own_modules(layers).update, truncate(layers, self.kept(pattern)))
            yield

    def compiled_name(self, name: str) -> str:
        """Maps a name in a skipped layer to the same name in an equal layer that was compiled."""
        for pattern in self.patterns:
            prefix = f"{pattern.name}." if pattern.name else ""
            found = re.match(rf"{re.escape(prefix)}(\d+)\b", name)
            if found and self.kept(pattern) <= int(found[1]) < pattern.depth:
                like = pattern.start + pattern.period + (int(found[1]) - pattern.start) % pattern.period
                return f"{prefix}{like}{name[found.end() :]}"
        return name

    def __str__(self) -> str:
        return f"{sum(map(self.kept, self.patterns))} of {sum(each.depth for each in self.patterns)} layers"


def find_shortening(model: nn.Module) -> Shortening | None:
    """The list with the most parameters sets how many periods go, also from others that have as many."""
    patterns = [pattern for pattern in _patterns(model) if pattern.removable > 1]
    if not patterns:
        return None
    main = max(patterns, key=lambda x: sum(p.numel() for p in model.get_submodule(x.name).parameters()))
    chosen = tuple(each for each in patterns if each.removable >= main.removable)
    skipped_layers = main.removable * sum(each.period for each in chosen)
    return Shortening(chosen, main.removable) if skipped_layers >= MIN_SKIPPED else None


def _patterns(model: nn.Module) -> Iterator[LayerPattern]:
    for name, layers in layer_lists(model, lambda layers: len(layers) > MIN_SKIPPED):
        parent = name.rpartition(".")[0]
        is_in_a_layer = any(map(str.isdecimal, parent.split(".")))  # then it holds experts or the like
        shares_layers = len(list(layers.children())) < len(layers)
        if not is_in_a_layer and not shares_layers:
            kinds = _kinds(list(layers), layer_types(model.get_submodule(parent)))
            yield LayerPattern(name, len(layers), *_start_and_period(kinds))


def _kinds(layers: list[nn.Module], types: Sequence[str]) -> list[Hashable]:
    """A key that equal layers share. It ignores numbers that differ in every layer, such as `layer_idx`."""
    attributes = [dict(_attributes(layer)) for layer in layers]
    for each, layer_type in zip(attributes, types, strict=False):
        each["type"] = layer_type
    counters = {
        key
        for key, value in attributes[0].items()
        if type(value) in (int, float) and len({each.get(key) for each in attributes}) == len(attributes)
    }
    return [frozenset(item for item in each.items() if item[0] not in counters) for each in attributes]


def _attributes(layer: nn.Module) -> Iterator[tuple[str, Hashable]]:
    for name, module in layer.named_modules():
        yield name, type(module).__qualname__
        simple = bool | int | float | str | None
        yield from ((f"{name}:{key}", x) for key, x in vars(module).items() if isinstance(x, simple))
    for name, x in (*layer.named_parameters(), *layer.named_buffers()):
        yield name, (x.shape, x.dtype, x.requires_grad, getattr(x, "placements", None))


def _start_and_period(kinds: Sequence[Hashable]) -> tuple[int, int]:
    """The start and the period that leave the fewest layers to compile."""

    def start(period: int) -> int:
        return max((i + 1 for i in range(len(kinds) - period) if kinds[i] != kinds[i + period]), default=0)

    return min(((start(p), p) for p in range(1, len(kinds) // 3 + 1)), key=lambda x: x[0] + 3 * x[1])
