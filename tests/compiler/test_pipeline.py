"""The list of stages, and what its runner leaves behind."""

import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import last_report, sharded_copy
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile.backend import compile_graph
from tpcompile.compiler import pipeline
from tpcompile.compiler.ir.program import Program

LEVELS = ["dynamo", "joint", "half", "wrapper"]


def test_the_list_is_in_the_order_in_which_it_runs():
    levels = [stage.level for stage in pipeline.STAGES]
    assert levels == sorted(levels, key=LEVELS.index)
    assert len({stage.name for stage in pipeline.STAGES}) == len(pipeline.STAGES)


def compile_tower(*observers, dynamic=False):
    runners = []

    def watch(runner):
        runners.append(runner)
        runner.observers += observers

    def backend(module, inputs):
        options = {"codegen": "eager", "overlap": "always", "kernels": "triton"}
        return compile_graph(module, inputs, options=options, watch=watch)

    reference = Tower(depth=1)
    torch.compile(sharded_copy(reference, PLAN), backend=backend, dynamic=dynamic)(**reference.inputs())
    return runners[-1].result  # Dynamo may restart the trace


@pytest.mark.quick
@on_ranks(2)
def test_every_stage_is_timed_and_observed_and_adds_no_key_to_a_node():
    names, keys = [], {}

    def observe(end):
        names.append(end.name)
        keys.setdefault(end.name, set()).update(key for node in end.graph.nodes for key in node.meta)

    compile_tower(observe)
    assert names == list(last_report().pass_seconds)
    skipped = {stage.name for stage in pipeline.STAGES} - {name.removesuffix("_forward") for name in names}
    for_adoption = {"adopt_groups", "tidy", "merge_reductions", "lift"}
    for_inductor, for_roles = {"fence", "direct_calls", "exclude_from_capture"}, {"prepare_attention"}
    assert skipped == for_adoption | for_inductor | for_roles
    # PyTorch's CSE adds a key of its own.
    ours = names[names.index("deduplicate") : names.index("cut_forward")]
    assert set().union(*map(keys.get, ours)) == keys["deduplicate"] | {"tpcompile"}


LOAD = """
import pickle, sys
result = pickle.load(sys.stdin.buffer)
print(result.report().to_json())
print(list(result.schedule.facts(result.plan.collectives[0].group)))
"""


@on_ranks(2)
def test_the_result_of_a_compile_opens_in_a_process_without_the_mesh():
    result = compile_tower(dynamic=True)
    assert result.report() == last_report()
    assert result.plan.collectives and result.kernels and result.schedule.records
    if dist.get_rank() == 0:
        environment = os.environ | {"PYTHONHASHSEED": "1234"}
        done = subprocess.run(
            [sys.executable, "-c", LOAD], input=pickle.dumps(result), env=environment, capture_output=True
        )
        facts = list(result.schedule.facts(result.plan.collectives[0].group))
        assert done.stdout.decode() == f"{last_report().to_json()}\n{facts}\n", done.stderr.decode()
    dist.barrier()


def test_a_compiled_graph_keeps_neither_its_example_inputs_nor_its_joint_graph():
    def programs():
        gc.collect()
        return {id(each) for each in gc.get_objects() if type(each) is Program}

    run = torch.compile(lambda x: x.sin() * 2, backend="tpcompile", options={"codegen": "eager"})
    x, before, reports = torch.ones(8), programs(), len(tpcompile.reports())
    run(x)
    example = weakref.ref(x)
    del x
    assert programs() <= before and example() is None
    run(torch.ones(8))
    assert len(tpcompile.reports()) == reports + 1
