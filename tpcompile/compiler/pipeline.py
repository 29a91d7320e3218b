"""Every stage of the compiler, in order. `runner.py` runs, times and dumps them."""

from tpcompile.compat.cuda_graphs import NOT_CAPTURED

from .context.attention import prepare_attention
from .cost.machine import machine_of
from .cost.weights import window_bytes
from .dynamo import graph_inputs
from .dynamo.call_checks import add_compile_facts, check_calls, read_call_facts
from .dynamo.cuda_graphs import choose_cuda_graphs, mark_cache_static
from .dynamo.dropout import expose_attention_dropout
from .dynamo.dtensor_info import read_dtensor_info
from .dynamo.experts import find_experts
from .dynamo.higher_order_ops import inline_regions, separate_function_outputs
from .dynamo.lazy_peer_setup import connect_peers
from .dynamo.marks import apply_recorded_marks, apply_xla_marks, make_process_groups
from .dynamo.shared_views import return_bases, take_views
from .dynamo.specialize import specialize
from .dynamo.unread_outputs import watch_unread_outputs
from .dynamo.unused_outputs import fill_gradients, keep_backward_uncompiled
from .fusion.passes import choose_carriers, fuse, fuse_collectives
from .importing.adoption.groups import adopt_groups, report_foreign
from .importing.adoption.lift import lift
from .importing.adoption.merge import merge_reductions
from .importing.adoption.tidy import tidy
from .importing.canonicalize import canonicalize, deduplicate
from .importing.capture import capture
from .importing.experts.groups import group_experts
from .importing.flex.stand_in import hide_flex, restore_flex
from .importing.randomness import note_randomness, share_randomness
from .ir.program import Half, Program, is_foreign_collective
from .lowering.bucket import bucket
from .lowering.direct_calls import shorten_op_calls
from .lowering.dispatch import dispatch_tokens
from .lowering.invariants import verify_half, verify_layouts
from .lowering.localize import localize
from .lowering.partitioning import anchor_backward, drop_anchors, keep_old_values
from .lowering.prefetch import prefetch
from .lowering.repeat import plan_repeats, recompute
from .lowering.replicas import equalize_replicas
from .lowering.reshard import find_gathered_outputs, insert_moves
from .lowering.schedule import record_schedule
from .lowering.transport import choose_transport, lower_transport, record_peer_access
from .lowering.waste import find_waste
from .overlap.chunking.choice import chunk
from .overlap.cuda_graphs import can_overlap, ops_on_the_host
from .overlap.fence import fence_waits
from .overlap.order import order_collectives
from .overlap.schedule import schedule
from .sharding.propagate import propagate
from .stage import Stage, on_dynamo, on_half, on_joint, wrapper


def has_mesh(program: Program) -> bool:
    return bool(program.mesh.axes)


def is_annotated(program: Program) -> bool:
    """The graph is one device's, with annotations that say where data lives."""
    return has_mesh(program) and not program.is_adopted


def splits_tokens(program: Program) -> bool:
    return bool(program.token_axes)


def is_adopted(program: Program) -> bool:
    """The graph is one rank's already, as that of a DTensor model is."""
    return has_mesh(program) and program.is_adopted


def has_only_own_collectives(program: Program) -> bool:
    return not has_mesh(program) and any(map(is_foreign_collective, program.graph.nodes))


def uses_inductor(program: Program) -> bool:
    return program.options.codegen == "inductor"


def reshard(program: Program) -> None:
    """One stage, so that the graph after it has every move."""
    insert_moves(program)
    equalize_replicas(program)


def overlap(half: Half) -> None:
    program = half.program
    overlaps = bool(program.options.overlap) and can_overlap(half.graph, program.result)
    schedule(half.graph, machine_of(program), overlaps, window_bytes(program.bucket_bytes, half.phase))


def exclude_from_capture(half: Half) -> None:
    half.module.meta[NOT_CAPTURED] = ops_on_the_host(half.graph, half.program.result)


