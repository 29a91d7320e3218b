"""A rank's memory over one step, from that of each of its graphs."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import fx, nn

from tpcompile.compat import tree_leaves
from tpcompile.compat.dtensors import shard_of
from tpcompile.compiler.cost.memory import Lifetimes, bytes_of
from tpcompile.compiler.cost.ops import is_alias
from tpcompile.compiler.cost.products import is_heavy_op
from tpcompile.compiler.ir.node import info
from tpcompile.compiler.ir.program import tensor_operands, value_of

from .transfers import ParameterInput

OPTIMIZER_STATES = 2  # AdamW's, in the parameter's dtype


class Memory(NamedTuple):
    """In bytes. Gradients grow as activations are freed, so `peak` is not the sum of the others."""

    parameters: int  # with the buffers
    gradients: int
    optimizer: int
    activations: int  # saved for backward
    peak: int
    gathered: int  # the most that weights take at once, while they are gathered along a data axis


class Use(NamedTuple):
    """What graphs allocate, beyond their inputs. Buckets aside, each figure is linear in the depth."""

    forward_peak: int = 0
    saved: int = 0
    early_peak: int = 0  # in the first half of backward, while most activations are there
    late_peak: int = 0  # in the second, when most gradients are
    gradients: int = 0  # of parameters
    returned: int = 0  # by a forward that has no backward, such as a cache
    gathered: int = 0  # as in `Memory`


def estimate_memory(model: nn.Module, inputs: object, use: Use) -> Memory:
    """For a step that starts without gradients, as after `zero_grad()`."""
    held = _bytes_of([*model.parameters(), *model.buffers()])
    trained = _bytes_of(p for p in model.parameters() if p.requires_grad)
    gradients = min(trained, use.gradients)
    optimizer, peak = OPTIMIZER_STATES * gradients, max(use.forward_peak, use.early_peak, use.late_peak)
    peak += held + optimizer + _bytes_of(tree_leaves(inputs))
    return Memory(held, gradients, optimizer, use.saved, peak, use.gathered)


def in_sequence(uses: Sequence[Use]) -> Use:
    """Each graph runs beside what earlier ones saved, and its backward beside later ones' gradients."""
    total = Use()
    for use in reversed(uses):
        total = Use(
            max(use.forward_peak, use.saved + total.forward_peak),
            use.saved + total.saved,
            max(use.early_peak + total.gradients, use.saved + total.early_peak),
            max(use.late_peak + total.gradients, use.saved + total.late_peak),
            use.gradients + total.gradients,
            use.returned + total.returned,
            max(use.gathered, total.gathered),
        )
    return total


def use_of(
    halves: Mapping[str, fx.Graph], parameters: Mapping[str, ParameterInput], fuses: bool, follows: bool
) -> Use:
    """`fuses` is as for `Lifetimes`. A graph that `follows` another counts the inputs that it saves."""
    if "forward" not in halves:
        return Use()
    life = Lifetimes(fuses)
    life.follow(halves["forward"], {})
    end = life.now  # of forward
    if "backward" not in halves:
        totals = life.totals()
        return Use(max(totals), returned=totals[end], gathered=_gathered(life, halves))
    life.follow(halves["backward"], {x.name: x for x in halves["forward"].output_node().all_input_nodes})
    totals = life.totals()
    middle = (end + len(halves["backward"].find_nodes(op="placeholder")) + life.now) // 2
    saved = sum(size for buffer, size in life.sizes.items() if life.born[buffer] < end < life.dies[buffer])
    inputs = halves["forward"].find_nodes(op="placeholder")
    gradients = _bytes_of(
        value_of(x) for x in inputs if x.name in parameters and parameters[x.name].is_trained
    )
    kept = {*map(_input_behind, halves["forward"].output_node().all_input_nodes)} if follows else ()
    held = _bytes_of(value_of(x) for x in kept if x and x.name not in parameters)
    peaks = max(totals[: end + 1]), saved, max(totals[end : middle + 1]), max(totals[middle:])
    return Use._make([*(figure + held for figure in peaks), gradients, 0, _gathered(life, halves)])


def _gathered(life: Lifetimes, halves: Mapping[str, fx.Graph]) -> int:
    """Counts the gathered buckets, and the weights that are unpacked from them."""
    nodes = set[fx.Node]()
    for node in (node for half in halves.values() for node in half.nodes):
        planned, operands = info(node).collective, tensor_operands(node) or node.all_input_nodes
        if planned:
            is_gathered = planned.is_weight and planned.kind == "all_gather"
        else:
            is_gathered = bool(operands) and nodes.issuperset(operands) and not is_heavy_op(node)
        if is_gathered:
            nodes.add(node)
    only = copy.copy(life)
    only.sizes = {buffer: size * (buffer in nodes) for buffer, size in life.sizes.items()}
    return max(only.totals())


def _input_behind(node: fx.Node) -> fx.Node | None:
    while is_alias(node.target):
        node = node.all_input_nodes[0]
    return node if node.op == "placeholder" else None


def _bytes_of(values: Iterable[object]) -> int:
    return bytes_of([shard_of(x) for x in values if isinstance(x, torch.Tensor)])
