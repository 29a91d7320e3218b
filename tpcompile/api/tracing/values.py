"""Says what a fake tensor holds, for the few whose values a forward reads.

Each op is noted as it is traced, and none runs until a value is asked for. Then only the ops that lead to it
run, on the example inputs and the buffers. Weights are never read, so ranks agree whatever theirs hold, and
a float that is computed from them is made up. For a router that means random scores, and from there on real
`topk`, counts and indices, which fit each other as the model's code expects.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpcompile.compat import (
    OpOverload,
    is_fake,
    memory_of,
    on_real_tensors,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from tpcompile.compat.modes import without_function_overrides

_MOST_ELEMENTS = 1 << 24  # a tensor that is larger than this, and than every input, is made up
_CACHE_BYTES = 1 << 27
# A loop that waits for a float to become small or large would never end on numbers between 0 and 1. So
# while forward reaches no new weight, made-up floats go through these magnitudes.
_MAGNITUDES = (1.0,) * 8 + (1e-30, 1e4)
_MOST_GUESSES_IN_A_ROW = 500


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views hold from one write to the next. With no `compute`, that is made up."""

    number: int
    nbytes: int = 0
    compute: Callable[..., Tensor] | None = None  # gives the values of `region`, from `arguments`
    arguments: tuple[Any, ...] = ()
    region: "_View | None" = None
    before: "_Memory | None" = None  # holds the rest
    magnitude: float | None = None

    def sources(self) -> list["_Memory"]:
        read = [x.memory for x in tree_leaves(self.arguments) if isinstance(x, _Operand)]
        return [memory for memory in (*read, self.before) if memory and memory.compute]


class _View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(x: Tensor) -> "_View":
        return _View(x.dtype, tuple(x.shape), x.stride(), x.storage_offset())  # type: ignore[arg-type]

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class _Operand:
    """A tensor as it was when an op read it."""

    memory: _Memory
    view: _View


def is_static(x: Tensor) -> bool:
    return x.layout == torch.strided and all(type(size) is int for size in (*x.shape, *x.stride()))


