"""Imports run one way, and private torch names stay in one place."""

import ast
import functools
import graphlib
from typing import NamedTuple

import pytest

from .support import ROOT

KERNELS, COMMAND = "tpcompile_kernels", "tpcompile_cli"
PACKAGES = {"tpcompile": ROOT, COMMAND: ROOT, KERNELS: ROOT / "kernels"}

# A part may import only those in earlier rows.
LAYERS = [
    [KERNELS, "errors", "interpreter", "api", "compiler"],  # of the last two, only the `__init__`
    ["layout", "requirements", "api.limits", "api.options", "api.report", "api.roles"],
    ["compat", "shards"],
    ["blockwise"],
    ["experts"],
    ["rules", "runtime"],
    ["api.specs", "compiler.ir"],
    ["api.marks", "api.plan", "api.styles", "compiler.cost"],
    ["compiler.sharding", "compiler.overlap"],
    ["compiler.lowering"],
    ["compiler.importing", "compiler.fusion"],
    ["model", "api.python_state", "compiler.context"],
    ["api.style_layouts", "api.tracing"],
    ["api.resolve"],
    ["integrations"],
    ["api.experts"],
    ["compiler.dynamo"],
    ["compiler.stage"],
    ["compiler.pipeline"],
    ["compiler.runner", "api.parallelize"],
    ["backend", "__init__"],
    ["testing"],
    ["tools"],
    [COMMAND],
    ["__main__"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
# Inside a function, so only once a dump is asked for.
ON_DEMAND = {("tpcompile.backend", "tpcompile.tools.dump")}


class Import(NamedTuple):
    importer: str
    name: str  # in full, as in `torch.fx.Node`
    is_deferred: bool  # inside a function, or for the type checker alone

    @property
    def module(self):
        """The one of ours that holds the name, if any."""
        name = self.name
        while name and name not in modules():
            name = name.rpartition(".")[0]
        return name


@functools.cache
def modules():
    return {
        ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): path
        for package, folder in PACKAGES.items()
        for path in sorted((folder / package).rglob("*.py"))
    }


@functools.cache
def tree_of(module):
    return ast.parse(modules()[module].read_text("utf-8"))


@functools.cache
def imports():
    return [each for module in modules() for each in imports_in(tree_of(module), module, False)]


def imports_in(node, module, is_deferred):
    if isinstance(node, ast.Import):
        yield from (Import(module, alias.name, is_deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        here = module.split(".") + ["__init__"] * (modules()[module].stem == "__init__")
        base = [*(here[: -node.level] if node.level else ()), *filter(None, [node.module])]
        yield from (Import(module, ".".join([*base, alias.name]), is_deferred) for alias in node.names)
    is_for_types = isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING"
    is_deferred = is_deferred or is_for_types or isinstance(node, ast.FunctionDef)
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from imports_in(child, module, is_deferred)


def part_of(module):
    package, *inner = module.split(".")
    if package != "tpcompile":
        return package
    return ".".join(inner[:2] if inner[:1] in (["api"], ["compiler"]) else inner[:1]) or "__init__"


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


def test_every_part_has_a_layer():
    assert not {part_of(module) for module in modules()} - LEVELS.keys()


def test_imports_run_one_way():
    crossing = [x for x in imports() if x.module and part_of(x.module) != part_of(x.importer)]
    upward = [x for x in crossing if LEVELS[part_of(x.module)] >= LEVELS[part_of(x.importer)]]
    assert upward, "the imports on demand were not seen"
    assert not [x for x in upward if not x.is_deferred or (x.importer, x.module) not in ON_DEMAND]


def test_no_modules_import_each_other():
    graph = {module: set() for module in modules()}
    for each in imports():
        if each.module and not each.is_deferred:
            graph[each.importer].add(each.module)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)  # a cycle raises


@pytest.mark.parametrize(
    "part, shunned",
    [("layout", ["torch", KERNELS]), ("rules", ["triton", KERNELS]), (COMMAND, ["torch", "sympy", "numpy"])],
    ids=["layout", "rules", "command"],
)
def test_light_parts_stay_light(part, shunned):
    own = [x for x in imports() if part_of(x.importer) == part]
    assert own
    assert not [x for x in own if x.name.partition(".")[0] in shunned]


def test_private_torch_names_are_in_one_place():
    used = [(x.importer, x.name) for x in imports() if x.name.startswith("torch.")]
    for module in modules():
        attributes = (x for x in ast.walk(tree_of(module)) if isinstance(x, ast.Attribute))
        spelt = (ast.unparse(x) for x in attributes if is_private(x.attr))
        # `torch.ops` is the dispatcher's public table, whatever its entries are called.
        used += [(module, x) for x in spelt if x.startswith(("torch.", "dist.")) and ".ops." not in x]
    private = [(module, name) for module, name in used if any(map(is_private, name.split(".")))]
    assert private
    homes = ("tpcompile.compat", f"{KERNELS}.runtime.torch_private")  # one for each package
    assert not [(module, name) for module, name in private if not module.startswith(homes)]


def test_no_module_imports_the_private_names_of_another():
    assert not [x for x in imports() if x.module and is_private(x.name.rpartition(".")[2])]


def test_only_the_integrations_import_other_model_libraries():
    importers = {x.importer for x in imports() if x.name.partition(".")[0] in ("transformers", "peft")}
    assert {part_of(module) for module in importers} == {"integrations", "testing"}


def test_nothing_depends_on_a_callers_name():
    nodes = [(module, x) for module in modules() for x in ast.walk(tree_of(module))]
    attributes = [(module, x.attr) for module, x in nodes if isinstance(x, ast.Attribute)]
    assert attributes and not [each for each in attributes if each[1] == "co_name"]
