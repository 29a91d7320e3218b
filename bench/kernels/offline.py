"""Compiles every candidate of the covering workloads without a GPU, and holds each binary to its budget."""

import importlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.kernels.budgets import ARCHITECTURES, Kind, count, faults, kind_of
from bench.text import aligned
from tpcompile_kernels.runtime.offline import Binary, Launch
from tpcompile_kernels.runtime.table import TileFields
from tpcompile_kernels.tuning.choices import every_launch, usable_cores
from tpcompile_kernels.tuning.worker import first_line
from tpcompile_kernels.workload import Workload

FAMILIES = ("attention", "projection", "mlp", "norm", "loss")


@dataclass(frozen=True)
class Finding:
    architecture: str
    kernel: str
    workload: Workload  # the first that launches it
    tile: TileFields
    faults: list[str]
    binary: Binary | None = None  # None if it did not compile
    kind: Kind | None = None


def covering() -> list[Workload]:
    modules = (importlib.import_module(f"tpcompile_kernels.{family}.workloads") for family in FAMILIES)
    return [workload for module in modules for workload in module.COVERING]


def inspect(workloads: Sequence[Workload], architecture: str) -> list[Finding]:
    """One finding for each distinct binary."""
    distinct: dict[str, tuple[Launch, TileFields, Workload]] = {}
    for workload in workloads:
        for launch, tile in every_launch(workload, ARCHITECTURES[architecture].target):
            distinct.setdefault(launch.key, (launch, tile, workload))
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(lambda found: _finding(architecture, *found), distinct.values()))


def _finding(architecture: str, launch: Launch, tile: TileFields, workload: Workload) -> Finding:
    try:
        binary = launch.binary()
    except Exception as error:
        return Finding(architecture, launch.name, workload, tile, [f"does not compile: {first_line(error)}"])
    kind = kind_of(binary, workload)
    found = faults(binary, ARCHITECTURES[architecture], kind)
    return Finding(architecture, launch.name, workload, tile, found, binary, kind)


def render(findings: Sequence[Finding]) -> str:
    header = "GPU|kernel|dtype|tile|kind|warps|registers|spilled B|shared KiB|tensor memory|tensor cores"
    rows = [[*header.split("|"), "wide loads", "budget"], *(list(_cells(finding)) for finding in findings)]
    over = [f"{f.kernel} {f.tile} in {f.workload}: {', '.join(f.faults)}" for f in findings if f.faults]
    return "\n".join([aligned(rows), *over, f"{len(findings) - len(over)} of {len(findings)} within budget"])


def _cells(finding: Finding) -> Iterator[str]:
    yield from (finding.architecture, finding.kernel.removesuffix("_kernel"), finding.workload.dtype)
    yield "/".join(str(int(value) if isinstance(value, bool) else value) for value in finding.tile.values())
    if (binary := finding.binary) and finding.kind:
        architecture = ARCHITECTURES[finding.architecture]
        yield finding.kind.value
        yield from map(str, (binary.warps, binary.registers, binary.stack_bytes))
        yield from (f"{binary.shared_memory / 1024:.0f}", str(binary.tensor_memory or ""))
        yield from (_opcodes(binary, architecture.tensor_cores), _opcodes(binary, architecture.wide_loads))
    else:
        yield from [""] * 8
    yield "OVER" if finding.faults else "ok"


def _opcodes(binary: Binary, pattern: str) -> str:
    """Such as "4 UTMALDG, 2 LDG"."""
    opcodes = sorted({mnemonic.split(".")[0] for mnemonic in binary.instructions})
    counts = {opcode: count(binary, rf"(?={opcode}\b)({pattern})") for opcode in opcodes}
    return ", ".join(f"{times} {opcode}" for opcode, times in counts.items() if times)
