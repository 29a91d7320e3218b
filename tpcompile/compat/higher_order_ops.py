"""Lets a getter that Dynamo traces see where it is, and step out of a higher-order op's body."""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

# AOTAutograd keeps the bodies of these as graphs of their own, and they take no DTensor.
_OPAQUE = (
    *("cond", "switch", "while_loop", "while_loop_stack_output"),
    *("scan", "associative_scan", "map_impl", "flex_attention"),
    *(["invoke_subgraph"] if torch.__version__ < "2.12" else []),  # later compile regions do take one
)


@torch.compiler.assume_constant_result
def leave_bodies() -> bool:
    """Whether Dynamo was in such a body. If so, it traces outside them all until `return_to_bodies`."""
    tracers: list[Any] = InstructionTranslator.current_tx().output.tracers
    opaque = [tracer for tracer in tracers if getattr(tracer.source_target, "__name__", "") in _OPAQUE]
    if opaque:
        tracers.append(opaque[0].parent)
    return bool(opaque)


@torch.compiler.assume_constant_result
def return_to_bodies() -> bool:
    InstructionTranslator.current_tx().output.tracers.pop()
    return True


@torch.compiler.assume_constant_result
def caller_wants_the_gradient() -> bool:
    """Whether the code that called the getter which Dynamo is tracing goes straight on to `.grad`."""
    caller: Any = getattr(InstructionTranslator.current_tx().output.current_tx, "parent", None)
    following = caller and caller.instructions[caller.instruction_pointer]
    return bool(following) and following.opname in ("LOAD_ATTR", "STORE_ATTR") and following.argval == "grad"
