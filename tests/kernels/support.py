"""Runners, awkward inputs, the accuracy bound and the checks of an op that the kernel tests share."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tpcompile_kernels.runtime import A100, CPU, H100, Interpreter, runner_for

DTYPES = [
    pytest.param(torch.bfloat16, id="bf16"),
    pytest.param(torch.float16, id="fp16"),
    pytest.param(torch.float32, id="fp32"),
]

# With two multiprocessors and a small L2, small problems get the tiles and the order of large ones.
TARGETS = {
    "cpu": CPU,
    "sm90": replace(H100, multiprocessors=2, l2_cache=2**18),
    "sm80": replace(A100, multiprocessors=2, l2_cache=2**18),
}
PLACES = [*TARGETS, *(["cuda"] if torch.cuda.is_available() else [])]


def runner_at(place):
    return runner_for(torch.device("cuda")) if place == "cuda" else Interpreter(TARGETS[place])


class NthCandidate(Interpreter):
    """Takes each kernel's `rank`th candidate tile, wrapping around, and notes what it launches."""

    def __init__(self, target, rank):
        super().__init__(target)
        self.rank, self.launches = rank, []

    def choose(self, kernel, problem, candidates):
        return candidates[self.rank % len(candidates)]

    def launch(self, kernel, programs, **arguments):
        self.launches.append((kernel.__name__, programs))
        super().launch(kernel, programs, **arguments)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def random_tensor(place, dtype, *shape):
    return torch.randn(shape, device="cuda" if place == "cuda" else "cpu").to(dtype)


def _inside_nan(tensor, shape, index):
    """A view of equal values in a larger tensor, so that a stray read poisons the result."""
    return tensor.new_full(shape, torch.nan)[index].copy_(tensor)


def _window(tensor, start):
    shape = [size + 32 for size in tensor.shape[-2:]]
    index = (..., slice(1, 1 + tensor.shape[-2]), slice(start, start + tensor.shape[-1]))
    return _inside_nan(tensor, (*tensor.shape[:-2], *shape), index)


def _every_other_column(tensor):
    return _inside_nan(tensor, (*tensor.shape[:-1], 2 * tensor.shape[-1]), (..., slice(None, None, 2)))


STORAGES = {
    "aligned window": lambda tensor: _window(tensor, 16),
    "unaligned window": lambda tensor: _window(tensor, 1),
    "every other column": _every_other_column,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
}


def far_apart(tensor, dimension, stride):
    """Equal values, with `stride` along one dimension. Pages that are not touched take no memory."""
    strides = list(tensor.stride())
    strides[dimension] = stride
    assert (tensor.shape[dimension] - 1) * stride >= 2**31
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def in_fp64(*tensors):
    return [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in tensors]


def assert_as_accurate(results, pytorch_results, exact_results):
    """Each result is at most twice as far from the fp64 one as PyTorch's, in the 2-norm."""
    triples = zip(results, pytorch_results, exact_results, strict=True)
    for index, (result, pytorch, exact) in enumerate(triples):
        assert (result.shape, result.dtype) == (pytorch.shape, pytorch.dtype)
        error, allowed = (result.double() - exact).norm(), 2 * (pytorch.double() - exact).norm()
        assert error <= allowed, f"result {index} is off by {error:.3g}, and {allowed:.3g} is allowed"


def assert_same_bits(results, expected):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert torch.equal(result, wanted), f"result {index} differs"


def plain_results(workload, inputs, grads):
    """What `workload.fused` should return, from `workload.plain` and autograd."""
    results = list(workload.plain(*inputs))
    if workload.training:
        results += torch.autograd.grad(results, [tensor for tensor in inputs if tensor.requires_grad], grads)
    return results


def assert_fused_matches_plain(workload, runner, store=lambda tensor: tensor):
    """`store` gives each input and gradient its strides."""
    inputs = workload.inputs(getattr(runner, "device", torch.device("cpu")))
    inputs = [store(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in inputs]
    grads = [store(torch.randn_like(result)) for result in workload.plain(*inputs)] * workload.training
    assert_as_accurate(
        workload.fused(runner, inputs, grads),
        plain_results(workload, inputs, grads),
        plain_results(workload, in_fp64(*inputs), in_fp64(*grads)),
    )


def assert_passes_opcheck(op, arguments):
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def assert_equals_reference_and_repeats(op, reference, arguments):
    results = op(*arguments)
    torch.testing.assert_close(results, reference(*arguments), check_stride=True)
    assert_same_bits(pytree.tree_leaves(op(*arguments)), pytree.tree_leaves(results))


def _tensors_among(arguments):
    """The tensors, also those in lists, and a function that puts others in their places."""
    leaves, structure = pytree.tree_flatten(arguments)

    def replaced(tensors):
        remaining = iter(tensors)
        return pytree.tree_unflatten(
            [next(remaining) if torch.is_tensor(x) else x for x in leaves], structure
        )

    return list(filter(torch.is_tensor, leaves)), replaced


def assert_adds_no_guard(op, arguments, dimension=-2):
    """On that dimension of the first tensor. Its size must differ from all unrelated sizes."""
    tensors, replaced = _tensors_among(arguments)
    graph = make_fx(lambda *fakes: op(*replaced(fakes)), tracing_mode="symbolic")(*tensors)
    length = next(iter(graph.graph.nodes)).meta["val"].shape[dimension].node
    assert length.expr.is_Symbol
    assert [guard.expr for guard in length.shape_env.guards if guard.expr.has(length.expr)] == []


def assert_refuses_wrong_shapes(op, arguments, name):
    """Each tensor in turn is made shorter by one in every dimension."""
    tensors, replaced = _tensors_among(arguments)
    for index, tensor in enumerate(tensors):
        smaller = tensor[(slice(1, None),) * tensor.ndim]
        with pytest.raises(ValueError, match=f"^{name}: "):
            op(*replaced([*tensors[:index], smaller, *tensors[index + 1 :]]))
