"""An activation, gated or not, goes into the epilogues of the GEMM before it and of the one in backward."""

from typing import Any, NamedTuple

from torch import Tensor, fx

from tpcompile.compat import aten
from tpcompile_kernels import mlp as kernels
from tpcompile_kernels.mlp.workloads import MlpWorkload

from ..ir.program import arg, is_tensor, tensor_operands, value_of
from .fuser import Fuser
from .matching import (
    FusionDeclined,
    as_rows,
    constant_of,
    is_copy,
    is_forward,
    keeps_rows,
    last_spelling,
    origin,
    outlives,
    packet_of,
    shape,
    spellings,
)
from .probe import ELEMENTWISE, Probe
from .projections import (
    Projection,
    described,
    fuse_gradients,
    is_trained,
    kernel_weights,
    projection_at,
    require_all_columns,
    share_an_input,
)

_CURVES = (aten.sigmoid.default, aten.exp.default, aten.tanh.default, aten.erf.default)


class Activation(NamedTuple):
    """`hidden` is `function(inputs[0])`, times `inputs[1]` if there is one."""

    function: str
    inputs: list[fx.Node]
    hidden: fx.Node
    probe: Probe

    @property
    def name(self) -> str:
        is_silu = self.function == "silu"
        return ("swiglu" if is_silu else "geglu") if self.inputs[1:] else ("silu" if is_silu else "gelu")


def fuse(fuser: Fuser) -> None:
    for gate in dict.fromkeys(map(_only_variable, fuser.find(*_CURVES))):
        if gate is not None and (activation := _activation_of(gate)) is not None:
            with fuser.attempt(activation.name, activation.hidden):
                _replace(fuser, activation)


def _only_variable(node: fx.Node) -> fx.Node | None:
    """What `node` is an element-wise function of."""
    node = origin(node)
    if packet_of(node) not in ELEMENTWISE or projection_at(node):
        return node if is_tensor(node) and shape(node) else None
    operands = [x for x in tensor_operands(node) if constant_of(x) is None]
    variables = set(map(_only_variable, dict.fromkeys(operands))) if _is_shallow(node) else set()
    return variables.pop() if len(variables) == 1 else node


def _is_shallow(node: fx.Node) -> bool:
    """Stops at a residual stream, whose sums would lead back through the whole model."""
    return node.target is not aten.add.Tensor or len(node.users) == 1


def _activation_of(gate: fx.Node) -> Activation | None:
    probe = Probe(gate)
    curves = {name: function(probe.x) for name, function in kernels.ACTIVATIONS.items()}
    plain = None
    for node in probe.explore([gate], "forward"):
        up = list(probe.unknowns(node))
        for name, curve in curves.items():
            if len(up) == 1 and probe.equals(node, curve * probe.value(up[0])):
                return Activation(name, [gate, *up], last_spelling(node, is_copy), probe)
            if not up and plain is None and probe.equals(node, curve):
                plain = Activation(name, [gate], last_spelling(node, is_copy), probe)
    return plain if projection_at(gate) else None


def _replace(fuser: Fuser, activation: Activation) -> None:
    projections = [found for x in activation.inputs if (found := projection_at(x))]
    if len(projections) < len(activation.inputs) or not share_an_input(projections):
        raise FusionDeclined("its gate and up values are not two projections of one input on this rank")
    # Read now: the probe knows the graph as it was.
    incoming, gradients = activation.probe.gradients(activation.hidden, activation.inputs)
    hidden, *saved = _replace_forward(fuser, activation, projections)
    if is_trained(projections):
        with fuser.attempt(f"{activation.name}_backward", activation.hidden):
            exact = [gradient.node for gradient in gradients.values() if not gradient.addends]
            if incoming is None or len(exact) < len(saved):
                raise FusionDeclined("its backward is not just the activation's gradient")
            _replace_backward(fuser, activation, incoming, saved, hidden, exact)
    fuse_gradients(fuser, activation.name, projections)


def _padded(items: list[Any]) -> list[Any]:
    """A pair for the gate and the up projection, with None if there is no up projection."""
    return [*items, None][:2]


def _replace_forward(fuser: Fuser, activation: Activation, projections: list[Projection]) -> list[fx.Node]:
    require_all_columns(projections)
    x = projections[0].x
    fuser.require(
        x,
        kernels.mlp_declines(value_of(x), *_padded(kernel_weights(projections))),
        MlpWorkload,
        training=is_trained(projections),
        hidden=projections[0].features,
        activation=activation.function,
        gated=len(projections) == 2,
        **described(projections),
    )
    save = outlives(activation.inputs, [activation.hidden])

    def forward(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> Any:
        parts = list(zip(projections, weights, biases, strict=True))
        own_weights = _padded([each.own_weight(weight) for each, weight, _ in parts])
        own_biases = _padded([each.own_bias(bias) for each, _, bias in parts])
        results = kernels.mlp_forward(x, *own_weights, *own_biases, activation.function, save)
        return results[: 1 + len(projections)]

    operands = [x, [each.weight for each in projections], [each.bias for each in projections]]
    saved = [node if save else None for node in activation.inputs]
    return fuser.insert(f"{activation.name}_forward", forward, operands, [activation.hidden, *saved])


def _replace_backward(
    fuser: Fuser,
    activation: Activation,
    incoming: fx.Node,
    inputs: list[fx.Node],
    hidden: fx.Node,
    gradients: list[fx.Node],
) -> None:
    if incoming.target is not aten.mm.default:
        raise FusionDeclined("its result's gradient does not come straight from one projection")
    grad_out, w_down = arg(incoming, 0), arg(incoming, 1)
    if reason := kernels.mlp_backward_declines(
        value_of(grad_out), value_of(w_down), *_padded([as_rows(value_of(x)) for x in inputs])
    ):
        raise FusionDeclined(reason)

    def backward(grad_out: Tensor, w_down: Tensor, *saved: Tensor) -> Any:
        return kernels.mlp_backward(
            grad_out, w_down, *_padded(list(map(as_rows, saved))), activation.function
        )

    # The down weight's gradient reads the kernel's copy of `hidden`, so that forward need not save it.
    late_reads = {
        node: [
            user for user in node.users if not is_forward(user) and not keeps_rows(user) and user > grad_out
        ]
        for node in spellings(hidden)
    }
    first = min((user for users in late_reads.values() for user in users), default=None)
    *_, again = fuser.insert(
        f"{activation.name}_backward",
        backward,
        [grad_out, w_down, *inputs],
        [*_padded(gradients), None],
        first,
    )
    for node, users in late_reads.items():
        fuser.substitute(node, again, users)
