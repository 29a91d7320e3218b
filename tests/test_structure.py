"""Imports run one way, and private torch names stay in one place."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["layout", "rules", "passes", "frontend", "backend"]


def imports(path):
    package = list(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (base + (node.module.split(".") if node.module else []) + [a.name] for a in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_none_above_it(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    found = [name for path in (ROOT / "tpcompile" / layer).rglob("*.py") for name in imports(path)]
    assert found
    assert not [name for name in found if name[0] == "tpcompile" and name[1] in above]
    assert layer != "layout" or not [name for name in found if name[0] == "torch"]


def test_the_kernels_know_nothing_of_the_compiler():
    assert {name[0] for path in (ROOT / "kernels").rglob("*.py") for name in imports(path)} & {
        "tpcompile",
        "triton",
    } == {"triton"}


def test_private_torch_imports_are_in_one_place():
    private = {
        path.relative_to(ROOT).parts[1]
        for path in (ROOT / "tpcompile").rglob("*.py")
        for name in imports(path)
        if name[0] == "torch" and any(part.startswith("_") for part in name)
    }
    assert private == {"torch_internals"}
