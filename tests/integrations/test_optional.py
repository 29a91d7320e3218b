"""The libraries that tpcompile works with stay optional."""

import subprocess
import sys


def test_importing_tpcompile_imports_none_of_them_and_registers_their_rules():
    script = (
        "import sys, tpcompile.rules; print(sorted({'transformers', 'peft'} & sys.modules.keys()), "
        "'transformers::grouped_mm_fallback' in tpcompile.rules.RULES)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] True\n"
