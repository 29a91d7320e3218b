"""docs/extending.md, followed word for word. A block that begins with a path belongs in that file."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

import tpcompile_kernels
from tests.compiler.fusion.support import check, kernels, reason_against
from tests.support import ROOT
from tests.support.checks import compiled, last_report
from tpcompile.compiler import fusion
from tpcompile.compiler.fusion import registry
from tpcompile_kernels.tuning.measure import measure

*BLOCKS, CHECK = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
FILES = dict(block.removeprefix("# ").split("\n", 1) for block in BLOCKS)
NEW = {
    "kernels/tpcompile_kernels/squared_relu.py": tpcompile_kernels,
    "tpcompile/compiler/fusion/squared_relu.py": fusion,
}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for path, package in NEW.items():
            assert (ROOT / path).parent.samefile(package.__path__[0])
            folder = tmp_path_factory.mktemp("example")
            (folder / Path(path).name).write_text(FILES[path])
            patch.setattr(package, "__path__", [*package.__path__, str(folder)])
        squared_relu = importlib.import_module("tpcompile.compiler.fusion.squared_relu")
        patch.setattr(registry, "FUSIONS", [*registry.FUSIONS, squared_relu.fuse])
        yield importlib.import_module("tpcompile_kernels.squared_relu")
    sys.modules.pop("tpcompile.compiler.fusion.squared_relu", None)


def test_the_rule_is_the_one_in_the_package():
    quoted = FILES.keys() - NEW.keys()
    assert quoted
    for path in quoted:
        assert FILES[path] in (ROOT / path).read_text()


def test_the_fusion_fires_and_is_right(example):
    exec(CHECK, {})
    assert kernels() == {"squared_relu_forward": 1}


def test_the_fusion_declines_what_it_cannot_do(example):
    check(lambda x: x.double().relu() ** 2 + x.relu() ** 3, (3, 5), train=False)
    assert not kernels()
    assert "float64" in reason_against("squared_relu")


@pytest.mark.extended
def test_the_fusion_takes_any_strides_and_lengths(example):
    run = compiled(lambda x: x.mT.relu().square(), dynamic=True, kernels="triton")
    for x in (torch.randn(2, 40, 33), torch.full((3, 5, 7), torch.nan)):
        torch.testing.assert_close(run(x), x.mT.relu().square(), equal_nan=True)
    assert last_report().kernels


@pytest.mark.extended
def test_tuning_can_check_the_kernel(example):
    workload = example.SquaredReluWorkload(tokens=33, width=40)
    assert measure(workload, torch.device("cpu"), None, {})["status"] == "ok"
