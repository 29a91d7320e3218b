"""Every private torch name that tpcompile uses, so that a torch upgrade is checked in one place."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch._inductor.inductor_prims  # registers prims.fma and others that the decompositions emit
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._functorch._aot_autograd.descriptors import BackwardTokenAOTOutput
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import profiler as autograd_profiler
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.functions import FloorDiv, Max
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "FakeTensorMode",
    "FloorDiv",
    "Max",
    "OpOverload",
    "OpOverloadPacket",
    "StridedShard",
    "TorchDispatchMode",
    "detect_fake_mode",
    "fx_graph_cse",
    "select_decomp_table",
    "skip_code",
    "tree_leaves",
    "tree_map_only",
]

aten, prims = torch.ops.aten, torch.ops.prims
collectives = torch.ops._c10d_functional
below_autograd = torch._C._AutoDispatchBelowAutograd
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass

# Each backend's fused attention, and its backward.
ATTENTION_OPS = {
    getattr(aten, name).default: getattr(aten, name + "_backward").default
    for name in (
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
}
BOTTOM_RIGHT_CAUSAL_OPS = (aten._scaled_dot_product_flash_attention.default,)


def schema_of(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def is_only_composite(op: OpOverload) -> bool:
    """Whether `op` is just a name for other ops, with no kernel of its own."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op._can_decompose() and not has_kernel("CPU") and not has_kernel("CompositeExplicitAutograd")


def aten_ops() -> list[OpOverload]:
    names = (
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    return [
        getattr(getattr(aten, op), overload or "default")
        for op, _, overload in (n.partition(".") for n in sorted(names))
    ]


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The table behind a module's parameter attributes."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def real_object(traced: Any) -> Any:
    """Dynamo hands some objects, such as a mesh, to constant functions inside a wrapper."""
    return getattr(traced, "real_obj", traced)


def guard_attribute(placeholder: fx.Node, name: str, value: object) -> None:
    """Recompiles when a graph input gains, loses or changes an attribute. None means absent."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    if source is None:
        return
    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        install_guard(source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    else:  # torch 2.11
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.HASATTR))
    if value is not None:
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.EQUALS_MATCH))


def merge_spec_guards(placeholders: Sequence[fx.Node]) -> None:
    """Checks the mesh, placements and whole shape of each of these static DTensors with one quick guard.

    Dynamo's own are several calls into Python for each, on every call of the model, and they leave out the
    whole shape, which a shard does not reveal.
    """
    sources = [node.meta["grapharg"].source for node in placeholders if "grapharg" in node.meta]
    specs, placements, meshes = (
        {AttrSource(source, name) for source in sources} for name in ("_spec", "placements", "device_mesh")
    )

    def is_within(source: Any, roots: set[AttrSource]) -> bool:
        return source in roots or (hasattr(source, "base") and is_within(source.base, roots))

    def is_implied(guard: Any) -> bool:
        source, twin = guard.originating_source, getattr(guard.create_fn, "keywords", {}).get("source_b")
        if twin is not None:  # that two sources hold one object
            return all(x in meshes or is_within(x, placements) for x in (source, twin))
        is_spec_match = source in specs and guard.create_fn is GuardBuilder.DTENSOR_SPEC_MATCH
        return is_spec_match or is_within(source, placements)

    guards = TracingContext.get().guards_context.dynamo_guards.inner
    for guard in [guard for guard in guards if is_implied(guard)]:
        guards.discard(guard)
    for source in sources:
        install_guard(AttrSource(source, "_spec").make_guard(_spec_is_unchanged))


def _spec_is_unchanged(builder: Any, guard: Any) -> None:
    expected = copy.copy(builder.get(guard))
    expected_hash = hash(expected)

    def check(spec: Any) -> bool:
        if spec._hash == expected_hash:
            return True
        hash(spec)  # which it keeps until it is changed
        return spec == expected

    builder.get_guard_manager(guard).add_lambda_guard(
        check, [f"{guard.name} == {expected}"], guard.user_stack
    )


def stand_for_local_tensor(placeholder: Any) -> None:
    """Makes a DTensor input of Dynamo's graph an input for its shard."""
    placeholder.meta["example_value"] = placeholder.meta["example_value"]._local_tensor
    placeholder._dynamo_source = AttrSource(placeholder._dynamo_source, "_local_tensor")
    placeholder.type = None


def with_local_tensors(arguments: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    unwrapped = list(arguments)
    for i in positions:
        unwrapped[i] = unwrapped[i]._local_tensor
    return unwrapped


def forward_outputs(joint: fx.Graph) -> list[Any]:
    output: Any = joint.output_node()
    labelled = zip(output.args[0], output.meta["desc"], strict=True)
    return [
        x
        for x, label in labelled
        if label and not label.is_grad() and not isinstance(label, BackwardTokenAOTOutput)
    ]


def interpret_size(size: sympy.Expr, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    """Evaluates `size` with Python's operators, on ints, SymInts or proxies."""
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), size)


@contextlib.contextmanager
def on_fake_tensors(mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops as they appear in a traced graph, whatever autograd or autocast state is ambient."""
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Computes values in the middle of a compile, whatever modes are ambient."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def process_group_named(name: Any) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def timeout_of(group: torch.distributed.ProcessGroup, device: torch.device) -> Callable[[], float]:
    """Reads the present timeout of `group` on `device` in seconds, without keeping the group alive."""
    options = getattr(group._get_backend(device), "options", None)  # MPI has none
    return lambda: getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds()


def symmetric_memory() -> Any:
    import torch.distributed._symmetric_memory as module

    return module


def is_profiling() -> bool:
    return autograd_profiler._is_profiler_enabled


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Models skip their checks on tensor values when `torch.compiler.is_compiling()`."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def join_fake_world(rank: int, size: int) -> None:
    """A process group of any size in one process. Its collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())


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


JointPass = Callable[[fx.GraphModule], None]
HalfPass = Callable[[fx.GraphModule, bool], None]  # the graph, and whether it is the backward one


def _staging() -> Any:
    return torch._functorch.config.patch(
        enable_autograd_cache=False,  # a hit would skip our passes; Inductor's cache, after them, still works
        force_non_lazy_backward_lowering=True,  # both halves are checked before either runs
        cse=False,  # on a rank with empty shards, two collectives can have equal arguments
    )


class _InductorJointPass(CustomGraphPass):
    def __init__(self, joint_pass: JointPass) -> None:
        self.joint_pass = joint_pass

    def __call__(self, graph: fx.Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        # The bodies of higher-order ops come through here too, without AOTAutograd's input labels.
        if graph.owning_module is not None and all("desc" in node.meta for node in inputs):
            self.joint_pass(graph.owning_module)

    def uuid(self) -> bytes:
        """Inductor's cache keys on the graph that this pass leaves. Only this file's lowerings follow."""
        return get_hash_for_files((__file__,))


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
        return compile_fx_inner(half, half_inputs, **kwargs)

    patches = {
        **settings,
        "joint_custom_pre_pass": _InductorJointPass(joint_pass),
        "reorder_for_locality": False,  # these two would undo the overlap
        "reorder_for_peak_memory": False,
    }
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
        half_pass(half, is_backward)
        half.graph.set_codegen(fx.graph._BoxedCodeGen())  # so that inputs are freed after their last use
        half.recompile()

        def run(arguments: list[Any]) -> Any:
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
