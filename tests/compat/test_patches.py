"""What tpcompile changes in torch lasts for one compile, and reaches no other thread or model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._functorch import aot_autograd
from torch.distributed import distributed_c10d as c10d

import tpcompile.backend
from tests.support.checks import assert_close, assert_gradients_close, compiled, sharded_copy
from tests.support.pool import on_ranks
from tpcompile.compat import patches

TRAINING = """
import torch
import torch.distributed as dist
from torch._dynamo import eval_frame
from torch._functorch import aot_autograd
from torch._inductor import compile_fx
from torch._inductor.scheduler import Scheduler
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.fx.experimental import proxy_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


def state():
    owners = aot_autograd, compile_fx, proxy_tensor, Scheduler, torch.compiler
    functions = {(x.__name__, name): f for x in owners for name, f in vars(x).items() if callable(f)}
    return functions | {"is_compiling": torch.compiler.is_compiling()}


def note_strategy(code, strategy):
    skipped.append(code)
    set_strategy(code, strategy)


before, skipped, set_strategy = state(), [], eval_frame.set_code_exec_strategy
eval_frame.set_code_exec_strategy = note_strategy

import tpcompile

dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
mesh, x = dist.init_device_mesh("cpu", (2,)), torch.randn(3, 4)
ours = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
tpcompile.parallelize(ours, mesh, example_inputs=(x,))
adopted = parallelize_module(torch.nn.Linear(4, 8), mesh, ColwiseParallel())
for model in ours, adopted:
    torch.compile(model, backend="tpcompile", options={"codegen": "eager"})(x).sum().backward()
assert len(tpcompile.reports()) == 2
after = state()
assert not (changed := [key for key in before if after[key] is not before[key]]), changed
assert DTensor.__tensor_unflatten__.__code__ not in skipped
"""


def test_torch_is_as_it_was_after_training():
    """In a new process, which can look at torch before tpcompile is imported."""
    result = subprocess.run([sys.executable, "-c", TRAINING], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_other_threads_call_the_original():
    def uses_cache():
        with torch._functorch.config.patch(enable_autograd_cache=True):
            return aot_autograd.should_use_local_autograd_cache()

    with patches.without_autograd_cache(), ThreadPoolExecutor(1) as other:
        assert not uses_cache()
        assert other.submit(uses_cache).result()
    assert uses_cache()


@on_ranks(2)
def test_backward_inside_a_compiled_function():
    """Dynamo fails on the code that wraps gradients of several shapes, if it gets to see it."""

    def step(model, x):
        model(x).sin().sum().backward()

    reference = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 6))
    model, run = sharded_copy(reference, {"0": "colwise", "2": "rowwise"}), compiled(step, fullgraph=False)
    for x in torch.randn(3, 4), torch.randn(5, 4):
        run(model, x)
        step(reference, x)
    assert_gradients_close(model, reference)


@on_ranks(4)
def test_a_group_that_has_yet_to_be_made_is_in_no_list():
    def function(x):
        ids = [0, 3, 2, 1]  # with groups that no mesh of the tests has
        return torch.ops.tpcompile.dynamo_mark_sharding(x, ids, [2, 2], "None", "(0, 1)").sin()

    def compile_only(module, inputs):
        tpcompile.backend.compile_graph(module, inputs, options={"codegen": "eager"})
        return module

    def listed():
        world = c10d._world
        return [set(x) for x in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config)]

    before, x = listed(), torch.randn(4, 4)
    function(x.clone())
    torch.compile(function, backend=compile_only)(x)
    assert listed() == before
    assert_close(compiled(function)(x), x.sin())
    added = [now - earlier for now, earlier in zip(listed(), before, strict=True)]
    assert all(groups == added[0] for groups in added)
