"""PyTorch's samples of its ops, through the rule validator."""

import importlib.util

import pytest
import torch

from tpcompile.compat.ops import op_infos
from tpcompile.rules import RULES, Rule
from tpcompile.testing import opinfo
from tpcompile.testing.opinfo import Census
from tpcompile_cli import main

aten = torch.ops.aten


def census_of(*names):
    return Census(info for info in op_infos() if info.full_name in names)


@pytest.mark.quick
def test_a_slice_of_the_ops():
    expected = {
        "div.floor_rounding": opinfo.HAS_RULE,
        "frexp": opinfo.HAS_RULE,
        "nn.functional.softmin": opinfo.DECOMPOSES,
        "linalg.det": opinfo.FALLS_BACK,
    }
    census = census_of(*expected)
    assert not census.validation.failures
    assert census.outcomes == expected
    assert census.fallbacks == {"aten._linalg_det.default"}
    assert not torch.backends.flags_frozen()


def test_a_wrong_rule_in_backward_and_a_broken_one_are_found(monkeypatch):
    def as_if_linear(call):
        labels = [range(call.result.ndim)]
        return Rule.of(call, labels, labels, linear=[[0]])

    monkeypatch.setitem(RULES, aten.cosh.default, as_if_linear)
    monkeypatch.setitem(RULES, aten.erf.default, lambda call: Rule.of(call, ["a"], ["a"]))
    assert census_of("sinh", "erf").outcomes == {"sinh": opinfo.WRONG, "erf": opinfo.FAILS}


def test_the_command_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["rules", "--opinfo"]) == 2
    assert "pip install expecttest" in capsys.readouterr().err


@pytest.mark.extended
def test_no_op_is_wrong_or_fails(capsys):
    status = main(["rules", "--opinfo"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert int(printed.split()[0]) > 600
