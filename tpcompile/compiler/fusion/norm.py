"""RMSNorm and LayerNorm, with the residual add before them and the sum of gradients after."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from tpcompile.compat import aten
from tpcompile_kernels import norm as kernels
from tpcompile_kernels.norm.workloads import NormWorkload

from ..ir.program import arg, is_tensor, named_arguments, tensor_operands, value_of
from .fuser import Fuser
from .matching import (
    ADDS,
    CAST,
    SYMBOLIC_FLOATS,
    FusionDeclined,
    as_rows,
    constant_of,
    is_copy,
    is_plain_sum,
    is_vector_for,
    keeps_rows,
    last_spelling,
    only_reader,
    origin,
    other_operand,
    outlives,
    reduces_columns,
    row_count,
    same_sizes,
    shape,
)
from .probe import ROW_WISE, Probe

_ROOTS = (aten.rsqrt.default, aten.sqrt.default, aten.pow.Tensor_Scalar)
_STATISTICS = (aten.mean.dim, aten.sum.dim_IntList, aten.var.correction, aten.var_mean.correction)
_STEPS = 4  # ops on either side of the statistic's reduction


@dataclass(frozen=True)
class Norm:
    x: fx.Node
    root: fx.Node
    result: fx.Node
    eps: float
    centered: bool
    probe: Probe
    weight: fx.Node | None = None
    weight_offset: float = 0.0
    bias: fx.Node | None = None

    @property
    def has_residual(self) -> bool:
        return is_plain_sum(self.x)

    @property
    def operands(self) -> list[fx.Node | None]:
        return [*(tensor_operands(self.x) if self.has_residual else (self.x, None)), self.weight, self.bias]

    @property
    def settings(self) -> tuple[Any, ...]:
        return float(self.eps), self.centered, self.weight_offset, value_of(self.result).dtype


def fuse(fuser: Fuser) -> None:
    for root, statistic in _candidates(fuser):
        with fuser.attempt("norm", root):
            _replace(fuser, _read(root, statistic))


def unfused_norms(fuser: Fuser) -> Iterator[Norm]:
    for root, statistic in _candidates(fuser):
        with contextlib.suppress(FusionDeclined):
            yield _read(root, statistic)


def _candidates(fuser: Fuser) -> Iterator[tuple[fx.Node, fx.Node]]:
    for root in fuser.find(*_ROOTS):
        is_root = root.target is not aten.pow.Tensor_Scalar or arg(root, 1) in (0.5, -0.5)
        if is_root and (statistic := next(filter(_is_statistic, _ancestors(root)), None)):
            yield root, statistic


def _read(root: fx.Node, statistic: fx.Node) -> Norm:
    norm = _with_affine(_normalisation(root, statistic))
    for vector in filter(None, dict.fromkeys((norm.weight, norm.bias))):
        norm.probe.assume(vector, rows=1)
    if norm.probe.value(norm.result) is None:
        raise FusionDeclined("it does not compute in bfloat16, float16 or float32")
    return norm


def _ancestors(node: fx.Node) -> Iterator[fx.Node]:
    """The nearest few, along first operands."""
    for _ in range(_STEPS):
        if not node.all_input_nodes:
            return
        node = node.all_input_nodes[0]
        yield (node := origin(node, _is_exact))


def _is_exact(node: fx.Node) -> bool:
    """The norm is of the rounded value, so a cast that narrows stays outside."""
    return keeps_rows(node) and (node.target is not CAST or value_of(node).dtype == torch.float32)


def _is_statistic(node: fx.Node) -> bool:
    return node.target in _STATISTICS and reduces_columns(node) and named_arguments(node)["keepdim"]


def _normalisation(root: fx.Node, statistic: fx.Node) -> Norm:
    padded = origin(arg(root, 0))
    constants = [constant_of(x) for x in padded.args] if padded.target in ADDS else [0.0]
    eps = next((number for number in constants if number is not None), None)
    width = shape(arg(statistic, 0))[-1]
    if eps is None or not isinstance(width, int):
        raise FusionDeclined(f"its epsilon or its width is not a constant; {SYMBOLIC_FLOATS}")
    # A LayerNorm is also the RMSNorm of its centred input, so it is tried first.
    for centered in (True, False):
        for x in _ancestors(statistic):
            if not is_tensor(x) or not same_sizes(shape(x)[-1:], [width]):
                continue
            probe = Probe(x, ROW_WISE, width)
            rows = probe.x - probe.x.mean(1, keepdim=True) if centered else probe.x
            variance = rows.square().mean(1, keepdim=True) + eps
            if probe.equals(padded, variance):
                node: fx.Node | None = root
                while node is not None and probe.value(node) is not None:
                    if probe.equals(node, rows * variance.rsqrt()):
                        return Norm(x, root, last_spelling(node, is_copy), eps, centered, probe)
                    node = only_reader(node)
    raise FusionDeclined("it computes neither RMSNorm nor LayerNorm")


def _vector_step(norm: Norm, op: Any) -> tuple[fx.Node, fx.Node] | None:
    """The next op, if it is `op` with one value for each column, and those values."""
    user = only_reader(node := norm.result)
    if user is None or user.target is not op or user.kwargs:
        return None
    vector = other_operand(user, node)
    is_own = is_vector_for(vector, node) and len(shape(vector)) < max(2, len(shape(node)))
    if not is_own or norm.probe.depends_on_x(vector):
        return None
    return last_spelling(user, is_copy), origin(vector, _is_exact)


def _with_affine(norm: Norm) -> Norm:
    if step := _vector_step(norm, aten.mul.Tensor):
        result, weight = step
        offset = constant_of(arg(weight, 1)) if weight.target in ADDS and not weight.kwargs else None
        if offset is not None and value_of(weight).dtype == torch.float32:
            weight = origin(arg(weight, 0), _is_exact)
        else:
            offset = 0.0
        norm = replace(norm, result=result, weight=weight, weight_offset=float(offset))
    if step := _vector_step(norm, aten.add.Tensor):
        norm = replace(norm, result=step[0], bias=step[1])
    return norm


def _vector(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.flatten()


def _matrix(x: Tensor | None) -> Tensor | None:
    return None if x is None else as_rows(x)


def as_taken(x: Tensor, residual: Any, weight: Any, bias: Any) -> tuple[Tensor, Any, Any, Any]:
    return as_rows(x), _matrix(residual), _vector(weight), _vector(bias)


def _replace(fuser: Fuser, norm: Norm) -> None:
    vectors = [vector for vector in dict.fromkeys((norm.weight, norm.bias)) if vector is not None]
    incoming, gradients = norm.probe.gradients(norm.result, [norm.x, *vectors])
    training = incoming is not None or outlives([norm.root], [norm.result])
    has_residual, operands, settings = norm.has_residual, norm.operands, norm.settings
    fuser.require(
        norm.x,
        kernels.norm_declines(*as_taken(*map(value_of, operands))),
        NormWorkload,
        training=training,
        tokens=row_count(norm.x),
        width=shape(norm.x)[-1],
        centered=norm.centered,
        residual=has_residual,
    )
    _, summed, mean, rstd = fuser.insert(
        "norm_forward",
        lambda *values: kernels.norm_forward(*as_taken(*values), *settings),
        operands,
        [norm.result, norm.x if has_residual else None, None, None],
    )
    if not training:
        return

    def backward(grad: Tensor, addends: list[Tensor], x: Tensor, weight: Any, *statistics: Tensor) -> Any:
        others = sum(map(as_rows, addends[1:]), as_rows(addends[0])) if addends else None
        settings = (norm.centered, norm.weight_offset, norm.bias is not None)
        return kernels.norm_backward(
            as_rows(grad), others, as_rows(x), _vector(weight), *statistics, *settings
        )

    with fuser.attempt("norm_backward", norm.result):
        if norm.x not in gradients:
            raise FusionDeclined("the gradient of its input is not needed, or is not just the norm's")
        own = [
            gradients.get(x) if x and norm.weight is not norm.bias else None for x in (norm.weight, norm.bias)
        ]
        (grad_x, addends), saved = gradients[norm.x], summed if has_residual else norm.x
        replaced = [grad_x, *(None if x is None or x.addends else x.node for x in own)]
        fuser.insert("norm_backward", backward, [incoming, addends, saved, norm.weight, mean, rstd], replaced)
