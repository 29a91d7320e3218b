"""Finds an output that would overwrite an input, or another output."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def find_overwrite(arguments: argparse.Namespace) -> str | None:
    """The error message, if any. An output flag after --versus replaces the one before it."""
    sides = [arguments, *filter(None, [getattr(arguments, "versus", None)])]
    outputs = {f"--{name}": path for name in ("json", "html") if (path := getattr(sides[-1], name, None))}
    taken = [each for side in sides for each in _inputs(side)] if outputs else []
    for flag, path in outputs.items():
        # Which Python files a model imports is known only once it has run, so all are protected.
        if os.path.isfile(path) and os.path.realpath(path).endswith(".py"):
            taken.append(("Python source", Path(os.path.realpath(path))))
        for role, other in taken:
            if _is_same_file(path, other):
                return f"{flag} {path} would overwrite {role}, {other}. Give {flag} another file"
        taken.append((f"the output of {flag}", path))
    return None


def _inputs(side: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    if side.plan:
        yield "the plan", side.plan
    if os.path.isdir(side.model):
        folder = Path(side.model)
        yield "the model's config", folder / "config.json"
    elif os.path.exists(side.model):
        folder = Path(side.model).parent
        yield "the model's config", Path(side.model)
    elif file := side.model.rpartition(":")[0]:
        folder = Path(file).parent
        yield "the model's file", Path(file)
    else:
        yield from (("the model's config", path) for path in _downloaded_config(side.model))
        return
    yield from (("Python source beside the model", path) for path in folder.glob("*.py"))


def _downloaded_config(name: str) -> Iterator[Path]:
    with contextlib.suppress(ImportError, ValueError, OSError):  # loading the model reports these
        from huggingface_hub import try_to_load_from_cache

        if isinstance(path := try_to_load_from_cache(name, "config.json"), str):
            yield Path(path)


def _is_same_file(a: Path, b: Path) -> bool:
    if os.path.exists(a) and os.path.exists(b):
        return os.path.isfile(a) and os.path.samefile(a, b)  # a terminal or a pipe cannot be overwritten
    return os.path.realpath(a) == os.path.realpath(b)
