"""Turns a plan and a model's marks into cuts of parameters and layouts of activations, changing nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from torch import nn
from torch.distributed.tensor import Placement, parallel

from tpcompile.errors import ShardingError, brief, suggestion
from tpcompile.runtime.annotation import AxisShard

from .limits import MAX_CHARACTERS, MAX_PLAN_DEPTH, tensor_axis_excess
from .marks import recorded_mark
from .plan import matching, with_stars
from .specs import Axes, cuts_from_placements, cuts_from_spec, placements_from_cuts
from .style_layouts import Layouts
from .styles import Style, is_style, parse_style, split_dimension


def tensor_parallel_axis(mesh: Axes) -> int:
    """The axis that styles and inferred plans use: the one named "tp", or else the last."""
    return next((i for i, axis in enumerate(mesh) if axis.name == "tp"), len(mesh) - 1)


def axis_for_weights(mesh: Axes) -> int:
    """The same axis, for a caller that goes on to split weights along it."""
    axis = tensor_parallel_axis(mesh)
    if excess := tensor_axis_excess(len(mesh[axis].ranks)):
        raise ShardingError(f"The mesh axis {mesh[axis].name!r} {excess}.")
    return axis


@dataclass
class Resolution:
    """Parameters are keys by identity, so tied weights have one entry."""

    model: nn.Module
    mesh: Axes
    cuts: dict[nn.Parameter, tuple[AxisShard, ...]] = field(default_factory=dict)
    sequence_parallel: bool = False
    _origins: dict[nn.Parameter, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        self.layouts = Layouts(self.model, self.mesh[tensor_parallel_axis(self.mesh)])

    def add_marks(self) -> None:
        lines = [axis.ranks for axis in self.mesh]
        for name, parameter in self._parameters.items():
            if (mark := recorded_mark(parameter)) is not None:
                if any(mark.mesh[cut.axis].ranks not in lines for cut in mark.cuts):
                    raise ShardingError(
                        f"{name} is marked on another mesh. Mark it on the one that parallelize gets."
                    )
                cuts = tuple(cut._replace(axis=lines.index(mark.mesh[cut.axis].ranks)) for cut in mark.cuts)
                self._assign(name, cuts, f"the mark on {name}")

    def add_plan(self, plan: Any, strict: bool = True) -> None:
        """A model's own plan is not strict: it covers variants of the model that have other modules."""
        own = getattr(self.model, "tp_plan", None)
        for key, entry in _entries(plan):
            is_strict = strict and not (isinstance(own, Mapping) and own.get(key) == entry)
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
            cuts = self._style_cuts(style, modules, names) if style else self._spec_cuts(entry, names)
            if style:
                self._add_layouts(key, type(entry).__name__, style, modules, names)
        except ShardingError as error:
            raise ShardingError(f"Plan key {key!r}: {error}") from None
        if strict and not cuts and not (style and style.splits is None):
            raise ShardingError(
                f"The plan key {key!r} matches only modules with no weight of their own, such as "
                f"{modules[0]!r}. Name the layers inside them."
            )
        for name in cuts:
            self._assign(name, cuts[name], f"the plan key {key!r}")

    def _style_cuts(
        self, style: Style, modules: list[str], names: list[str]
    ) -> dict[str, tuple[AxisShard, ...]]:
        cuts = dict[str, tuple[AxisShard, ...]]()
        self.sequence_parallel |= style.sequence_parallel
        if style.splits is None:
            names = names + [name for m in modules for name, _ in self._modules[m].named_parameters(m)]
        for name in names if style.stores_parameters else ():
            dim = split_dimension(style, self._modules[name.rpartition(".")[0]], self._parameters[name].ndim)
            cuts[name] = () if dim is None else (AxisShard(axis_for_weights(self.mesh), dim),)
        return cuts

    def _add_layouts(self, key: str, kind: str, style: Style, modules: list[str], names: list[str]) -> None:
        owners = [name.rpartition(".")[0] for name in names]
        # `*` also matches dots, but "layers.*" means the layers, as it does to `parallelize_module`.
        matches = {name for name in modules if name or not key}
        outermost = [name for name in modules if name in matches and matches.isdisjoint(_ancestors(name))]
        for name in dict.fromkeys(outermost if style.splits is None and modules else owners):
            self.layouts.add(self._modules[name], kind, style)

    def _spec_cuts(self, entry: Any, names: list[str]) -> dict[str, tuple[AxisShard, ...]]:
        entry = (entry,) if isinstance(entry, Placement) else entry
        if not isinstance(entry, list | tuple):
            raise ShardingError(
                f"{brief(entry)} is not a style, placements or a spec. Write 'colwise', [Shard(0)] or "
                f"({self.mesh[-1].name!r}, None), for example."
            )
        parse = cuts_from_placements if any(isinstance(item, Placement) for item in entry) else cuts_from_spec
        cuts = {}
        for name in names:
            try:
                cuts[name] = parse(entry, self.mesh, self._parameters[name].ndim)
            except ShardingError as error:
                raise ShardingError(f"for {name}: {error}") from None
        return cuts

    def _assign(self, name: str, cuts: tuple[AxisShard, ...], origin: str) -> None:
        parameter = self._parameters[name]
        old, new = (placements_from_cuts(c, self.mesh) for c in (self.cuts.get(parameter, cuts), cuts))
        if old != new:
            tied = [other for other, p in self._parameters.items() if p is parameter]
            raise ShardingError(
                f"Two annotations contradict each other on {' = '.join(tied)}: {self._origins[parameter]} "
                f"gives {old}, and {origin} gives {new}. Remove or narrow one of them."
            )
        self.cuts[parameter], self._origins[parameter] = cuts, origin

    def _nearest(self, key: str) -> str:
        """Looks among the kinds of names first, which are few however deep the model is."""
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
