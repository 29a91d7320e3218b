"""What `bench gpu` runs. Each step tells more for its time than the next."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from bench.gpu import kernel_tests, models, one_rank, peers
from bench.kernels.cases import Case, cpu_cases, gpu_cases
from bench.kernels.setting import Setting
from tpcompile_kernels.tuning.worker import Job, Outcome

# A dry run runs these, which between them pass through all of the command's code.
_DRY_RUN_CASES = {
    "tests norm",
    "peers 8x333x4096x512-3rounds",
    "model llama-tp2",
    "model mixtral-tp2-sp",
    "model llama-fsdp2",
    "model mistral-cp2-mqa",
    "model llama-cp2-mqa-padded",
    "llama 8b-tp8-8192tok-train",
    "fully_shard 8b-fsdp8-4096tok-train",
    "llama 8b-tp8-16tok-infer",
    "norm 8b-tp8-8192tok-train",
    "decode 8b-tp8-16tok-infer",
}


def on_gpu(model_layers: int = 2) -> list[Case]:
    checks = [*_peer_checks("cuda"), *kernel_tests.cases()]
    return _numbered(checks, models.cases(model_layers), one_rank.cases(), gpu_cases())


def on_cpu() -> list[Case]:
    return _numbered(_peer_checks("cpu"), [], [], cpu_cases())


def on_stub() -> list[Case]:
    chosen = (case for case in on_gpu(model_layers=1) if case.name in _DRY_RUN_CASES)
    return [replace(case, run=partial(_status_only, case.run)) for case in chosen]


def _numbered(*steps: Iterable[Case]) -> list[Case]:
    return [
        replace(case, facts={**case.facts, "step": number})
        for number, cases in enumerate(steps, 1)
        for case in cases
    ]


def _peer_checks(device: str) -> list[Case]:
    return [
        Case("peers", name.removeprefix("peers-"), partial(_whatever_the_setting, job))
        for name, job in peers.cases(device)
    ]


def _whatever_the_setting(job: Job, setting: Setting) -> Outcome:
    return job()


def _status_only(run: Callable[[Setting], Outcome], setting: Setting) -> Outcome:
    """The stub's values and times mean nothing. What is left is whether the case ran."""
    outcome = run(setting)
    if outcome["status"] not in ("ok", "wrong"):
        return outcome
    return {"status": "ok", "kernels": outcome.get("kernels", [])}
