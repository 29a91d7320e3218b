"""docs/reference names everything that is public, as the code has it."""

import dataclasses
import importlib
import inspect
import json
import re

import pytest
import torch

import tpcompile
from tests.support import ROOT
from tpcompile.api.options import _CHOICES, Options
from tpcompile_cli.parser import parse

PAGE = (ROOT / "docs/reference/api.md").read_text()
pytestmark = pytest.mark.quick


def written(function):
    found = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]
    return str(inspect.Signature(bare))


def test_each_call_has_its_signature():
    op = torch.ops.tpcompile.dynamo_mark_sharding.default
    calls = {
        "torch.ops.tpcompile.dynamo_mark_sharding": f"({', '.join(a.name for a in op._schema.arguments)})"
    }
    for name in tpcompile.__all__:
        if inspect.isclass(value := getattr(tpcompile, name)):
            assert f"`{name}`" in PAGE
            methods = [key for key in vars(value) if key[0] != "_" and callable(getattr(value, key))]
            calls |= {f"{name}.{key}": written(getattr(value, key)) for key in methods}
        else:
            calls[name] = written(value)
    assert dict(re.findall(r"^\| `([\w.]+)(\(.*?\))` \|", PAGE, re.MULTILINE)) == calls


def test_each_option_and_field_is_named():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", PAGE, re.MULTILINE))
    assert list(rows) == [field.name for field in dataclasses.fields(Options)]
    for name, choices in _CHOICES.items():
        assert choices[0] == getattr(Options(), name)
        assert rows[name] == ", ".join(f"`{json.dumps(c) if isinstance(c, str) else c}`" for c in choices)
    fields = re.findall(r"^- `(\w+)`:", PAGE, re.MULTILINE)
    assert fields == [field.name for field in dataclasses.fields(tpcompile.Report)]


@pytest.mark.parametrize("command", ["demo", "explain", "verify", "rules"])
def test_each_flag_is_named(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags
    assert flags <= set(re.findall(r"--[\w-]+", (ROOT / "docs/reference/commands.md").read_text()))


def test_each_kernel_op_has_its_signature():
    page = (ROOT / "docs/reference/kernels.md").read_text()
    _, *sections = re.split(r"^# (tpcompile_kernels\.\w+)$", page, flags=re.MULTILINE)
    assert sections
    for module, calls in zip(sections[::2], sections[1::2], strict=True):
        for name, arguments in re.findall(r"^(\w+)\(([^)]*)\)", calls, re.MULTILINE):
            assert hasattr(importlib.import_module(module), name)
            schema = getattr(torch.ops.tpcompile_kernels, name).default._schema
            assert re.findall(r"(?<![=\w])\w+", arguments) == [argument.name for argument in schema.arguments]
