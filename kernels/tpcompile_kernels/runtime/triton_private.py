"""Every import of a Triton name that is not public. Checked against Triton 3.6 and 3.8."""

import threading
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter as stock
from triton.runtime.jit import create_function_from_signature

from tpcompile_kernels.runtime.target import Target

InterpretedFunction = stock.InterpretedFunction
InterpreterBuilder = stock.InterpreterBuilder
PatchScope = stock._LangPatchScope
Reduction = stock.ReduceScanOpInterface
TensorHandle = stock.TensorHandle
builder = stock.interpreter_builder
numpy_dtype = stock._get_np_dtype
patch_language = stock._patch_lang
to_kernel_argument = stock._implicit_cvt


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
        arguments = arguments | {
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
