"""Gives PyTorch's own CUDA ops as much meaning as a script's control flow needs.

Small integer and bool results are computed, on the host, with every float on the device read as zero. So
`generate()` counts its tokens and stops, and every comparison of floats finds them equal.
"""

import contextlib
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .device import variable

aten = torch.ops.aten
_LARGEST = 1 << 20  # elements
# Their libraries ask more of a device than the stub has.
_WITHOUT_KERNELS = (
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
    "_grouped_mm",
    "convolution",
    "convolution_backward",
)
# These only handle memory, or only floats. They keep their own speed on the host.
_LEFT_ALONE = ("empty", "resize", "set_", "record_stream", "is_", "mm", "addmm", "bmm", "_foreach", "_fused")
_LEFT_ALONE += ("pow",)  # it passes a number on as a CUDA tensor, which cannot be handed to Python
_libraries = []


def install():
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # of overriding kernels
        for name in _WITHOUT_KERNELS:
            library.impl(name, functools.partial(_only_shapes, getattr(aten, name).default), "CUDA")
        for name in (*_SPECIAL, *_ops_on_both_devices()):
            if not name.startswith((*_WITHOUT_KERNELS, *_LEFT_ALONE)):
                kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(f"aten::{name}", _CUDA)
                run = _SPECIAL.get(name, _with_integers)
                library.impl(name, functools.partial(run, name, kernel), "CUDA", with_keyset=True)


def _ops_on_both_devices():
    cuda, cpu = (set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in ("CUDA", "CPU"))
    names = {name.removeprefix("aten::") for name in cuda & cpu if name.startswith("aten::")}
    return sorted(name for name in names - _SPECIAL.keys() if not _op(name).is_view)


@functools.cache
def _op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _like(device):
    return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _only_shapes(op, *args, **kwargs):
    variable("launches").value += 1
    args, kwargs = tree_map_only(torch.Tensor, _like("meta"), (args, kwargs))
    return tree_map_only(torch.Tensor, _like("cuda"), op(*args, **kwargs))


def _memory_of(x):
    """A CPU tensor over the same bytes."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device=_CPU).set_(same, x.storage_offset(), x.shape, x.stride())


def _is_float(x):
    return x.is_floating_point() or x.is_complex()


def _values_of(x):
    if x.is_cuda and _is_float(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=_CPU)
    return _memory_of(x).clone()


def _on_host(name, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, _values_of, (args, kwargs))
    return _op(name)(*args, **{key: x for key, x in kwargs.items() if key != "generator"})


def _tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _can_compute(*trees):
    return not variable("capturing").value and all(x.numel() <= _LARGEST for x in _tensors_in(trees))


def _numbers_as_tensors(name, args):
    """Python is handed the 2 of `x * 2` as a number, and the kernel takes it only as a tensor."""
    for parameter, x in zip(_op(name)._schema.arguments, args, strict=False):
        if isinstance(x, int | float) and isinstance(parameter.type, torch.TensorType):
            x = torch.tensor(x, dtype=torch.result_type(_tensors_in(args)[0], x), device=_CPU)
        yield x


def _with_integers(name, kernel, keys, *args, **kwargs):
    if name.startswith(("nonzero", "masked_select", "unique", "_unique", "bincount")) and not kwargs:
        torch.cuda.current_stream().synchronize()  # their sizes depend on values
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, _on_host(name, args, kwargs))
    result = kernel.call_boxed(keys, *_numbers_as_tensors(name, args), **kwargs)
    results = _tensors_in(result)
    if not all(map(_is_float, results)) and _can_compute(args, results):
        with contextlib.suppress(IndexError, RuntimeError):  # an index that a Triton kernel never wrote
            for x, values in zip(results, _tensors_in(_on_host(name, args, kwargs)), strict=True):
                _memory_of(x).copy_(values)
    return result


def _copy(name, kernel, keys, *args):
    target, source, *others = _numbers_as_tensors(name, args)
    result = kernel.call_boxed(keys, target, source, *others)
    if target.numel() and _can_compute(target):
        _memory_of(target).copy_(_memory_of(source) if _is_float(target) else _values_of(source))
    return result


def _view_as(name, kernel, keys, x, dtype):
    """The bytes of floats are zeros too, since the ranks compare them."""
    if _is_float(x) and dtype == torch.uint8 and _can_compute(x):
        _memory_of(x).zero_()
    return kernel.call_boxed(keys, x, dtype)


def _item(name, kernel, keys, x):
    number = kernel.call_boxed(keys, x)
    return 0.0 if _is_float(x) else number


def _equal(name, kernel, keys, x, y):
    return x.shape == y.shape and (bool((x == y).all()) or _is_float(x))  # large ones are not compared


_SPECIAL = {"copy_": _copy, "_local_scalar_dense": _item, "equal": _equal, "view.dtype": _view_as}
_CPU, _CUDA = torch.device("cpu"), torch._C.DispatchKey.CUDA
