"""What one run measures."""

from dataclasses import dataclass

TUNED, NO_COMMUNICATION = "tuned DTensor", "no communication"
TENSOR = "tensor"
BASELINES = {
    TENSOR: TUNED,
    "fully_shard": "FSDP2",
    "data_parallel": "DDP",
    "context_parallel": "tpcompile's tensor parallelism",
}
WORKS = ("training", "token")
OVERLAPS: dict[str, bool | str] = {"true": True, "always": "always", "false": False}
CHECKS: dict[str, bool | str] = {"true": True, "values": "values", "false": False}


@dataclass(frozen=True)
class Settings:
    role: str
    ranks: int
    device: str
    dtype: str
    threads: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    layers: int
    batch: int
    length: int
    work: list[str]
    transport: list[str]
    overlap: list[str]
    checks: list[str]
    sequence_parallel: bool
    dtensor: bool
    kernels: str
    codegen: str
    rounds: int
    link: str | None
    trace: str | None
    json: str | None

    @property
    def baseline(self) -> str:
        return BASELINES[self.role]

    def problem(self) -> str | None:
        if self.ranks < 2:
            return "there is no communication with one rank"
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            return "--width must be an even multiple of --heads, and --heads a multiple of --kv-heads"
        if self.role != TENSOR and (self.sequence_parallel or self.dtensor or "token" in self.work):
            return f"--sequence-parallel, --dtensor and --work token need --role {TENSOR}"
        if self.role != TENSOR and self.batch % self.ranks:
            return f"--batch must be a multiple of the {self.ranks} ranks"
        if self.role == TENSOR and (self.kv_heads % self.ranks or self.hidden % self.ranks):
            return f"DTensor needs --kv-heads and --hidden to be multiples of the {self.ranks} ranks"
        return "--rounds must be 2 or more" if self.rounds < 2 else None
