"""What is said where torch, Triton or a compiler is missing, or of a version that we do not support."""

import os
import subprocess
import sys
import tomllib

import pytest
import torch

from tests.support import ROOT
from tpcompile import requirements


def test_the_tested_versions_are_the_declared_ones():
    declared = " ".join(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    oldest, (major, minor) = requirements.TESTED["torch"]
    assert "torch>={}.{},<{}.{}".format(*oldest, major, minor + 1) in declared
    assert "triton>={}.{}".format(*requirements.TESTED["triton"][0]) in declared


@pytest.mark.parametrize(
    "torch_source, words",
    [
        ("raise ModuleNotFoundError('no torch', name='torch')", "and it cannot be imported"),
        ("__version__ = '2.9.1+cu128'", "this is torch 2.9.1+cu128, which is too old"),
        ("__version__ = '2.14.0a0+git1234'", "this is torch 2.14.0a0+git1234: "),  # and it lacks every name
    ],
    ids=["missing", "old", "changed"],
)
def test_the_command_names_the_versions(torch_source, words, tmp_path):
    (tmp_path / "torch.py").write_text(torch_source)
    done = subprocess.run(
        [sys.executable, "-c", "import tpcompile_cli; exit(tpcompile_cli.main(['demo']))"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr
    assert "pip install 'torch>=2.11,<2.17'" in done.stderr


def test_a_newer_torch_is_tried_with_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0.dev20300101")
    with pytest.warns(UserWarning, match="supports torch 2.11 to 2.16, and this is torch 3.0.0.dev"):
        requirements.check_torch()


def test_a_missing_triton_is_named_and_other_errors_pass(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"pip install 'triton>=3\.6"), requirements.naming_versions():
        import triton  # noqa: F401
    with pytest.raises(AttributeError), requirements.naming_versions():
        os.no_such_name  # noqa: B018


@pytest.mark.extended
def test_a_missing_compiler_is_named(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", "import torch; torch.compile(torch.sin, backend='tpcompile')(torch.ones(9))"],
        env=os.environ | {"CXX": "no-such-c++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "ShardingError: Inductor found no working C++ compiler. Install g++" in done.stderr
