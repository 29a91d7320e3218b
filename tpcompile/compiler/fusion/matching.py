"""Reads through the many ways in which a graph can express one value. Nothing here adds a guard.

A *spelling* of a value is a node that differs from it only by copies, casts and reshapes that keep the last
dimension. Fusions see every tensor as a matrix, whose columns are that dimension.
"""

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat import aten
from tpcompile_kernels.domain import DTYPES

from ..ir.node import replace_node
from ..ir.ops import CAST
from ..ir.program import arg, is_tensor, mutates, named_arguments, phase_of, tensor_operands, value_of

RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
ADDS = (aten.add.Tensor, aten.add.Scalar)
MULTIPLIES = (aten.mul.Tensor, aten.mul.Scalar)
DIVIDES = (aten.div.Tensor, aten.div.Scalar)
_MAY_BE_NOOP = (aten.alias.default, aten.view.default, aten.expand.default, aten.slice.Tensor)
_KEEP_A_CONSTANT = (*RESHAPES, *_MAY_BE_NOOP, aten.clone.default)
SYMBOLIC_FLOATS = "under dynamic=True, set torch._dynamo.config.specialize_float to keep floats constant"
_LARGEST_PATTERN = 200  # nodes


class FusionDeclined(Exception):
    """The pattern is there, with something in it that the kernel does not do. The message says what."""


