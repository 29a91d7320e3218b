"""A plan that can be printed, saved, edited and passed back to `parallelize`."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import translate
from pathlib import Path
from typing import Any

import yaml

from tpcompile.errors import ShardingError, brief, shortened

from .limits import MAX_AXES, MAX_CHARACTERS, MAX_DIMENSIONS, MAX_PLAN_BYTES, MAX_YAML_BYTES

FORMAT_VERSION = 1
_TOO_LARGE = f"it is above the limit of {MAX_PLAN_BYTES >> 20} MiB, so use globs such as layers.*.up"
_FORM = 'A plan file maps names to styles or specs, as in {"layers.*.up": "colwise"}.'


class Plan(dict[str, Any]):
    """A dict from globs over parameter or module names to partition specs or style names."""

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{key:<{width}}  {entry!r}" for key, entry in self.items())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON with one entry per line."""
        lines = []
        for key, entry in self.items():
            if not isinstance(key, str) or not _is_storable(entry):
                raise ShardingError(
                    f"The plan's entry {brief(key)}: {brief(entry)} cannot be saved. "
                    "Write it as a spec or a style name, or save tpcompile.plan_of(model)."
                )
            lines.append(f"    {json.dumps(key)}: {json.dumps(entry)}")
        entries = ",\n".join(lines)
        text = f'{{\n  "version": {FORMAT_VERSION},\n  "plan": {{\n{entries}\n  }}\n}}\n'
        if len(text) > MAX_PLAN_BYTES:
            raise ShardingError(f"Cannot save the plan: {_TOO_LARGE}.")
        try:
            _plan_path(path).write_text(text, "utf-8")
        except OSError as error:
            raise ShardingError(f"Cannot write {path}: {error.strerror}. Give another path.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads JSON or YAML: the entries alone, or as `save` writes them."""
        entries = _without_envelope(_parse(_plan_path(path)), path)
        for key, entry in entries.items():
            if not _is_storable(entry):
                raise ShardingError(
                    f"In {path}, {brief(key)} is {brief(entry)}. "
                    'Write a style such as "colwise", or a spec such as ["tp", null].'
                )
        return cls({key: x.strip().lower() if isinstance(x, str) else _spec(x) for key, x in entries.items()})


def matching(key: str, names: Collection[str]) -> list[str]:
    if not re.search(r"[*?\[]", key):  # a plan may name each of a large model's parameters
        return [key] if key in names else []
    fits = re.compile(translate(key)).match
    return [name for name in names if name == key or fits(name)]


def with_stars(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def folded(entries: Mapping[str, Any]) -> Plan:
    """One glob for the parameters that differ only in a layer's number, where they all agree."""
    plan, agree = Plan(), {}
    for name, entry in entries.items():
        glob = with_stars(name)
        if glob not in agree:
            matches = matching(glob, entries)
            agree[glob] = len(matches) > 1 and all(
                entries[m] == entry and with_stars(m) == glob for m in matches
            )
        plan[glob if agree[glob] else name] = entry
    return plan


def _plan_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ShardingError(f"{brief(path)} is not a path. Give the name of a plan file.")
    return Path(path)


def _is_storable(entry: Any, depth: int = 0) -> bool:
    if isinstance(entry, list | tuple):
        fits = depth < 2 and len(entry) <= (MAX_AXES if depth else MAX_DIMENSIONS)
        return fits and all(_is_storable(x, depth + 1) for x in entry)
    return isinstance(entry, str) or (depth > 0 and (entry is None or type(entry) is int))


def _parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PLAN_BYTES + 1)
        if len(data) > MAX_PLAN_BYTES:
            raise ValueError(_TOO_LARGE)
        # YAML takes no tabs, and neither format takes the spaces of a word processor.
        text = re.sub(r"[^\S \r\n]", " ", data.decode(json.detect_encoding(data), "replace").expandtabs())
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            if path.suffix.lower() == ".json":
                raise
            if len(data) > MAX_YAML_BYTES:
                raise ValueError(
                    f"it is above the limit of {MAX_YAML_BYTES >> 20} MiB for YAML, and not JSON ({error})"
                ) from None
        # To YAML, a key such as *.up would be an alias.
        return yaml.load(re.sub(r"(?m)^( *)(\*[^\s:'#]*)(?= *:)", r"\1'\2'", text), _PlanLoader)
    except yaml.MarkedYAMLError as error:
        line = f": line {error.problem_mark.line + 1}" if error.problem_mark else ""
        reason = shortened(str(error.problem)) + line
    except RecursionError:
        reason = "it is nested too deeply"
    except (OSError, OverflowError, ValueError, yaml.YAMLError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    raise ShardingError(f"Cannot read the plan {path}: {reason}. {_FORM}")


class _PlanLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._written_out = 0  # characters so far, with each alias counted as what it stands for
        self._sizes: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Aliases can make a small file vast."""
        before, node = self._written_out, super().compose_node(parent, index)
        if node in self._sizes:
            self._written_out += self._sizes[node]
        else:
            self._written_out += len(", ") + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[node] = self._written_out - before
        if self._written_out > MAX_PLAN_BYTES:
            raise ValueError(f"with its aliases written out, {_TOO_LARGE}")
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag == "tag:yaml.org,2002:python/tuple":  # as yaml.dump writes a spec
            node.tag = self.DEFAULT_SEQUENCE_TAG
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        # A number in base 60 takes quadratic time, and a value that does not suit its tag fails in many ways.
        if node.tag == self.DEFAULT_SCALAR_TAG or node.value.count(":") <= MAX_CHARACTERS:
            with contextlib.suppress(ArithmeticError, AttributeError, LookupError, ValueError):
                return super().construct_object(node, deep)
        raise ValueError(f"{brief(node.value)} on line {node.start_mark.line + 1} is no style or axis")

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Keys stay as they were typed, since `0.10` and `on` are names of modules."""
        if not isinstance(node, yaml.MappingNode) or not all(type(x.value) is str for x, _ in node.value):
            raise ValueError(f"line {node.start_mark.line + 1} has no names for keys")
        return _without_repeats((key.value, self.construct_object(value, True)) for key, value in node.value)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip() in entries:
            raise ValueError(f"the key {brief(key.strip())} appears twice")
        entries[key.strip()] = value
    return entries


def _without_envelope(document: Any, path: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ShardingError(f"{path} is not a plan. {_FORM}")
    envelope = {key.lower(): value for key, value in document.items()}
    version = envelope.get("version", FORMAT_VERSION)
    version = float(version) if isinstance(version, str) and version.strip().isdecimal() else version
    if type(version) in (int, float) and version >= FORMAT_VERSION + 1:
        raise ShardingError(
            f"The plan {path} has format version {brief(version)}, and this tpcompile reads up to "
            f"version {FORMAT_VERSION}. Upgrade tpcompile."
        )
    if not isinstance(envelope.get("plan"), dict) and type(envelope.get("version")) not in (int, float):
        return document
    is_known = type(version) in (int, float) and version == FORMAT_VERSION
    if not is_known or envelope.keys() - {"version"} != {"plan"} or not isinstance(envelope["plan"], dict):
        raise ShardingError(
            f'{path} is not a plan. With a version it reads {{"version": 1, "plan": {{...}}}}.'
        )
    return envelope["plan"]


def _spec(entry: Any) -> Any:
    if isinstance(entry, list):
        return tuple(map(_spec, entry))
    if isinstance(entry, str):
        return None if entry.strip().lower() in ("none", "null") else entry.strip()
    return entry
