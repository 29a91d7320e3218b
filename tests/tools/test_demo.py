import re
import subprocess
import sys

import pytest


@pytest.mark.extended
def test_the_demo_trains_on_the_kernels_and_matches_one_process(tmp_path):
    command = [sys.executable, "-m", "tpcompile", "demo", "--steps", "4"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(\d+) x all_reduce .* in (\w+)", printed) == [("4", "forward"), ("4", "backward")]
    assert len(re.findall(r"2 x (?:attention|swiglu)_", printed)) == 6
    first, last = map(float, re.search(r"Loss (\S+) -> (\S+)", printed).groups())
    assert last < first
    assert 0 < float(re.search(r"gradients (\S+)", printed)[1]) < 1e-5
