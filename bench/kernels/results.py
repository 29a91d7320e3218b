"""The results file, and the figures that follow from it."""

import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tpcompile_kernels.files import write_atomically
from tpcompile_kernels.tuning.comparison import OURS

FORMAT_VERSION = 1
CEILINGS = "ceilings"
NOT_RUN = "not run"

Result = dict[str, Any]  # a case's facts and its outcome


@dataclass
class Results:
    machine: dict[str, Any]
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    cases: dict[str, Result] = field(default_factory=dict)  # by name

    def write(self, path: Path) -> None:
        document = {"version": FORMAT_VERSION, **asdict(self)}
        write_atomically(path, json.dumps(document, indent=1, allow_nan=False) + "\n")

    @staticmethod
    def read(path: Path) -> "Results":
        try:
            document = json.loads(path.read_text())
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        match document:
            case {"version": version, "machine": dict(machine), "started": started, "cases": dict(cases)}:
                if version == FORMAT_VERSION:
                    return Results(machine, started, cases)
        raise ValueError(f"{path} is not a results file of version {FORMAT_VERSION}")

    @property
    def gpu(self) -> str | None:
        return (self.machine["gpu"] or {}).get("name")

    @property
    def ceilings(self) -> Result:
        return self.cases.get(CEILINGS, {})

    def share_of_bandwidth(self, result: Result) -> float | None:
        rate, ceiling = gb_per_s(result), self.ceilings.get("gb_per_s")
        return rate / ceiling if rate and ceiling else None

    def share_of_compute(self, result: Result) -> float | None:
        rate, ceiling = tflop_per_s(result), self.ceilings.get("tflop_per_s")
        return rate / ceiling if rate and ceiling else None

    def share_of_roofline(self, result: Result) -> float | None:
        """The least time that either ceiling allows, over the time taken."""
        return max(
            filter(None, [self.share_of_bandwidth(result), self.share_of_compute(result)]), default=None
        )


def rejected_tiles(result: Result) -> list[str]:
    """The candidates that failed their check in a sweep."""
    tried = ((key, one) for key, candidates in result.get("swept", {}).items() for one in candidates)
    return [f"{key} with {one['tile']}: {one['fault']}" for key, one in tried if one["fault"]]


def microseconds(result: Result, who: str = OURS) -> float | None:
    return result.get("timings", {}).get(who, {}).get("median_us")


def tflop_per_s(result: Result) -> float | None:
    return result.get("flops", 0) / time / 1e6 if (time := microseconds(result)) else None


def gb_per_s(result: Result) -> float | None:
    return result.get("moved_bytes", 0) / time / 1e3 if (time := microseconds(result)) else None


def best_baseline(result: Result, prefix: str = "") -> str | None:
    """The fastest of those whose name starts with `prefix`."""
    timings = result.get("timings", {})
    baselines = [name for name in timings if name != OURS and name.startswith(prefix)]
    return min(baselines, key=lambda name: timings[name]["median_us"], default=None)


def speedup(result: Result, prefix: str = "") -> float | None:
    baseline = best_baseline(result, prefix)
    return (
        None
        if baseline is None
        else result["timings"][baseline]["median_us"] / result["timings"][OURS]["median_us"]
    )


def share_of_memory(result: Result, kind: str) -> float | None:
    """Our "peak_bytes" or "saved_bytes" over those of the baseline that needs the least."""
    needs = result.get(kind, {})
    least = min((size for name, size in needs.items() if name != OURS), default=0)
    return needs[OURS] / least if least else None