def same(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def shape(node: fx.Node) -> torch.Size:
    return value_of(node).shape


def packet_of(node: fx.Node) -> Any:
    """The op without its overload, such as `aten.add`."""
    return getattr(node.target, "overloadpacket", None)


def row_count(node: fx.Node) -> Any:
    return math.prod(shape(node)[:-1])


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def is_forward(node: fx.Node) -> bool:
    return phase_of(node) == "forward"


def drop_idle_views(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _MAY_BE_NOOP and same_sizes(shape(node), shape(arg(node, 0))):
            replace_node(node, arg(node, 0), (x for x in node.users if x.op != "output" and not mutates(x)))


def is_copy(node: fx.Node) -> bool:
    """Casts count, among the dtypes that a kernel computes in fp32 anyway."""
    if node.target is CAST:
        return value_of(node).dtype in DTYPES and value_of(arg(node, 0)).dtype in DTYPES
    return node.target in (aten.alias.default, aten.clone.default)


def keeps_rows(node: fx.Node) -> bool:
    """Whether `node` is its operand again, as a matrix whose columns are the last dimension."""
    if node.target in RESHAPES:
        return same_sizes(shape(node)[-1:] or [1], shape(arg(node, 0))[-1:] or [1])
    return is_copy(node)


def origin(node: fx.Node, through: Callable[[fx.Node], bool] = keeps_rows) -> fx.Node:
    """The first spelling of `node`."""
    while through(node):
        node = arg(node, 0)
    return node


def last_spelling(node: fx.Node, through: Callable[[fx.Node], bool] = keeps_rows) -> fx.Node:
    """Follows the spellings of `node` for as long as each has one reader in its phase."""
    while (user := only_reader(node)) is not None and through(user):
        node = user
    return node


def only_reader(node: fx.Node) -> fx.Node | None:
    users = [user for user in node.users if user.op == "output" or phase_of(user) == phase_of(node)]
    return users[0] if len(users) == 1 else None


def spellings(node: fx.Node, through: Callable[[fx.Node], bool] = keeps_rows) -> list[fx.Node]:
    return [node, *(found for user in node.users if through(user) for found in spellings(user, through))]


def readers(node: fx.Node, *targets: Any, through: Callable[[fx.Node], bool] = keeps_rows) -> list[fx.Node]:
    return sorted({user for x in spellings(node, through) for user in x.users if user.target in targets})


def downstream(seeds: Iterable[fx.Node], accept: Callable[[fx.Node], bool], limit: int) -> Iterator[fx.Node]:
    """In graph order, the nodes that `seeds` reach through accepted ones, until `limit` have been seen."""
    queue = sorted({user for seed in seeds for user in seed.users})
    seen = set(queue)
    while queue and len(seen) < limit:
        if accept(node := heapq.heappop(queue)):
            yield node
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(queue, user)


def other_operand(node: fx.Node, known: fx.Node) -> Any:
    return arg(node, arg(node, 0) is known)


def is_plain_sum(node: fx.Node) -> bool:
    """Whether it adds two tensors, neither of which is broadcast or scaled."""
    if node.target is not aten.add.Tensor or node.kwargs.get("alpha", 1) != 1:
        return False
    return all(is_tensor(x) and same_sizes(shape(x), shape(node)) for x in (arg(node, 0), arg(node, 1)))


def is_vector_for(vector: Any, matrix: fx.Node) -> bool:
    """One value for each column."""
    fits = is_tensor(vector) and same_sizes(shape(vector)[-1:], shape(matrix)[-1:])
    return fits and same(row_count(vector), 1)


def reduced_dims(node: fx.Node) -> set[int]:
    """The dimensions that a reduction runs over, except those of size 1."""
    sizes = shape(arg(node, 0))
    dims = named_arguments(node).get("dim") or range(len(sizes))
    return {dim % len(sizes) for dim in dims if sizes and not same(sizes[dim], 1)}


def reduces_columns(node: fx.Node) -> bool:
    return reduced_dims(node) == {len(shape(arg(node, 0))) - 1}


def reduces_rows(node: fx.Node) -> bool:
    *leading, columns = shape(arg(node, 0))
    rows = {dim for dim, size in enumerate(leading) if not same(size, 1)}
    return reduced_dims(node) == rows and same_sizes(shape(node)[-1:], [columns])


def constant_of(node: Any) -> float | None:
    """The number, if `node` is one or is a tensor filled with one."""
    if not isinstance(node, fx.Node):
        return node if isinstance(node, int | float) else None
    if node.target in _KEEP_A_CONSTANT:
        return constant_of(arg(node, 0))
    if node.target in (aten.cat.default, aten.constant_pad_nd.default):
        padding = [named_arguments(node)["value"]] if node.target is aten.constant_pad_nd.default else []
        numbers = set(map(constant_of, [*tensor_operands(node), *padding]))
        return numbers.pop() if len(numbers) == 1 else None
    if node.target in (aten.full.default, aten.scalar_tensor.default, CAST):
        number = constant_of(arg(node, node.target is aten.full.default))
        if number is not None:
            return torch.tensor(number, dtype=torch.float64, device="cpu").to(value_of(node).dtype).item()
    return None


def is_transpose(node: fx.Node) -> bool:
    if node.target is not aten.permute.default or (ndim := len(shape(node))) < 2:
        return False
    return [dim % ndim for dim in arg(node, 1)] == [*range(ndim - 2), ndim - 1, ndim - 2]


def matrix_of(node: fx.Node, transposed: bool = False) -> tuple[fx.Node, bool]:
    """The matrix behind a product's operand, and whether the operand is its transpose."""
    return matrix_of(arg(node, 0), not transposed) if is_transpose(node) else (origin(node), transposed)


def products_of(node: fx.Node, side: int, transposed: bool = False) -> list[fx.Node]:
    """The backward products whose left (0) or right (1) factor is `node`, or else its transpose."""
    wanted = matrix_of(node, transposed)
    products = readers(
        wanted[0], aten.mm.default, aten.bmm.default, through=lambda x: keeps_rows(x) or is_transpose(x)
    )
    return [x for x in products if not is_forward(x) and matrix_of(arg(x, side)) == wanted]


def outlives(nodes: Iterable[fx.Node], replaced: Collection[fx.Node | None]) -> bool:
    """Whether anything may still need one of `nodes` once `replaced` are gone."""
    seen: set[fx.Node] = set()
    stack = list(nodes)
    while stack:
        if (node := stack.pop()) not in seen and node not in replaced:
            seen.add(node)
            if node.is_impure() or len(seen) > _LARGEST_PATTERN:
                return True
            stack += node.users
    return False
