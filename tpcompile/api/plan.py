"""A plan that can be printed, saved, edited and passed back to `parallelize`."""

import json
import os
import re
from collections.abc import Collection, Mapping
from fnmatch import translate
from typing import Any

from tpcompile.errors import ShardingError, brief

from .limits import MAX_PLAN_BYTES
from .plan_file import FORMAT_VERSION, TOO_LARGE, is_storable, plan_path, read_plan


class Plan(dict[str, Any]):
    """A dict from globs over parameter or module names to partition specs or style names."""

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{key:<{width}}  {entry!r}" for key, entry in self.items())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON with one entry per line."""
        lines = []
        for key, entry in self.items():
            if not isinstance(key, str) or not is_storable(entry):
                raise ShardingError(
                    f"The plan's entry {brief(key)}: {brief(entry)} cannot be saved. "
                    "Write it as a spec or a style name, or save tpcompile.plan_of(model)."
                )
            lines.append(f"    {json.dumps(key)}: {json.dumps(entry)}")
        entries = ",\n".join(lines)
        text = f'{{\n  "version": {FORMAT_VERSION},\n  "plan": {{\n{entries}\n  }}\n}}\n'
        if len(text) > MAX_PLAN_BYTES:
            raise ShardingError(f"Cannot save the plan: {TOO_LARGE}.")
        try:
            plan_path(path).write_text(text, "utf-8")
        except OSError as error:
            raise ShardingError(f"Cannot write {path}: {error.strerror}. Give another path.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads JSON or YAML: the entries alone, or as `save` writes them."""
        return cls(read_plan(path))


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
