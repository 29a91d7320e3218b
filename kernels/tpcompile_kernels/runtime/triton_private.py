"""Every import of a Triton name that is not public. Checked against Triton 3.6 and 3.8."""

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


def compile_as_launched(kernel: Any, target: Target, arguments: dict[str, Any]) -> Any:
    """Takes the steps of `JITFunction.run` up to the launch, with a named GPU in place of the driver's."""
    amd = target.amd_architecture
    gpu = GPUTarget("hip", amd, 64) if amd else GPUTarget("cuda", target.capability, 32)
    backend = make_backend(gpu)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    settings, *specialization = kernel._pack_args(backend, arguments, *bind(**arguments))
    return triton.compile(ASTSource(kernel, *specialization), target=gpu, options=vars(settings))


def disassembler_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path
