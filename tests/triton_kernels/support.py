"""Runners, awkward inputs and the accuracy bound that the kernel tests share."""

from dataclasses import replace

import pytest
import torch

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
    return [None if tensor is None else tensor.double() for tensor in tensors]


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
