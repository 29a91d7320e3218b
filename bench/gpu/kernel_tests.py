"""Runs the kernels' own tests on CUDA tensors, a file at a time."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from bench.kernels.cases import Case
from bench.kernels.setting import Setting
from tpcompile_kernels.tuning.worker import Outcome

ROOT = Path(__file__).parents[2]
FAMILIES = (
    "norm",
    "projection",
    "mlp",
    "experts",
    "loss",
    "attention",
    "attention_masks",
    "attention_decode",
    "attention_variants",
)


def cases() -> Iterator[Case]:
    return (Case("tests", name, partial(run_tests, name), usual_seconds=60) for name in FAMILIES)


def run_tests(family: str, setting: Setting) -> Outcome:
    """The stub computes nothing, so a dry run ends at the first comparison that fails."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", f"tests/kernels/test_{family}.py", "-k", "cuda"]
        command += [f"--junitxml={report}", "-p", "no:cacheprovider", *["--exitfirst"] * setting.dry_run]
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        output = (run.stdout + run.stderr)[-4000:]
        if not report.exists() or run.returncode > 1:
            reason = f"pytest ended with status {run.returncode}. It needs the `test` extra."
            return {"status": "error", "reason": reason, "output": output}
        tests = ElementTree.parse(report).findall(".//testcase")
    faults = {
        test.attrib["name"]: fault.attrib["message"].partition("\n")[0]
        for test in tests
        for fault in (*test.findall("failure"), *test.findall("error"))
    }
    if not faults:
        return {"status": "ok", "tests": len(tests)}
    name, message = next(iter(faults.items()))
    compared = all(message.startswith(("assert", "AssertionError")) for message in faults.values())
    reason = f"{len(faults)} of {len(tests)} tests failed, first {name}: {message}"
    return {"status": "wrong" if compared else "error", "reason": reason, "faults": faults, "output": output}
