"""Has a process group add 16-bit partial sums in fp32. By itself it rounds after each addition."""

import torch
import torch.distributed as dist
from torch import fx

from tpcompile.compat import on_fake_tensors, prims
from tpcompile.compiler.ir.node import collective_of, replace_node
from tpcompile.compiler.ir.program import Program, arg, insert_before, is_wait, named_arguments, value_of
from tpcompile.layout import Axis
from tpcompile.shards import accumulator_type

_CONVERT = prims.convert_element_type.default


def widen_sum(program: Program, start: fx.Node, axis: Axis) -> None:
    """`start` is a collective that stays with the process group."""
    arguments, result = named_arguments(start), value_of(start)
    if arguments.get("reduce_op") != "sum" or not _needs_fp32(result, axis.size):
        return
    (wait,), sent = filter(is_wait, start.users), arg(start, 0)
    with on_fake_tensors(program.fake_mode):
        widened, start.meta["val"] = value_of(sent).float(), result.float()
    start.update_arg(0, insert_before(start, _CONVERT, (sent, torch.float32), widened))
    total = insert_before(wait.next, _CONVERT, (wait, result.dtype), value_of(wait), like=wait)
    replace_node(wait, total)
    wait.meta["val"] = value_of(start)
    collective_of(start).is_widened = True


def _needs_fp32(x: torch.Tensor, ranks: int) -> bool:
    if accumulator_type(x.dtype) == x.dtype or ranks < 3:  # two values are rounded once anyway
        return False
    if dist.is_initialized() and dist.get_backend() == "fake":  # it stands for GPUs
        return False
    if x.device.type == "cpu":
        return True
    # It doubles the traffic, so it follows the setting that lets one GPU's products reduce in 16 bits.
    name = "bf16" if x.dtype == torch.bfloat16 else "fp16"
    return not getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")