class Values:
    def __init__(self, inputs: list[Tensor]) -> None:
        self._limit = max([_MOST_ELEMENTS, *(x.numel() for x in inputs if _has_values(x))])
        self._memories: dict[Any, _Memory] = {}
        self._cache: dict[_Memory, torch.UntypedStorage] = {}
        self._numbers, self._cached_bytes, self._guesses_in_a_row = itertools.count(), 0, 0

    def assign(self, fake: Tensor, real: Tensor) -> None:
        """`fake` has the values of `real`, if that has any."""
        if _has_values(real):
            self._write(fake, real.cpu, (), None)

    def read(self, fake: Tensor) -> Tensor:
        """A real tensor on the CPU, which must not be written to."""
        operand = self._operand(fake)
        with on_real_tensors(), without_function_overrides(), torch.no_grad(), torch.random.fork_rng([]):
            if self._cached_bytes > _CACHE_BYTES:
                self._cache, self._cached_bytes = {}, 0
            waiting = [operand.memory] if operand.memory.compute else []
            while waiting:  # a chain of writes can be deeper than Python's stack
                if missing := [memory for memory in waiting[-1].sources() if memory not in self._cache]:
                    waiting += missing
                elif (memory := waiting.pop()) not in self._cache:
                    self._cache[memory] = self._computed(memory)
                    self._cached_bytes += memory.nbytes
            return self._value(operand)

    def run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Traces a call on fake tensors, and notes how to compute what it writes."""
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        arguments = tree_map_only(Tensor, self._operand, (args, kwargs))
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name.startswith("new_") or name.endswith("_like"):  # they read only a shape and a dtype
            arguments = (self._constant(arguments[0][0].view), *arguments[0][1:]), arguments[1]
        for place in _written_arguments(op, args, kwargs):
            for i, x in enumerate(tree_leaves((args, kwargs)[isinstance(place, str)][place])):
                self._write(x, _replay(op, i, place), arguments, self._operand(x).memory)
        views_a_constant = op.is_view and not is_fake(args[0])
        for i, x in enumerate(tree_leaves(result)):
            if isinstance(x, Tensor) and (views_a_constant or memory_of(x) not in self._memories):
                self._write(x, _replay(op, i, None), arguments, self._memories.get(memory_of(x)))
        return result

    def _operand(self, x: Tensor) -> _Operand:
        if not is_static(x):
            return _Operand(_Memory(0), _View(x.dtype, (self._limit + 1,), (1,), 0))  # as if too large
        if not is_fake(x):  # a constant, or a tensor that the model holds as a plain attribute
            return _Operand(self._memory(x, None if x.is_meta else x.cpu, (), None), _View.of(x))
        if memory_of(x) not in self._memories:  # a weight, as a rule
            self._memories[memory_of(x)], self._guesses_in_a_row = _Memory(next(self._numbers)), 0
        return _Operand(self._memories[memory_of(x)], _View.of(x))

    def _constant(self, like: _View) -> _Operand:
        view = like._replace(strides=(0,) * len(like.shape), offset=0)
        return _Operand(_Memory(0, like.dtype.itemsize, lambda: torch.zeros(()), (), view), view)

    def _write(self, x: Tensor, compute: Any, arguments: tuple[Any, ...], before: _Memory | None) -> None:
        if x.layout == torch.strided:
            self._memories[memory_of(x)] = self._memory(x, compute, arguments, before)

    def _memory(self, x: Tensor, compute: Any, arguments: tuple[Any, ...], before: _Memory | None) -> _Memory:
        leaves = tree_leaves(arguments)
        operands = [leaf for leaf in leaves if isinstance(leaf, _Operand)]
        is_symbolic = not is_static(x) or any(isinstance(a, torch.SymInt | torch.SymFloat) for a in leaves)
        nbytes = 0 if is_symbolic else x.untyped_storage().nbytes()
        is_large = nbytes > self._limit * x.element_size() or any(self._is_large(a.view) for a in operands)
        is_activation = _is_inexact(x.dtype) and any(
            _is_inexact(a.view.dtype) and not a.memory.compute for a in operands
        )
        if is_symbolic or is_large or is_activation:
            return _Memory(next(self._numbers))
        return _Memory(next(self._numbers), nbytes, compute, arguments, _View.of(x), before)

    def _is_large(self, view: _View) -> bool:
        return math.prod(n for n, step in zip(view.shape, view.strides, strict=True) if step) > self._limit

    def _computed(self, memory: _Memory) -> torch.UntypedStorage:
        assert memory.compute and memory.region
        if memory.before and memory.before.compute:
            storage = self._cache[memory.before].clone()
        else:
            storage = torch.zeros(memory.nbytes, dtype=torch.uint8).untyped_storage()
        arguments = tree_map_only(_Operand, self._value, memory.arguments)
        torch.default_generator.manual_seed(memory.number)
        # It may be a GPU's op, or may refuse made-up operands. Its result is then zeros.
        with contextlib.suppress(RuntimeError, IndexError):
            region = memory.region.on(storage)
            once = tuple(slice(None if stride else 1) for stride in region.stride())
            region[once].copy_(memory.compute(*arguments).expand(region.shape)[once])
        return storage

    def _value(self, operand: _Operand) -> Tensor:
        memory, view = operand.memory, operand.view
        if memory.compute:
            return view.on(self._cache[memory])
        if self._is_large(view) or not _is_inexact(view.dtype):
            return torch.zeros((), dtype=view.dtype).expand(view.shape)
        if memory.magnitude is None:
            if self._guesses_in_a_row == _MOST_GUESSES_IN_A_ROW:
                raise TimeoutError("a loop in forward does not end on made-up activations")
            memory.magnitude = _MAGNITUDES[self._guesses_in_a_row % len(_MAGNITUDES)]
            self._guesses_in_a_row += 1
        generator = torch.Generator().manual_seed(memory.number + 7919 * view.offset)
        return (memory.magnitude * torch.rand(view.shape, generator=generator)).to(view.dtype)


def _has_values(x: Tensor) -> bool:
    return type(x) is Tensor and not x.is_meta and is_static(x)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[int | str]:
    """By position or by keyword, as the call gives them."""
    written = [(i, a.name) for i, a in enumerate(schema_of(op).arguments) if a.is_write]
    places: list[int | str] = [i for i, _ in written if i < len(args) and args[i] is not None]
    return places + [name for _, name in written if kwargs.get(name) is not None]


def _replay(op: OpOverload, number: int, place: int | str | None) -> Callable[..., Tensor]:
    """Gives one tensor of the op's results, or of the argument at `place` that it writes."""

    def compute(args: Any, kwargs: Any) -> Tensor:
        if schema_of(op).is_mutable:
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        result = op(*args, **{name: x for name, x in kwargs.items() if name != "generator"})
        if place is None and op.overloadpacket.__name__.removeprefix("new_").startswith("empty"):
            result.zero_()  # alike on all ranks
        return tree_leaves(result if place is None else (args, kwargs)[isinstance(place, str)][place])[number]

    return compute
