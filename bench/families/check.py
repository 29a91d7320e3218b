"""Trains one family for a step on the ranks of a mesh, and compares it with one process."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import tpcompile
from tpcompile.runtime.boundary import FROM_SHARDS

from .tiny import tiny_batch, tiny_model

VERDICTS = RIGHT, FALLS_BACK, REFUSED, WRONG, CRASHED, UNAVAILABLE = (
    "right",
    "right, with a fallback",
    "refused",
    "wrong",
    "crashed",
    "does not run without tpcompile",
)
TOLERANCE = 2e-4  # of each tensor's norm
# A gradient that is zero in exact arithmetic, as a key's bias has, is all rounding error.
NOISE = 1e-7  # of the largest gradient's norm
# With the process group as the transport, the profiler sees every collective.
OPTIONS: dict[str, Any] = {"codegen": "eager", "transport": "process_group"}


@dataclass
class Outcome:
    family: str
    verdict: str
    details: list[str] = field(default_factory=list)  # the errors, or the ops that fell back
    layers: int = 0
    graphs: int = 0
    collectives: int = 0  # in one step
    moves_weights: bool = False
    seconds: float = 0.0
    reshards: list[str] = field(default_factory=list)  # why each collective runs that is no all-reduce
    declined: list[str] = field(default_factory=list)


def check_family(family: str, mesh: DeviceMesh, roles: Mapping[str, Any]) -> Outcome:
    """Raises if the sharded model does."""
    batch = tiny_batch()
    try:
        reference = tiny_model(family)
        model = copy.deepcopy(reference)
        expected = _results(reference, reference, batch)
    except Exception as error:
        return Outcome(family, UNAVAILABLE, [f"{type(error).__name__}: {error}"])
    if not all(x.isfinite().all() for name, x in expected.items() if name != "logits"):
        return Outcome(family, UNAVAILABLE, ["its loss or a gradient is not finite"])
    torch.compiler.reset()
    earlier = len(tpcompile.reports())
    tpcompile.parallelize(model, mesh, example_inputs=batch, **roles)
    compiled = torch.compile(model, backend="tpcompile", dynamic=False, options=OPTIONS)
    errors = list(differences(_results(compiled, model, batch), expected))
    reports = tpcompile.reports()[earlier:]
    fallbacks = sorted({f"{note.name}: {note.reason}" for report in reports for note in report.fallbacks})
    with torch.profiler.profile() as profile:
        _step(compiled, batch)
    collectives = [event for event in profile.events() if event.name.startswith("c10d::")]
    planned = [collective for report in reports for collective in report.collectives]
    return Outcome(
        family,
        WRONG if errors else FALLS_BACK if fallbacks else RIGHT,
        errors or fallbacks,
        layers=getattr(reference.config.get_text_config(decoder=True), "num_hidden_layers", 0),
        graphs=len(reports),
        collectives=len(collectives),
        moves_weights=any(each.cause.startswith("a weight ") for each in planned)
        or any(map(_gathers_for_uncompiled_code, collectives)),
        reshards=[f"{each.phase} {each.kind}: {each.cause}" for each in planned if each.kind != "all_reduce"],
        declined=sorted({f"{note.name}: {note.reason}" for report in reports for note in report.declined}),
    )


def _gathers_for_uncompiled_code(event: Any) -> bool:
    while event is not None and event.name != FROM_SHARDS.name():
        event = event.cpu_parent
    return event is not None


def _step(run: Any, batch: dict[str, Any]) -> Any:
    run.zero_grad()
    torch.manual_seed(0)  # some models draw numbers in evaluation too
    output = run(**batch)
    output.loss.backward()
    return output


def _results(run: Any, model: torch.nn.Module, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    output = _step(run, batch)
    gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    found = {"logits": output.logits, "loss": output.loss} | gradients
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).detach() for name, x in found.items()}


def differences(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> Iterator[str]:
    noise = NOISE * max(x.norm() for name, x in expected.items() if name.endswith(".grad"))
    for name in expected | found:
        # A gradient that nothing reaches may be None or zeros, as under any backend of torch.compile.
        got, want = found.get(name), expected.get(name)
        got = torch.zeros_like(expected[name]) if got is None else got
        want = torch.zeros_like(got) if want is None else want
        if got.shape != want.shape:
            yield f"{name} has the shape {list(got.shape)}, and not {list(want.shape)}"
            continue
        error, size = torch.where(got == want, 0, got - want).norm(), want.nan_to_num(0, 0, 0).norm()
        if not error <= TOLERANCE * size + noise:
            yield f"{name} is off by {error:.1e}, and its norm is {size:.1e}"
