"""Reads a file of the library without importing `tpcompile`, which imports torch."""

import importlib.util
import runpy
from pathlib import Path
from types import SimpleNamespace


def read_library_file(path: str) -> SimpleNamespace:
    package = importlib.util.find_spec("tpcompile")
    assert package and package.origin
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).parent / path)))
