"""Runs our passes inside AOTAutograd and Inductor."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import (
    BackwardTokenAOTOutput,
    InputMutationAOTOutput,
    PlainAOTOutput,
)
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import InvalidCxxCompiler, TritonMissing
from torch._inductor.utils import clone_preserve_strides, get_donated_idxs
from torch._ops import OpOverload

from . import caches
from .cuda_graphs import capture_patches, leaving_out_of_capture
from .patches import without_autograd_cache
from .provenance import tell_listener

JointPass = Callable[[fx.GraphModule], None]
HalfPass = Callable[[fx.GraphModule, bool], None]  # the graph, and whether it is the backward one


def forward_outputs(joint: fx.Graph) -> list[Any]:
    output: Any = joint.output_node()
    labelled = zip(output.args[0], output.meta["desc"], strict=True)
    return [x for x, label in labelled if label and not _is_of_backward(label)]


def numbered_outputs(joint: fx.Graph) -> dict[int, Any]:
    """By their places among the outputs of Dynamo's graph."""
    output: Any = joint.output_node()
    labelled = zip(output.args[0], output.meta.get("desc", ()), strict=False)
    return {label.idx: x for x, label in labelled if isinstance(label, PlainAOTOutput)}


def _is_of_backward(label: Any) -> bool:
    while hasattr(label, "base"):  # the size of a DTensor does not say whether that is a gradient
        label = label.base
    return label.is_grad() or isinstance(label, BackwardTokenAOTOutput)


def overwritten_inputs(joint: fx.Graph) -> list[fx.Node]:
    """Those that AOTAutograd writes to after forward."""
    labels = joint.output_node().meta.get("desc", ())
    written = [label.mutated_input for label in labels if isinstance(label, InputMutationAOTOutput)]
    return [node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written]


def seconds_in_inductor() -> float:
    """Lowering, scheduling and building code, over all compiles of this process. Tracing is not included."""
    return sum(torch._dynamo.utils.compilation_time_metrics.get("compile_fx_inner", ()))


def inductor_modes() -> dict[str, Any]:
    return {"default": {}} | dict(torch._inductor.list_mode_options())


def inductor_wrapper_is_python() -> bool:
    return not (torch._inductor.config.cpp_wrapper or torch._inductor.config.fx_wrapper)


def lower_as_collective(op: OpOverload, function: Callable[..., Any], is_wait: bool) -> None:
    """Has Inductor treat `op` as one of its own starts or waits, and call `function` with no dispatcher.

    It then keeps the starts in order, drops none, and reuses no input before the wait.
    """
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering

    base: Any = ir._WaitKernel if is_wait else ir._CollectiveKernel
    name = op.name().replace("::", "_")

    class DirectCall(base):
        def codegen(self, wrapper: Any) -> None:
            wrapper.add_import_once(f"from {function.__module__} import {function.__name__} as {name}")
            self.python_kernel_name = name
            wrapper.generate_extern_kernel_alloc(self)

    @register_lowering(op, type_promotion_kind=None)
    def lower(x: Any, *arguments: Any) -> Any:
        if is_wait:
            DirectCall.create_wait(op, x)
            return x
        return ir.TensorBox.create(DirectCall.create_out_of_place(op, base.require_contiguous(x), *arguments))


@contextlib.contextmanager
def _staging() -> Iterator[None]:
    caches.forget_earlier_jobs()
    settings = torch._functorch.config.patch(
        force_non_lazy_backward_lowering=True,  # both halves are checked before either runs
        cse=False,  # on a rank with empty shards, two collectives can have equal arguments
    )
    with settings, without_autograd_cache():
        yield


