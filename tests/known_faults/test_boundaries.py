"""What comes into a graph from outside is read as what it is: split, partial, missing or still in flight."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as unwaited
from torch.distributed.tensor import Partial, Replicate
from torch.distributed.tensor.parallel import RowwiseParallel

import tpcompile
from tests.support.checks import assert_close, assert_gradients_close, compiled, grid, sharded_copy, tp_mesh
from tests.support.dtensors import ON_A_GRID, ON_A_LINE, SHAPE, Block, placed
from tests.support.pool import extended, on_ranks


def check_gradients(mesh, spec, all_placements, compile_it):
    def function(x):
        return tpcompile.shard(x.sin(), mesh, spec), tpcompile.shard(x.exp(), mesh, spec)

    run, gradient = compiled(function) if compile_it else function, torch.randn(SHAPE)
    for placements in all_placements:
        x = torch.randn(SHAPE, requires_grad=True)
        used, _ = run(x)
        used.backward(placed(gradient, mesh, placements))
        assert_close(x.grad, x.cos() * gradient, f"with a gradient in {placements}")


@pytest.mark.parametrize("compile_it", [True, False])
@pytest.mark.parametrize(
    "spec",
    [("tp", None, None), *(extended((None, axis, None)) for axis in ("tp", None))],
    ids=str,
)
@on_ranks(2)
def test_an_output_takes_a_gradient_in_any_placement_or_none(spec, compile_it):
    check_gradients(tp_mesh(), spec, ON_A_LINE, compile_it)


@pytest.mark.extended
@pytest.mark.parametrize("compile_it", [True, False])
@pytest.mark.parametrize("spec", [(("tp", "dp"), None, None), ("dp", None, "tp")], ids=str)
@on_ranks(4)
def test_gradients_on_a_grid(spec, compile_it):
    check_gradients(grid(), spec, ON_A_GRID, compile_it)


def late(collective):
    """On the first rank, the result is still on its way for a while."""
    time.sleep(0.2 * dist.get_rank())
    return collective()


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@pytest.mark.parametrize("as_dtensor", [False, extended(True)])
@on_ranks(2)
def test_an_unwaited_collective_is_waited_for(as_dtensor, codegen):
    def unfinished(x):
        if as_dtensor:
            partial = placed(x, tp_mesh(), [Partial()])
            return late(functools.partial(partial.redistribute, placements=[Replicate()], async_op=True))
        return late(functools.partial(unwaited.all_reduce, x / 2, "sum", tp_mesh()))

    reference = Block()
    model = sharded_copy(
        reference, {"up": "colwise", "down": RowwiseParallel(use_local_output=not as_dtensor)}
    )
    run = compiled(model, codegen=codegen)
    # A graph that was compiled for a finished tensor comes first, and then one that has just been compiled.
    for is_late in (False, True, True, False):
        x, gradient = torch.randn(2, *SHAPE)
        finished = (
            functools.partial(placed, mesh=tp_mesh(), placements=[Replicate()]) if as_dtensor else torch.clone
        )
        got, want = run((unfinished if is_late else finished)(x)), reference(x)
        got.backward((unfinished if is_late else finished)(gradient))
        want.backward(gradient)
        assert_close(got, want)
        assert_gradients_close(model, reference)
