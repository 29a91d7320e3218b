"""Finds rotary position embeddings (RoPE), however a model writes them.

RoPE is linear in the heads, so running its ops on an identity matrix gives the matrix that it multiplies
by. Each column of cos and sin is replaced by a distinct random number, so that every entry of that matrix
names its source. For a head of 4, `x * cos + rotate_half(x) * sin` gives, with a row for each input column:

     c0    0   s2    0
      0   c1    0   s3
    -s0    0   c2    0
      0  -s1    0   c3

So column 0 pairs with column 2, which is RoPE by halves, and the first half takes `-sin[0:2]`. Any other
pattern than halves or adjacent pairs is not a match.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile.compat import aten

from ..ir.program import arg, is_tensor, named_arguments, tensor_operands, value_of
from .fuser import Fuser
from .matching import SPLITS, downstream, is_copy, is_forward, last_spelling, origin, same, same_sizes, shape

_LEADING = 3  # batch, length and heads, in any order
_PARTS = (*SPLITS, aten.unbind.int)
_SLICES = (aten.slice.Tensor, aten.select.int, *_PARTS)
_ALONG_A_DIM = (*_SLICES, aten.cat.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
_WITHIN_HEADS = (operator.getitem, aten.neg.default, aten.view_as_complex.default, aten.view_as_real.default)
_MAX_HEAD_SIZE, _MAX_NODES = 1024, 48


class RotaryTable(NamedTuple):
    """A tensor that multiplies the heads. `order` says which of their leading dimensions its own are."""

    node: fx.Node
    ndim: int
    order: tuple[int, ...]

    @property
    def sizes(self) -> tuple[Any, ...]:
        return (1,) * (self.ndim - len(shape(self.node))) + tuple(shape(self.node))


class ColumnRange(NamedTuple):
    """Evenly spaced columns of a table."""

    table: RotaryTable
    start: int
    step: int
    sign: int


class Rotation(NamedTuple):
    """Equal for two embeddings that can share their cos and sin. It rotates `size` columns of a head."""

    head_size: int
    size: int
    interleaved: bool
    cos: tuple[ColumnRange, ColumnRange]  # for the first of each pair of columns, and for the second
    sin: tuple[ColumnRange, ColumnRange]

    @property
    def tables(self) -> list[RotaryTable]:
        return [columns.table for columns in (*self.cos, *self.sin)]


class Embedding(NamedTuple):
    heads: fx.Node
    result: fx.Node
    order: tuple[int, ...]  # of the leading dimensions of `heads`, in `result`
    rotation: Rotation


def embeddings(fuser: Fuser) -> Iterator[Embedding]:
    slices = (node for node in fuser.find(*_SLICES, aten.view_as_complex.default) if _is_within_heads(node))
    for heads in dict.fromkeys(origin(arg(node, 0), _leads_to_heads) for node in slices):
        size = shape(heads)[-1] if is_tensor(heads) and len(shape(heads)) == _LEADING + 1 else None
        if isinstance(size, int) and 1 < size <= _MAX_HEAD_SIZE and (found := _Tracer(heads).search()):
            yield found


def _is_within_heads(node: fx.Node) -> bool:
    """Whether the op leaves the leading dimensions as they are."""
    if node.target is operator.getitem:
        return arg(node, 0).target in _PARTS and _is_within_heads(arg(node, 0))
    operands = tensor_operands(node)
    if not operands or len(shape(operands[0])) <= _LEADING:
        return False
    if node.target in _ALONG_A_DIM:
        dims, ndim = named_arguments(node)["dim"], len(shape(operands[0]))
        ndim += node.target is aten.unsqueeze.default
        return all(dim % ndim >= _LEADING for dim in (dims if isinstance(dims, list | tuple) else [dims]))
    if node.target is aten.view.default:
        return len(shape(node)) > _LEADING and same_sizes(
            shape(node)[:_LEADING], shape(operands[0])[:_LEADING]
        )
    return node.target in _WITHIN_HEADS or is_copy(node)


def _reorders_leading(node: fx.Node) -> bool:
    if node.target is not aten.permute.default or len(dims := arg(node, 1)) <= _LEADING:
        return False
    return [dim % len(dims) for dim in dims[_LEADING:]] == list(range(_LEADING, len(dims)))


def _leads_to_heads(node: fx.Node) -> bool:
    """Whether to look through it for the heads. Not a concatenation, which has several operands."""
    return node.target is not aten.cat.default and (_reorders_leading(node) or _is_within_heads(node))


class _Tracer:
    def __init__(self, heads: fx.Node) -> None:
        self._heads, self._size = heads, shape(heads)[-1]
        identity = torch.eye(self._size, dtype=torch.float64, device="cpu")
        self._values: dict[fx.Node, Any] = {heads: identity[:, None, None]}
        self._orders = {heads: tuple(range(_LEADING))}
        self._generator = torch.Generator().manual_seed(0)
        self._tables: dict[RotaryTable, Tensor] = {}
        self._columns: dict[float, tuple[RotaryTable, int]] = {}

    def search(self) -> Embedding | None:
        for node in downstream([self._heads], lambda x: is_forward(x) and self._run(x), _MAX_NODES):
            is_heads = is_tensor(node) and same_sizes(shape(node)[_LEADING:], [self._size])
            if is_heads and (rotation := self._decode(self._values[node][:, 0, 0])):
                return Embedding(self._heads, last_spelling(node, is_copy), self._orders[node], rotation)
        return None

    def _run(self, node: fx.Node) -> bool:
        """Gives `node` a value, if its op is linear in the heads."""
        op: Any = node.target
        known = [x for x in node.all_input_nodes if x in self._values]
        others = [x for x in node.all_input_nodes if x not in self._values]
        order, first = self._orders[known[0]], self._values[known[0]]
        if any(self._orders[x] != order for x in known):
            return False
        if op is aten.mul.Tensor and others and all(map(is_tensor, others)):
            table = self._table(others[0], known[0], order)
            result = None if table is None else first * table
        elif _reorders_leading(node):
            result, order = first, tuple(order[dim] for dim in arg(node, 1)[:_LEADING])
        elif op is aten.view.default and _is_within_heads(node):
            result = first.reshape(*first.shape[:_LEADING], *map(int, shape(node)[_LEADING:]))
        elif is_copy(node):
            result = first
        elif not others and (_is_within_heads(node) or _adds_heads(node)):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.get)
            result = op(*args, **kwargs)
        else:
            return False
        if result is not None:
            self._values[node], self._orders[node] = result, order
        return result is not None

    def _table(self, node: fx.Node, heads: fx.Node, order: tuple[int, ...]) -> Tensor | None:
        table = RotaryTable(node, len(shape(heads)), order)
        sizes = table.sizes
        fits = len(sizes) == table.ndim and all(isinstance(size, int) for size in sizes[_LEADING:])
        pairs = zip(sizes[:_LEADING], shape(heads), strict=False)
        if not fits or not all(same(a, 1) or same(a, b) for a, b in pairs):
            return None
        if table not in self._tables:
            is_complex = value_of(node).is_complex()
            parts = (*sizes[_LEADING:], *[2] * is_complex)
            codes = 2 + torch.rand(parts, dtype=torch.float64, device="cpu", generator=self._generator)
            self._columns |= {code: (table, i) for i, code in enumerate(codes.flatten().tolist())}
            self._tables[table] = torch.view_as_complex(codes) if is_complex else codes
        return self._tables[table]

    def _decode(self, matrix: Tensor) -> Rotation | None:
        """`matrix[i, j]` is what multiplies column `i` in column `j` of the result."""
        size = int((matrix.diagonal() != 1).sum())
        if not size or size % 2 or matrix.is_complex() or matrix.count_nonzero() != self._size + size:
            return None
        columns = torch.arange(size, device="cpu")
        for interleaved in (False, True):
            first, second = columns.view(-1, 2).T if interleaved else columns.view(2, -1)
            cells = ((first, first), (second, second), (second, first), (first, second))
            ranges = [
                found for rows, results in cells if (found := self._as_range(matrix[rows, results].tolist()))
            ]
            if len(ranges) == len(cells):
                return Rotation(self._size, size, interleaved, (ranges[0], ranges[1]), (ranges[2], ranges[3]))
        return None

    def _as_range(self, codes: list[float]) -> ColumnRange | None:
        sign = 1 if codes[0] > 0 else -1
        entries = [self._columns.get(sign * code) for code in codes]
        if entries[0] is None or (second := entries[:2][-1]) is None:
            return None
        table, start = entries[0]
        step = max(1, second[1] - start)
        is_even = entries == [(table, start + i * step) for i in range(len(codes))]
        return ColumnRange(table, start, step, sign) if is_even else None


def _adds_heads(node: fx.Node) -> bool:
    return node.target in (aten.add.Tensor, aten.sub.Tensor) and len(tensor_operands(node)) == 2


def kernel_tables(rotation: Rotation, tokens: tuple[Any, ...], *tables: Tensor) -> list[Tensor]:
    """Cosines and signed sines, for each token or for each position if all sequences share them."""
    parts = []
    for columns, table in zip((*rotation.cos, *rotation.sin), tables, strict=True):
        table = table[(None,) * (columns.table.ndim - table.ndim)]
        table = (torch.view_as_real(table) if table.is_complex() else table).flatten(_LEADING)
        table = table.permute([*map(columns.table.order.index, range(_LEADING)), _LEADING])[:, :, 0]
        part = table[..., columns.start :: columns.step][..., : rotation.size // 2].float()
        parts.append(part if columns.sign > 0 else -part)
    sequences = 1 if all(same(part.shape[0], 1) for part in parts) else tokens[0]
    parts = [part.expand(sequences, tokens[1], -1) for part in parts]
    pairs = (torch.stack(pair, -1 if rotation.interleaved else -2) for pair in (parts[:2], parts[2:]))
    return [pair.reshape(sequences * tokens[1], rotation.size) for pair in pairs]
