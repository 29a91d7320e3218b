"""Every import of a Triton name that is not public. Checked against Triton 3.6 to 3.9."""

import copy
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter as stock
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from .target import Target

InterpretedFunction = stock.InterpretedFunction
InterpreterBuilder = stock.InterpreterBuilder
PatchScope = stock._LangPatchScope
ReduceScan = stock.ReduceScanOpInterface
TensorHandle = stock.TensorHandle
builder = stock.interpreter_builder
numpy_dtype = stock._get_np_dtype
patch_language = stock._patch_lang
to_kernel_argument = stock._implicit_cvt

OPTIONS = {"enable_fp_fusion": True}  # for every kernel. Triton 3.9 warns that its default will change.


class _Source(ASTSource):
    """Parsed by one thread at a time, since `ast.parse` is not thread-safe in early Python 3.11 and 3.12."""

    _parsing = threading.Lock()

    def make_ir(self, *arguments: Any) -> Any:
        with self._parsing:
            return super().make_ir(*arguments)


class Specialization:
    """What `JITFunction.run` would compile for a launch, with a named GPU in place of the driver's."""

    def __init__(self, kernel: Any, target: Target, arguments: dict[str, Any]) -> None:
        amd = target.amd_architecture
        self._gpu = GPUTarget("hip", amd, 64) if amd else GPUTarget("cuda", target.capability, 32)
        backend = make_backend(self._gpu)
        arguments = (OPTIONS | arguments) | {
            "debug": arguments.get("debug", kernel.debug) or triton.knobs.runtime.debug,
            "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
        }
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        self._options, *specialization = kernel._pack_args(backend, arguments, *bind(**arguments))
        self._source = _Source(kernel, *specialization)
        self.key = f"{self._gpu.arch} {self._source.hash()} {self._options.hash()}"

    def compile(self) -> Any:
        """The result lands in Triton's cache on disk, where a real launch finds it."""
        return triton.compile(self._source, target=self._gpu, options=vars(self._options))


def disassembler_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path


class DriverCall(NamedTuple):
    """A launch as Triton's C code takes it, after all the work of its Python launcher.

    `arguments` are nested tuples. Each `TensorMap` in them stands for what its `encode` returns.
    """

    launch: Callable[..., None]
    arguments: tuple[Any, ...]


class TensorMap(NamedTuple):
    base: Any  # the tensor
    encode: Callable[[int], Any]  # from the address of such a tensor


class _Address(int):
    def data_ptr(self) -> int:
        return int(self)


def driver_call(kernel: Any, programs: int, stream: object, arguments: dict[str, Any]) -> DriverCall:
    """Compiles and loads the kernel, and launches nothing.

    Each release orders the C arguments differently, so they are read off a copy of its own launcher.
    """
    binary = kernel.run(grid=(programs,), warmup=True, **(OPTIONS | arguments))
    launcher, values = copy.copy(binary.run), [arguments[name] for name in kernel.arg_names]
    launch, seen = launcher.launch, list[tuple[Any, ...]]()
    launcher.launch = lambda *passed: seen.append(passed)
    maps = list[TensorMap]()
    if descriptors := [value for value in values if isinstance(value, TensorDescriptor)]:
        from triton.backends.nvidia.driver import wrap_handle_tensordesc

        formats = binary.metadata.tensordesc_meta
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
        launcher.launch = wrap_handle_tensordesc(launcher.launch, binary.src.signature, formats)
        maps = [TensorMap(x.base, _encoder(x, each)) for x, each in zip(descriptors, formats, strict=True)]
    launcher(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *values)

    def with_maps(value: Any) -> Any:
        if isinstance(value, tuple | list):
            parts = list(map(with_maps, value))
            return value if all(a is b for a, b in zip(parts, value, strict=True)) else tuple(parts)
        return maps.pop(0) if type(value).__name__ == "PyCUtensorMap" else value

    call = DriverCall(launch, with_maps(seen[0]))
    assert not maps
    return call


def _encoder(descriptor: TensorDescriptor, metadata: Any) -> Callable[[int], Any]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.6 has no third argument
    template = copy.copy(descriptor)
    template.base = None  # or the encoder would keep the tensor alive

    def encode(address: int) -> Any:
        moved = copy.copy(template)
        moved.base = _Address(address)
        return make_tensordesc_arg(moved, metadata, *unused)[0]

    return encode
