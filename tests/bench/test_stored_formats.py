"""Files that an earlier release wrote. Their keys hold the field names of tiles, problems and workloads."""

from pathlib import Path

from bench.kernels.cases import cpu_cases, gpu_cases
from bench.kernels.report import compare
from bench.kernels.results import Results
from tpcompile_kernels.runtime import H100, Runner
from tpcompile_kernels.runtime.table import Table
from tpcompile_kernels.tuning.choices import WithTiles, on_meta

VERSION_1 = Path(__file__).parent / "version_1"


class NoLaunches(Runner):
    target = H100

    def launch(self, kernel, programs, **arguments):
        pass


def test_every_entry_of_a_tuning_table_is_still_found():
    table = Table.read(VERSION_1 / "table.json")
    workloads = {case.facts["key"]: case.workload for case in gpu_cases() if case.workload}
    runner = WithTiles(NoLaunches(), table.tiles)
    for key in table.verdicts:
        on_meta(workloads[key])(runner)
    assert len(table.verdicts) == 7 and runner.offered.keys() == table.tiles.keys()
    for key, tile in table.tiles.items():
        assert tile in runner.offered[key]


def test_a_results_file_describes_the_same_case():
    results = Results.read(VERSION_1 / "kernels.json")
    (case,) = (case for case in cpu_cases() if case.name == "norm tiny")
    assert case.facts.items() <= results.cases[case.name].items()
    assert "1 cases are in both files" in compare(results, results)