STAGES: list[Stage] = [
    # Dynamo's graph, in which DTensors and calls such as SDPA are still whole.
    on_dynamo(inline_regions),
    on_dynamo(separate_function_outputs),
    on_dynamo(read_call_facts),  # before the rewrites that depend on the rank or on what is dynamic
    on_dynamo(graph_inputs.check_weight_writes),
    on_dynamo(apply_recorded_marks),
    on_dynamo(graph_inputs.find_converted_inputs),
    on_dynamo(apply_xla_marks),
    on_dynamo(read_dtensor_info),  # before parameters become their shards
    on_dynamo(graph_inputs.trace_local_parameters),
    on_dynamo(graph_inputs.trace_awaited_inputs),
    on_dynamo(expose_attention_dropout),
    on_dynamo(find_experts),
    on_dynamo(choose_cuda_graphs),
    on_dynamo(return_bases),
    # AOTAutograd traces forward and backward as one graph of ATen ops.
    on_joint(capture),
    on_joint(deduplicate),
    on_joint(group_experts),
    on_joint(note_randomness),
    on_joint(adopt_groups, has_only_own_collectives),
    on_joint(choose_transport, has_mesh),
    # An annotated graph gets a layout for every tensor, and moves between layouts.
    on_joint(share_randomness, is_annotated),
    on_joint(canonicalize, is_annotated),
    on_joint(hide_flex, is_annotated),
    on_joint(prepare_attention, splits_tokens),
    on_joint(propagate, is_annotated),
    on_joint(reshard, is_annotated),
    on_joint(find_gathered_outputs, is_annotated),
    on_joint(find_waste, is_annotated),
    # An adopted graph's collectives become such moves.
    on_joint(tidy, is_adopted),
    on_joint(merge_reductions, is_adopted),
    on_joint(lift, is_adopted),
    # From here on both are alike. Up to `localize`, every rank has the same graph.
    on_joint(chunk, has_mesh),
    on_joint(bucket, is_annotated),
    on_joint(dispatch_tokens, is_annotated),
    on_joint(order_collectives, has_mesh),
    on_joint(plan_repeats, is_annotated),
    on_joint(prefetch, is_annotated),
    on_joint(verify_layouts, has_mesh),
    on_joint(record_schedule, has_mesh),
    on_joint(localize, has_mesh),
    # This rank's graph of shards.
    on_joint(choose_carriers),
    on_joint(fuse),
    on_joint(recompute, is_annotated),
    on_joint(restore_flex, is_annotated),
    on_joint(record_peer_access, has_mesh),
    on_joint(keep_old_values),
    on_joint(anchor_backward),
    # PyTorch's partitioner cuts the graph into forward and backward. Each goes through these, then Inductor.
    on_half("cut", drop_anchors),
    on_half("overlap", overlap),
    on_half("verify", lambda half: verify_half(half.graph, half.program.result.plan, half.phase)),
    on_half("report_foreign", report_foreign),
    on_half("fuse_collectives", fuse_collectives),
    on_half("transport", lower_transport),
    on_half("fence", fence_waits, uses_inductor),
    on_half("direct_calls", shorten_op_calls, uses_inductor),
    on_half("exclude_from_capture", exclude_from_capture, uses_inductor),
    # The wrappers of the compiled call, innermost first.
    wrapper(keep_backward_uncompiled),
    wrapper(add_compile_facts),
    wrapper(connect_peers),  # communicates, so it lies inside the checks
    wrapper(fill_gradients),
    wrapper(take_views),
    wrapper(graph_inputs.await_inputs),
    wrapper(graph_inputs.unwrap_parameters),
    wrapper(check_calls),  # sees the arguments as `read_call_facts` saw them
    wrapper(specialize),  # catches the checks' mismatch, and calls again
    wrapper(make_process_groups),  # which the checks use
    wrapper(mark_cache_static),
    wrapper(watch_unread_outputs),
    wrapper(graph_inputs.convert_inputs),
    wrapper(graph_inputs.track_weights),  # all inside it see plain tensors
]
