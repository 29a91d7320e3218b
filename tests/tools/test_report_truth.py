"""`reports()` and `tpcompile explain` say what the profiler sees in a real run."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tpcompile_cli
from tests.support.checks import compiled, last_report
from tests.support.pool import on_ranks
from tests.support.profiling import profile_step
from tpcompile.api.options import Options
from tpcompile.tools.explain.explanation import explain
from tpcompile.tools.explain.hardware import HARDWARE
from tpcompile.tools.loading.calling import loss_in, shard_model, split_batch
from tpcompile.tools.loading.loader import load
from tpcompile.tools.scenario import Scenario

from .meshes import mesh_of

MODELS = Path(__file__).with_name("report_models.py")
TRANSPORTS = ("process_group", "peer")
MEMORY_ERROR = 0.15
extended = pytest.mark.extended


def scenario_of(name, batch=4, length=128, mesh=None, **changes):
    model = f"{MODELS}:{name}" if name.isidentifier() else name
    return Scenario(model, mesh or {"tp": 2}, batch=batch, length=length, **changes)


def rows(collectives):
    return [(each.phase, each.kind, each.bytes) for each in collectives]


def run_for_real(scenario, options, collectives, peak):
    """`collectives` and `peak` are explain's, which are those of the first rank."""
    mesh = mesh_of(scenario)
    loaded = load(scenario, seed=0, mesh=mesh)
    shard_model(loaded, mesh, scenario)
    args, kwargs = split_batch(loaded.inputs, mesh, scenario)
    model = compiled(loaded.model, **options)

    def forward():
        with torch.set_grad_enabled(not scenario.inference):
            output = model(*args, **kwargs)
        return None if scenario.inference else loss_in(output)

    if (loss := forward()) is not None:
        loss.backward()
    del loss
    model.zero_grad()
    seen, report = profile_step(forward), last_report()
    assert seen.collectives == rows(report.collectives)
    assert seen.transports == [each.transport for each in report.collectives]
    assert set(seen.transports) == {options["transport"].replace("auto", "peer")}
    assert seen.calls_of_the_group == seen.transports.count("process_group")
    if dist.get_rank() == 0 and collectives is not None:
        assert seen.collectives == collectives
    if dist.get_rank() == 0 and peak:
        held = (*model.parameters(), *model.buffers(), *args, *kwargs.values())
        measured = seen.peak + sum(
            getattr(x, "to_local", x.detach)().untyped_storage().nbytes() for x in held
        )
        if log := os.environ.get("MEMORY_LOG"):
            with open(log, "a") as file:
                print(scenario, options, f"{measured:,} B, error {peak / measured - 1:+.1%}", file=file)
        assert abs(peak / measured - 1) <= MEMORY_ERROR, f"estimated {peak:,} B, measured {measured:,} B"


@on_ranks(2)
def on_two_ranks(**arguments):
    run_for_real(**arguments)


@on_ranks(4)
def on_four_ranks(**arguments):
    run_for_real(**arguments)


def check(scenario, transport, memory=False, **options):
    """Returns the kinds of collective, so that a case can show that it has what it is there for."""
    options = {"codegen": "eager", "kernels": "torch", "transport": transport} | options
    explanation = explain(scenario, HARDWARE["cpu"], options=Options(**options))
    collectives = rows(explanation.step.collectives)
    peak = explanation.memory.peak - explanation.memory.optimizer if memory else None
    on_all = on_two_ranks if scenario.ranks == 2 else on_four_ranks
    on_all(scenario=scenario, options=options, collectives=collectives, peak=peak)
    return explanation


def kinds(explanation):
    return {each.kind for each in explanation.step.collectives}


def either(first):
    return [pytest.param(each, marks=() if each == first else extended) for each in TRANSPORTS]


@pytest.mark.parametrize("transport", either("peer"))
def test_sequence_parallelism_with_uneven_heads(transport):
    explanation = check(scenario_of("uneven_heads", 2, 9, sequence_parallel=True), transport)
    assert kinds(explanation) == {"all_reduce", "all_gather", "reduce_scatter"}


