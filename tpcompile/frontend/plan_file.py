"""Reads a plan from JSON or YAML, as people write and save it."""

import json
import os
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..errors import ShardingError

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
MAX_DIMENSIONS = 16
_FORM = 'A plan file maps names to styles or specs, as in {"layers.*.up": "colwise"}.'


def read_plan(path: str | os.PathLike[str]) -> dict[str, Any]:
    entries = _without_envelope(_parse(Path(path)), path)
    for key, entry in entries.items():
        if not is_storable(entry):
            raise ShardingError(
                f"In {path}, {key!r} is {_brief.repr(entry)}. "
                'Write a style such as "colwise", or a spec such as ["tp", null].'
            )
    return {key: x.strip().lower() if isinstance(x, str) else _spec(x) for key, x in entries.items()}


def is_storable(entry: Any, depth: int = 0) -> bool:
    if isinstance(entry, list | tuple):
        return depth < 2 and len(entry) <= MAX_DIMENSIONS and all(is_storable(x, depth + 1) for x in entry)
    return isinstance(entry, str) or (depth > 0 and (entry is None or type(entry) is int))


def _parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(
                f"it is above the limit of {MAX_BYTES >> 20} MiB, so use globs such as layers.*.up"
            )
        # YAML takes no tabs, and neither format takes the spaces of a word processor.
        text = re.sub(r"[^\S\r\n]", " ", data.decode(json.detect_encoding(data), "replace").expandtabs())
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:
            if path.suffix.lower() == ".json":
                raise
        # To YAML, a key such as *.up would be an alias.
        return yaml.load(re.sub(r"(?m)^( *)(\*[^\s:'#]*)(?= *:)", r"\1'\2'", text), _Loader)
    except yaml.MarkedYAMLError as error:
        reason = f"{error.problem}: line {error.problem_mark.line + 1}" if error.problem_mark else str(error)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    raise ShardingError(f"Cannot read the plan {path}: {reason}. {_FORM}")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Keys stay as they were typed, since `0.10` and `on` are names of modules."""
        if not isinstance(node, yaml.MappingNode) or not all(type(x.value) is str for x, _ in node.value):
            raise ValueError(f"line {node.start_mark.line + 1} has no names for keys")
        return _without_repeats((key.value, self.construct_object(value, True)) for key, value in node.value)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip() in entries:
            raise ValueError(f"the key {key.strip()!r} appears twice")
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
            f"The plan {path} has format version {_brief.repr(version)}, and this tpcompile reads up to "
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


_brief = reprlib.Repr()
_brief.maxlevel = 3  # aliases in YAML can make a small file vast
