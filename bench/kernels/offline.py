"""Compiles every candidate of the covering workloads without a GPU, and holds each binary to its budget."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.kernels.budgets import ARCHITECTURES, Bound, count, faults, is_compute_bound, kind_of
from bench.kernels.covering import COVERING, launch_covering
from bench.text import aligned
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.offline import Binary, Launch
from tpcompile_kernels.runtime.table import TileFields
from tpcompile_kernels.tuning.choices import every_launch, on_meta, usable_cores
from tpcompile_kernels.tuning.worker import first_line
from tpcompile_kernels.workload import Workload


@dataclass(frozen=True)
class Use:
    """Launches on meta tensors: a workload's, or the collectives', which no rank can run alone."""

    name: str
    dtype: str
    description: str
    compute_bound: bool
    launch: Callable[[Runner], object]

    @staticmethod
    def of(workload: Workload) -> "Use":
        return Use(
            workload.name, workload.dtype, str(workload), is_compute_bound(workload), on_meta(workload)
        )


@dataclass(frozen=True)
class Finding:
    architecture: str
    kernel: str
    use: Use  # the first that launches it
    tile: TileFields
    faults: list[str]
    binary: Binary | None = None  # None if it did not compile
    kind: Bound | None = None


def all_uses() -> list[Use]:
    return [*map(Use.of, COVERING), Use("collective", "bfloat16", "the collectives", True, launch_covering)]


def inspect(uses: Sequence[Use], architecture: str, every_binary: bool = True) -> list[Finding]:
    """One finding for each distinct binary, or else for the first of each kernel."""
    distinct: dict[str, tuple[Launch, TileFields, Use]] = {}
    for use in uses:
        for launch, tile in every_launch(use.launch, ARCHITECTURES[architecture].target):
            distinct.setdefault(launch.key if every_binary else launch.name, (launch, tile, use))
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(lambda found: _finding(architecture, *found), distinct.values()))


def _finding(architecture: str, launch: Launch, tile: TileFields, use: Use) -> Finding:
    try:
        binary = launch.binary()
    except Exception as error:
        return Finding(architecture, launch.name, use, tile, [f"does not compile: {first_line(error)}"])
    kind = kind_of(binary, use.compute_bound)
    found = faults(binary, ARCHITECTURES[architecture], kind)
    return Finding(architecture, launch.name, use, tile, found, binary, kind)


def render(findings: Sequence[Finding]) -> str:
    header = "GPU|kernel|dtype|tile|kind|warps|registers|spilled B|shared KiB|tensor memory|tensor cores"
    rows = [[*header.split("|"), "wide loads", "budget"], *(list(_cells(finding)) for finding in findings)]
    over = [
        f"{f.kernel}: {', '.join(f.faults)}\n  {f.tile} in {f.use.description}" for f in findings if f.faults
    ]
    return "\n".join([aligned(rows), *over, f"{len(findings) - len(over)} of {len(findings)} within budget"])


def _cells(finding: Finding) -> Iterator[str]:
    yield from (finding.architecture, finding.kernel.removesuffix("_kernel"), finding.use.dtype)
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
