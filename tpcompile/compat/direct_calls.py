"""Has Inductor's code call some ops without the dispatcher, which costs more than launching a kernel."""

import hashlib
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves


def call_by_site(op: OpOverload, module: str, table: str) -> None:
    """On a GPU, calls `module.table[name, unused results, digest, *sizes](*arguments)` in place of `op`.

    The digest and the dynamic sizes determine every argument but the tensors' addresses and contents.
    """

    def codegen(node: Any, writeline: Any) -> None:
        wrapper = V.graph.wrapper_code
        if node.get_device().type == "cuda":
            getattr(wrapper, "parent_wrapper", wrapper).add_import_once(f"from {module} import {table}")
            arguments = node.unflatten_args(list(map(_layout_of, node.inputs)), node.constant_args)
            sizes = (x for x in tree_leaves(arguments) if isinstance(x, sympy.Expr))
            symbols = sorted({str(symbol) for size in sizes for symbol in size.free_symbols})
            digest = hashlib.sha256(repr(arguments).encode()).hexdigest()[:16]
            key = ", ".join([repr(op._opname), repr(_unused_results(node)), repr(digest), *symbols])
            node.python_kernel_name = f"{table}[{key}]"
            _trust_results(node)
        writeline(ExternKernelAllocLine(wrapper, node))

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=codegen)


def _unused_results(node: Any) -> tuple[int, ...]:
    results = node.outputs if len(node.op_overload._schema.returns) > 1 else ()
    removed = V.graph.removed_buffers
    return tuple(i for i, x in enumerate(results) if isinstance(x, ir.MultiOutput) and x.name in removed)


def _trust_results(node: Any) -> None:
    """An op and its fake allocate with the same code, and asserting the layout costs as much as a launch."""
    node.codegen_size_asserts = node.codegen_alignment_asserts = lambda wrapper: None
    for result in tree_leaves(node.outputs):
        result.skip_size_stride_alignment_checks = True


def _layout_of(x: Any) -> list[Any]:
    sizes = [V.graph.sizevars.simplify(n) for n in (*x.get_size(), *x.get_stride())]
    return [str(x.get_dtype()), str(x.get_device()), *sizes]


def leave_out(op: OpOverload) -> None:
    """Generates no code for an op that only orders others, since Inductor has scheduled them by then."""
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=lambda node, writeline: None)
