"""The faults: each replaces the text `right` in one source file by `wrong`, which `tests` should notice."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT


class Fault(NamedTuple):
    area: str
    name: str
    file: str
    right: str
    wrong: str
    tests: list[str]  # globs

    def planted_source(self):
        source = (ROOT / self.file).read_text()
        assert source.count(self.right) == 1, (
            f"{self.file} changed: restate {self.name!r} in {self.area}.toml"
        )
        return source.replace(self.right, self.wrong)

    def test_files(self):
        return [str(path.relative_to(ROOT)) for glob in self.tests for path in sorted(ROOT.glob(glob))]


FAULTS = [
    Fault(table.stem, name, **entry)
    for table in sorted(Path(__file__).parent.glob("*.toml"))
    for name, entry in tomllib.loads(table.read_text()).items()
]