class _InductorJointPass(CustomGraphPass):
    def __init__(self, joint_pass: JointPass) -> None:
        self.joint_pass = joint_pass

    def __call__(self, graph: fx.Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        # The bodies of higher-order ops come through here too, without AOTAutograd's input labels.
        if graph.owning_module is not None and all("desc" in node.meta for node in inputs):
            self.joint_pass(graph.owning_module)

    def uuid(self) -> str:
        """Inductor's cache keys on the graph that this pass leaves. Our lowerings come after that."""
        return caches.SOURCE_DIGEST


def _as_traced(given: Any, traced: Any) -> Any:
    """Where Inductor only gave a saved tensor's dimension of size 1 another stride, AOTAutograd still
    replaces all its strides by those of the first call, and backward then fails at any other length.
    """
    if not isinstance(given, torch.Tensor) or not isinstance(traced, torch.Tensor) or given is traced:
        return given
    sizes, ours, theirs = (
        [x if isinstance(x, int) else x.node.hint for x in numbers]
        for numbers in (traced.shape, traced.stride(), given.stride())
    )
    return traced if all(n == 1 or a == b for n, a, b in zip(sizes, ours, theirs, strict=True)) else given


def _allow_retain_graph() -> None:
    """Backward is compiled before `retain_graph` is known, and AOTAutograd refuses it after any donation."""
    if donated := get_donated_idxs():
        donated.clear()  # in place, since AOTAutograd holds the list twice


def _with_copies_if_retained(backward: Callable[..., Any], donated: list[int]) -> Callable[..., Any]:
    """Inductor's backward writes over the donated inputs: the saved tensors that nothing else refers to."""

    def run(arguments: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for position in donated:
                arguments[position] = clone_preserve_strides(arguments[position])
        return backward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compile_with_inductor(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    joint_pass: JointPass,
    half_pass: HalfPass,
    settings: Mapping[str, Any],
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_half(half: fx.GraphModule, half_inputs: Any, **kwargs: Any) -> Any:
        if is_backward := kwargs.get("is_backward", False):
            traced = (node.meta.get("val") for node in half.graph.find_nodes(op="placeholder"))
            half_inputs = list(map(_as_traced, half_inputs, traced))
        half_pass(half, is_backward)
        donated = list(get_donated_idxs() or ()) if is_backward else []
        with caches.with_full_key(half, donated), leaving_out_of_capture(half):
            code = compile_fx_inner(half, half_inputs, **kwargs)
        tell_listener(code, is_backward)
        if not donated or kwargs.get("cudagraphs"):  # a CUDA graph would not take copies at new addresses
            return code
        _allow_retain_graph()
        return _with_copies_if_retained(code, donated)

    patches = {
        **settings,
        **capture_patches(settings),
        "joint_custom_pre_pass": _InductorJointPass(joint_pass),
        "reorder_for_locality": False,  # these two would undo the overlap
        "reorder_for_peak_memory": False,
    }
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        # Otherwise each process picks the order of a reduction by timing, and replicas differ in their bits.
        patches["deterministic"] = True
    with _staging():
        # With no `decompositions=`: even Inductor's own table would make it bypass its cache.
        compiled: Any = compile_fx(module, inputs, inner_compile=compile_half, config_patches=patches)
    return compiled


def compile_op_by_op(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    joint_pass: JointPass,
    half_pass: HalfPass,
    decompositions: dict[Any, Any],
) -> Callable[..., Any]:
    def partition(joint: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Any:
        joint_pass(joint)
        return min_cut_rematerialization_partition(joint, joint_inputs, **kwargs)

    def compile_half(half: fx.GraphModule, _: Any, is_backward: bool = False) -> Any:
        _allow_retain_graph()  # nothing here writes over a saved tensor
        half_pass(half, is_backward)
        half.graph.set_codegen(fx.graph._BoxedCodeGen())  # so that inputs are freed after their last use
        half.recompile()

        def run(arguments: list[Any]) -> Any:
            # As in Inductor's code, autograd must not take an output for a view of a collective's buffer.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return half.forward(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def compile_inference(graph: fx.GraphModule, graph_inputs: Any) -> Any:
        joint_pass(graph)
        return compile_half(graph, graph_inputs)

    with _staging():
        return aot_autograd(
            partition_fn=partition,
            fw_compiler=compile_half,
            bw_compiler=functools.partial(compile_half, is_backward=True),
            inference_compiler=compile_inference,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )(module, list(inputs))


_WITHOUT_INDUCTOR = 'or compile with options={"codegen": "eager"}, which runs each op by itself.'


def missing_tool(error: BaseException) -> str | None:
    """The message for an error that says that Inductor lacks a tool."""
    if isinstance(error, InvalidCxxCompiler):
        return f"Inductor found no working C++ compiler. Install g++, name one in CXX, {_WITHOUT_INDUCTOR}"
    if isinstance(error, TritonMissing):
        return f"Inductor needs Triton on a GPU, and found none. Run pip install triton, {_WITHOUT_INDUCTOR}"
    return None
