"""A plan that can be printed, saved, edited and passed back to `parallelize`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..errors import ShardingError

FORMAT_VERSION = 1


class Plan(dict[str, Any]):
    """A dict from globs over parameter or module names to partition specs or style names."""

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{key:<{width}}  {entry!r}" for key, entry in self.items())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON with one entry per line."""
        lines = []
        for key, entry in self.items():
            if not _is_storable(entry):
                raise ShardingError(
                    f"The plan's entry {key!r}: {entry!r} cannot be saved. "
                    "Write it as a spec or a style name, or save tpcompile.plan_of(model)."
                )
            lines.append(f"    {json.dumps(key)}: {json.dumps(entry)}")
        entries = ",\n".join(lines)
        Path(path).write_text(
            f'{{\n  "version": {FORMAT_VERSION},\n  "plan": {{\n{entries}\n  }}\n}}\n', "utf-8"
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            document = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
        except (OSError, ValueError, RecursionError) as error:
            raise ShardingError(
                f"Cannot read the plan {path}: {error}. Give a file as Plan.save writes."
            ) from None
        version = document.get("version") if isinstance(document, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise ShardingError(
                f"The plan {path} has format version {version}, and this tpcompile reads up to version "
                f"{FORMAT_VERSION}. Upgrade tpcompile."
            )
        is_plan = type(version) is int and version > 0 and document.keys() == {"version", "plan"}
        if not is_plan or not isinstance(document["plan"], dict):
            raise ShardingError(f'{path} is not a plan. A plan file reads {{"version": 1, "plan": {{...}}}}.')
        for key, entry in document["plan"].items():
            if not _is_storable(entry):
                raise ShardingError(
                    f"In {path}, {key!r} is {entry!r}. "
                    'Write a style such as "colwise", or a spec such as ["tp", null].'
                )
        return cls({key: _as_tuples(entry) for key, entry in document["plan"].items()})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key!r} appears twice")
        entries[key] = value
    return entries


def _is_storable(entry: Any) -> bool:
    if not isinstance(entry, list | tuple):
        return isinstance(entry, str)
    axes = (axis for item in entry for axis in (item if isinstance(item, list | tuple) else [item]))
    return all(axis is None or type(axis) in (str, int) for axis in axes)


def _as_tuples(entry: Any) -> Any:
    return tuple(map(_as_tuples, entry)) if isinstance(entry, list) else entry


def matching(key: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name == key or fnmatchcase(name, key)]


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