@pytest.mark.parametrize("transport", either("process_group"))
def test_token_parts(transport):
    scenario = scenario_of("gated", 2, 9, sequence_parallel=True, dtype="bfloat16")
    explanation = check(scenario, transport, overlap="always")
    assert kinds(explanation) >= {"reduce_scatter", "all_to_all"}
    assert any("part 2 of" in each.cause for each in explanation.step.collectives)


@pytest.mark.parametrize("transport", either("peer"))
def test_inference(transport):
    explanation = check(scenario_of("gated", inference=True), transport, memory=transport == "peer")
    assert {each.phase for each in explanation.step.collectives} == {"forward"}


@extended
def test_a_mesh_of_two_axes():
    explanation = check(scenario_of("gated", mesh={"dp": 2, "tp": 2}), "process_group", memory=True)
    assert {each.axis for each in explanation.step.collectives} == {"dp", "tp"}


@extended
def test_the_report_of_two_axes_in_shared_memory():
    """Its buckets are not those of `explain`, which plans for the process group."""
    options = {"codegen": "eager", "kernels": "torch", "transport": "peer"}
    scenario = scenario_of("gated", mesh={"dp": 2, "tp": 2})
    on_four_ranks(scenario=scenario, options=options, collectives=None, peak=None)


@pytest.mark.parametrize(
    "name, mesh, roles",
    [
        pytest.param("gated", {"dp": 2, "tp": 2}, {"fully_shard": ("dp",)}, marks=extended),
        ("wide", {"dp": 2}, {"fully_shard": ("dp",)}),
        pytest.param("small", {"dp": 2}, {"data_parallel": ("dp",)}, marks=extended),
        pytest.param("uneven_heads", {"cp": 2}, {"context_parallel": ("cp",)}, marks=extended),
    ],
)
def test_roles(name, mesh, roles):
    explanation = check(scenario_of(name, mesh=mesh, **roles), "process_group", memory=True)
    assert {each.axis for each in explanation.step.collectives} == set(mesh)


@extended
def test_inductor_over_the_process_group():
    check(scenario_of("gated", 2, 9, sequence_parallel=True), "process_group", codegen="inductor")


@extended
def test_layers_that_explain_does_not_compile():
    assert check(scenario_of("very_deep"), "peer", memory=True).shortening


def test_memory_of_a_few_tokens():
    memory = check(scenario_of("gated", 1, 4), "auto", memory=True).memory
    assert memory.parameters > 10 * memory.activations


@extended
@pytest.mark.parametrize("codegen", ["eager", "inductor"])
@pytest.mark.parametrize(
    "scenario, largest",
    [
        pytest.param(scenario_of("small"), "activations", id="activations"),
        pytest.param(scenario_of("wide", 1, 8), "parameters", id="parameters"),
        pytest.param(scenario_of("many_words"), "activations", id="logits"),
        pytest.param(scenario_of("deep", dtype="bfloat16", sequence_parallel=True), "activations", id="bf16"),
    ],
)
def test_memory(scenario, largest, codegen):
    # `explain` plans for the process group, where backward holds more while it hides the repeated gathers.
    transport = "process_group" if scenario.sequence_parallel else "auto"
    memory = check(scenario, transport, memory=True, codegen=codegen).memory
    assert getattr(memory, largest) == max(memory.activations, memory.parameters)


@extended
@pytest.mark.parametrize("codegen", ["eager", "inductor"])
def test_memory_of_a_llama_that_returns_its_logits(codegen, tmp_path):
    sizes = {"vocab_size": 2048, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 384, "bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    check(scenario_of(str(tmp_path)), "auto", memory=True, codegen=codegen)


@pytest.mark.extended
def test_the_command_against_a_job_with_default_options(tmp_path):
    scenario, path = scenario_of("gated"), tmp_path / "explained.json"
    flags = ["--mesh", "tp=2", "--batch", "4", "--length", "128", "--hardware", "cpu", "--json", str(path)]
    assert tpcompile_cli.main(["explain", scenario.model, *flags]) == 0
    explained = json.loads(path.read_text())
    (graph,), memory = explained["graphs"], explained["memory"]
    on_two_ranks(
        scenario=scenario,
        options={"codegen": "inductor", "transport": "auto"},
        collectives=[(each["phase"], each["kind"], each["bytes"]) for each in graph["collectives"]],
        peak=memory["peak"] - memory["optimizer"],
    )
