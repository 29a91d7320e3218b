"""Turns a plan and a model's marks into shardings of parameters and layouts of activations."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from torch import nn
from torch.distributed.tensor import Placement, parallel

from tpcompile.errors import ShardingError, brief, suggestion
from tpcompile.runtime.annotation import AxisShard

from .limits import MAX_CHARACTERS, MAX_PLAN_DEPTH, tensor_axis_excess
from .marks import recorded_mark
from .plan import matching, with_stars
from .roles import Roles
from .specs import Axes, placements_from_shards, shards_from_entry, shards_from_placements, simplified
from .style_layouts import StyleLayouts, split_dimension
from .styles import Style, is_style, parse_style


class Resolution:
    """The model stays as it is. Parameters are keys by identity, so tied weights have one entry."""

    def __init__(self, model: nn.Module, mesh: Axes, roles: Roles) -> None:
        self.model, self.mesh, self.roles = model, mesh, roles
        names = [axis.name for axis in mesh]
        self.tensor_axis = None if (name := roles.tensor_axis(names)) is None else names.index(name)
        self.shardings: dict[nn.Parameter, tuple[AxisShard, ...]] = {}
        self.layouts = StyleLayouts(model, mesh[-1 if self.tensor_axis is None else self.tensor_axis])
        self.sequence_parallel = False
        self.experts: list[nn.Parameter] = []  # that a style splits by expert
        self.caches: dict[str, AxisShard] = {}  # of the buffers that are split, by name
        self.exact: set[nn.Parameter] = set()  # their entries also say which rows each rank stores
        self._origins: dict[nn.Parameter, str] = {}
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._modules = dict(model.named_modules(remove_duplicate=False))

    def add_marks(self) -> None:
        axis_ranks = [axis.ranks for axis in self.mesh]
        for name, parameter in self._parameters.items():
            if (mark := recorded_mark(parameter)) is not None:
                if any(mark.mesh[shard.axis].ranks not in axis_ranks for shard in mark.shards):
                    raise ShardingError(
                        f"{name} is marked on another mesh. Mark it on the one that parallelize gets."
                    )
                sharding = tuple(
                    shard._replace(axis=axis_ranks.index(mark.mesh[shard.axis].ranks))
                    for shard in mark.shards
                )
                self._assign(name, sharding, f"the mark on {name}")

    def add_plan(self, plan: Any, strict: bool = True, optional: Any = None) -> None:
        """If `strict`, each key must match something, unless the same entry is in the `optional` plan.

        That is for a model's own plan, which also covers variants of the model that have other modules.
        """
        for key, entry in _entries(plan):
            is_strict = strict and not (isinstance(optional, Mapping) and optional.get(key) == entry)
            modules, names = matching(key, self._modules), matching(key, self._parameters)
            if modules or names:
                self._add_entry(key, entry, modules, names, is_strict)
            elif is_strict:
                raise ShardingError(
                    f"The plan key {key!r} matches no module or parameter. {self._nearest(key)}"
                )

    def _add_entry(self, key: str, entry: Any, modules: list[str], names: list[str], strict: bool) -> None:
        for module in modules:
            own = self._modules[module].named_parameters(module, recurse=False, remove_duplicate=False)
            # A spec fits one shape, so on a module it means the weight.
            names += [name for name, _ in own if is_style(entry) or name.rpartition(".")[2] == "weight"]
        try:
            style = parse_style(entry) if is_style(entry) else None
            found = (
                self._style_shardings(style, modules, names) if style else self._spec_shardings(entry, names)
            )
            if style:
                self._add_layouts(key, type(entry).__name__, style, modules, names)
        except ShardingError as error:
            raise ShardingError(f"Plan key {key!r}: {error}") from None
        has_effect = found or (style and (style.splits is None or (style.splits == "experts" and names)))
        if strict and not has_effect:
            raise ShardingError(
                f"The plan key {key!r} matches only modules with no weight of their own, such as "
                f"{modules[0]!r}. Name the layers inside them."
            )
        for name, sharding in found.items():
            self._assign(name, sharding, f"the plan key {key!r}")

    def _style_shardings(
        self, style: Style, modules: list[str], names: list[str]
    ) -> dict[str, tuple[AxisShard, ...]]:
        found = dict[str, tuple[AxisShard, ...]]()
        if style.splits == "experts":  # `expert_shardings` chooses the axes
            self.experts += [p for name in names if (p := self._parameters[name]).ndim > 1]
            return found
        self.sequence_parallel |= style.sequence_parallel
        if style.splits is None:
            names = names + [name for m in modules for name, _ in self._modules[m].named_parameters(m)]
        for name in names if style.stores_parameters else ():
            dim = split_dimension(style, self._modules[name.rpartition(".")[0]], self._parameters[name].ndim)
            found[name] = () if dim is None else (self._along_tensor_axis(dim),)
        return found

    def _along_tensor_axis(self, dim: int) -> AxisShard:
        axis = self.mesh[number := self._required_tensor_axis()]
        if excess := tensor_axis_excess(len(axis.ranks)):
            raise ShardingError(f"The mesh axis {axis.name!r} {excess}.")
        return AxisShard(number, dim)

    def _required_tensor_axis(self) -> int:
        if self.tensor_axis is None:
            raise ShardingError(
                "this style needs a tensor axis, and every axis of the mesh has another role. "
                "Add an axis named 'tp', or leave the style out."
            )
        return self.tensor_axis

    def _add_layouts(self, key: str, kind: str, style: Style, modules: list[str], names: list[str]) -> None:
        if style.places_activations:
            self._required_tensor_axis()
        owners = [name.rpartition(".")[0] for name in names]
        # `*` also matches dots, but "layers.*" means the layers, as it does to `parallelize_module`.
        matches = {name for name in modules if name or not key}
        outermost = [name for name in modules if name in matches and matches.isdisjoint(_ancestors(name))]
        for name in dict.fromkeys(outermost if style.splits is None and modules else owners):
            self.layouts.add(self._modules[name], kind, style)

    def _spec_shardings(self, entry: Any, names: list[str]) -> dict[str, tuple[AxisShard, ...]]:
        entry = (entry,) if isinstance(entry, Placement) else entry
        if not isinstance(entry, list | tuple):
            raise ShardingError(
                f"{brief(entry)} is not a style, placements or a spec. Write 'colwise', [Shard(0)] or "
                f"({self.mesh[-1].name!r}, None), for example."
            )
        are_placements = any(isinstance(item, Placement) for item in entry)
        found = {}
        for name in names:
            parameter = self._parameters[name]
            try:
                if are_placements:
                    found[name] = shards_from_placements(entry, self.mesh, parameter.ndim)
                else:
                    found[name] = shards_from_entry(entry, self.mesh, parameter.shape)
            except ShardingError as error:
                raise ShardingError(f"for {name}: {error}") from None
            if are_placements or any(shard.sections for shard in found[name]):
                self.exact.add(parameter)
            found[name] = tuple(simplified(shard, len(self.mesh[shard.axis].ranks)) for shard in found[name])
        return found

    def _assign(self, name: str, sharding: tuple[AxisShard, ...], origin: str) -> None:
        parameter = self._parameters[name]
        old, new = (
            placements_from_shards(c, self.mesh) for c in (self.shardings.get(parameter, sharding), sharding)
        )
        if old != new:
            tied = [other for other, p in self._parameters.items() if p is parameter]
            raise ShardingError(
                f"Two annotations contradict each other on {' = '.join(tied)}: {self._origins[parameter]} "
                f"gives {old}, and {origin} gives {new}. Remove or narrow one of them."
            )
        self.shardings[parameter], self._origins[parameter] = sharding, origin

    def _nearest(self, key: str) -> str:
        """Searches the names with `*` for layer numbers first, which are few however deep the model is."""
        names = [name for name in (*self._modules, *self._parameters) if name]
        if not names:
            return 'The model has neither, and its own key is "".'
        kinds = get_close_matches(with_stars(key), dict.fromkeys(map(with_stars, names)), n=1, cutoff=0)
        return suggestion(
            key, kinds if "*" in key else [x for x in names if with_stars(x) in kinds], always=True
        )


def _entries(plan: Any, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """An entry may be the plan of the modules that its key matches, and a torch style alone is a plan."""
    if isinstance(plan, parallel.ParallelStyle):
        plan = {"": plan}
    if not isinstance(plan, Mapping) or not all(isinstance(key, str) for key in plan):
        raise ShardingError(
            "The plan must be a dict from globs over module or parameter names to styles, such as "
            "{'layers.*.up': 'colwise'}. To use a plan file, pass tpcompile.Plan.load(path)."
        )
    if depth > MAX_PLAN_DEPTH:
        raise ShardingError(
            f"The plan is nested beyond the limit of {MAX_PLAN_DEPTH} levels. Join its keys with dots."
        )
    for key, entry in plan.items():
        path = ".".join(filter(None, (prefix, key)))
        if len(path) > MAX_CHARACTERS:
            raise ShardingError(
                f"The plan key {brief(path)} has {len(path):,} characters, above the limit of "
                f"{MAX_CHARACTERS:,}. Shorten it with a glob, such as *.up."
            )
        yield from _entries(entry, path, depth + 1) if isinstance(entry, Mapping) else [(path, entry)]


def _ancestors(name: str) -> list[str]:
    return [name[:i] for i, letter in enumerate(name) if letter == "."]
