"""Answers the compiler's question: is this fusion right on this GPU, and better than what it replaces?"""

import json
import math
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import Self

import torch
from tqdm import tqdm

from ..precision import allows_tf32
from ..runtime import gpu_at
from ..runtime.ops import forget_plans
from ..runtime.table import Verdict, bucket
from ..workload import Workload
from .cache import Cache, Decision
from .measure import measure_on_gpu
from .verdicts import is_reproducible, verdict_of
from .worker import Outcome, Worker, first_line

# Takes a key and this process's proposal, and returns the first proposal that any rank made for that key.
Agree = Callable[[str, str], str]

SECONDS_PER_WORKLOAD = 180
VARYING_SIZES = ("tokens", "batch", "q_length", "kv_length")
_POLL_SECONDS = 0.1
_NO_TIME: Outcome = {
    "status": "timeout",
    "reason": "the time that peers can wait is spent; run again, or raise the process group's timeout",
}


class Tuner:
    """Takes a verdict from the cache, or else from a measurement in another process, which ends with `with`.

    Ranks share the work, with no collective. The first to reach a workload measures it, and the second stands
    by in case that fails. Peers may be waiting in a collective, so all of it takes `seconds` at most.

    upcoming: the workloads that will be asked about. It is called once, before the first measurement.
    is_launch_bound: whether the graph waits for the host, whose time then counts.
    """

    def __init__(
        self,
        device: torch.device,
        agree: Agree | None = None,
        *,
        is_agreed: Callable[[str], bool] = lambda key: False,
        seconds: float = math.inf,
        upcoming: Callable[[], Iterable[Workload]] = tuple,
        is_launch_bound: bool = False,
        shows_progress: bool = True,
    ) -> None:
        self._device, self._name = device, uuid.uuid4().hex
        self._agree, self._is_agreed = agree or (lambda key, proposal: proposal), is_agreed
        self._seconds_left, self._upcoming = seconds, upcoming
        self._is_launch_bound, self._shows_progress = is_launch_bound, shows_progress
        # Every rank of a host may be measuring, so none starts a pool of compilers.
        self._worker = Worker({"TORCHINDUCTOR_COMPILE_THREADS": "1"})
        self._decisions: dict[str, Decision] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._worker.close()

    def verdict(self, workload: Workload) -> Verdict:
        """Also makes this process launch the tiles with which the verdict was measured."""
        if self._device.type != "cuda":
            return Verdict(False, f"the kernels are not faster on {self._device.type} tensors")
        if not torch.cuda.is_available():
            return Verdict(False, "there is no GPU to measure on")
        if not self._is_decided(key := workload_key(workload)):
            upcoming, self._upcoming = self._upcoming(), tuple
            self._decide({workload_key(each): each for each in (workload, *upcoming)})
        decision = self._decisions[key]
        return decision.if_launch_bound if self._is_launch_bound else decision.verdict

    @property
    def _gpu_name(self) -> str:
        return gpu_at(self._device).table.gpu

    def _topic(self, kind: str, key: str) -> str:
        return f"{kind} {self._gpu_name} {key}"

    def _is_decided(self, key: str) -> bool:
        """Decides without measuring if it can. The shipped table only declines, since it ran elsewhere."""
        if key in self._decisions:
            return True
        shipped = gpu_at(self._device).table.verdicts.get(key)
        if shipped and not shipped.use:
            self._propose(key, Decision(shipped, shipped))
        elif cached := Cache(self._gpu_name).load(key):
            self._propose(key, cached)
        elif self._is_agreed(self._topic("verdict", key)):
            self._propose(key, self._decision_of(_NO_TIME))  # `agree` returns the peer's instead
        return key in self._decisions

    def _decide(self, workloads: dict[str, Workload]) -> None:
        open_keys = [key for key in workloads if not self._is_decided(key)]
        failures: dict[str, Outcome] = {}
        with tqdm(
            desc="tpcompile: tuning kernels", total=len(open_keys), disable=not self._shows_progress
        ) as bar:

            def show_progress(key: str) -> None:
                bar.n = sum(map(self._is_decided, open_keys))
                bar.set_postfix_str(workloads[key].name)

            for key in open_keys:
                show_progress(key)
                if not self._is_first("owner", key):
                    self._is_first("backup", key)
                elif failure := self._measure(key, workloads[key]):
                    failures[key] = failure
                    self._agree(self._topic("failure", key), self._name)
            for key in open_keys:
                show_progress(key)
                self._settle(key, workloads[key], failures.get(key))
            bar.n = bar.total

    def _is_first(self, role: str, key: str) -> bool:
        return self._agree(self._topic(role, key), self._name) == self._name

    def _settle(self, key: str, workload: Workload, failure: Outcome | None) -> None:
        """A transient failure, such as a lack of memory, becomes the verdict only if no peer does better."""
        if failure and self._is_agreed(self._topic("backup", key)):
            self._wait(key, lambda: False)
        elif not failure and not self._is_decided(key):
            is_backup = self._is_first("backup", key)
            self._wait(key, lambda: is_backup and self._is_agreed(self._topic("failure", key)))
            failure = self._measure(key, workload)
        if not self._is_decided(key):
            self._propose(key, self._decision_of(failure or _NO_TIME))

    def _wait(self, key: str, is_needed: Callable[[], bool]) -> None:
        began, patience = time.monotonic(), min(2 * SECONDS_PER_WORKLOAD, self._seconds_left)
        while not (self._is_decided(key) or is_needed()) and time.monotonic() - began < patience:
            time.sleep(_POLL_SECONDS)
        self._seconds_left -= time.monotonic() - began

    def _measure(self, key: str, workload: Workload) -> Outcome | None:
        """Proposes a verdict, or returns the transient failure that prevented one."""
        if self._is_decided(key):
            return None
        if self._seconds_left <= 0:
            return _NO_TIME
        gpu, began = gpu_at(self._device), time.monotonic()
        job = partial(
            measure_on_gpu, workload, gpu.device, dict(gpu.tiles), allows_tf32(workload.torch_dtype)
        )
        torch.cuda.empty_cache()  # what this process keeps for later, the worker needs now
        try:
            is_cancelled = partial(self._is_agreed, self._topic("verdict", key))
            outcome = self._worker.run(job, min(SECONDS_PER_WORKLOAD, self._seconds_left), is_cancelled)
        except Exception as error:  # such as a limit on processes
            outcome = {"status": "error", "reason": first_line(error)}
        self._seconds_left -= time.monotonic() - began
        if not is_reproducible(outcome):
            return outcome
        self._propose(key, Cache(self._gpu_name).keep(key, self._decision_of(outcome)))
        return None

    def _decision_of(self, outcome: Outcome) -> Decision:
        plain, launch_bound = (
            verdict_of(outcome, self._gpu_name, host_counts) for host_counts in (False, True)
        )
        return Decision(plain, launch_bound, outcome["tiles"] if plain.use or launch_bound.use else {})

    def _propose(self, key: str, proposal: Decision) -> None:
        decision = Decision.from_json(self._agree(self._topic("verdict", key), proposal.to_json()))
        tiles = gpu_at(self._device).tiles
        # Workloads can share a choice, and ranks can meet them in different orders.
        for choice, tile in decision.tiles.items():
            agreed = json.loads(self._agree(self._topic("tile", choice), json.dumps(tiles.get(choice, tile))))
            if tiles.get(choice) != agreed:
                tiles[choice] = agreed
                forget_plans()
        self._decisions[key] = decision


def workload_key(workload: Workload) -> str:
    """The model's sizes are exact, and those that vary from call to call are rounded."""
    fields = {name: bucket(v) if name in VARYING_SIZES else v for name, v in asdict(workload).items()}
    facts = [
        f"{name}={value}".replace(" ", "") for name, value in sorted(fields.items()) if value is not None
    ]
    return " ".join([workload.name, *facts, *["tf32"] * allows_tf32(workload.torch_dtype)])
