"""Runs a launcher once, and writes down what it did as straight-line code: its plan.

A launcher checks its tensors, chooses tiles, lays out grids and specialises kernels, which takes the host
many times as long as a launch. All of that follows from sizes, strides, dtypes and alignment. With its
constants spelt out, the plan of a norm whose `rstd` is unused is:

    def plan(a0, a1, a2, ...):
        t0 = a0; t0_at = t0.data_ptr()
        ...
        if t0_at & 15 != 0 or ...: return otherwise(a0, a1, a2, ...)
        t3 = empty((16, 4096), (4096, 1), torch.bfloat16); t3_at = t3.data_ptr()
        t4_at = allocate(64, stream)
        launch(16, 1, 1, stream, function, ..., t0_at, t1_at, t3_at, t4_at, ...); free(t4_at)
        return (t3, None)
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from . import torch_private as private
from .gpu import Gpu
from .target import AnyTile, Problem, Runner
from .triton_private import TensorMap

LaunchPlan = Callable[..., Any]  # of the launcher's arguments

ALIGNMENT = 16  # all that Triton and the launchers ask of an address
_MAPS_KEPT = 512  # for each operand. The allocator gives a layer the same addresses in step after step.
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_STREAM = object()


@dataclass
class _Buffer:
    """An input or an allocation. Any other tensor is a view of one, or a constant that outlives the call."""

    name: str
    layout: tuple[Any, ...]
    offset: int
    address: int
    bytes: int
    first_line: int | None  # that makes it, unless it is an input
    last_line: int | None
    is_uninitialized: bool = False  # made by `empty`
    needs_tensor: bool = False  # for one of PyTorch's ops, or as a result. A launch takes only an address.


def _layout_of(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype


def record(
    gpu: Gpu,
    launcher: Callable[..., Any],
    arguments: Sequence[Any],
    otherwise: LaunchPlan | None = None,
    is_stale: Callable[[], bool] | None = None,
    unused: Sequence[int] = (),
) -> tuple[Any, LaunchPlan | None]:
    """The result of `launcher(runner, *arguments)`, and its plan unless it read a value from the device.

    The plan is for tensors of the same sizes, strides and dtypes. It leaves a call to `otherwise` if they are
    aligned differently, if another GPU is current, or if it `is_stale`. It gives None for the results that
    are numbered in `unused`.
    """
    recorder = _Recorder(gpu)
    with gpu.current():
        inputs = [recorder.bind(f"a{i}", argument) for i, argument in enumerate(arguments)]
        with recorder.watching():
            result = launcher(recorder, *inputs)
    otherwise = otherwise or functools.partial(launcher, gpu)
    wanted = tuple(None if i in unused else x for i, x in enumerate(result)) if unused else result
    return result, recorder.plan(len(arguments), wanted, otherwise, is_stale)


class _Recorder(Runner):
    def __init__(self, gpu: Gpu) -> None:
        self.target, self._gpu = gpu.target, gpu
        self._buffers: dict[StorageWeakRef, _Buffer] = {}
        self._reads: list[str] = []
        self._mismatches = [f"current_device() != {gpu.device.index}"]
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._is_repeatable = True

    def bind(self, name: str, argument: Any) -> Any:
        """Gives each input a storage object of its own, since inputs that overlap now may not later."""
        if isinstance(argument, list | tuple):
            return [self.bind(f"{name}[{i}]", each) for i, each in enumerate(argument)]
        if not isinstance(argument, Tensor):
            return argument
        x = argument.new_empty(0)
        x.set_(argument.untyped_storage()[:], argument.storage_offset(), argument.shape, argument.stride())
        buffer = self._add(x, is_input=True)
        self._reads.append(f"{buffer.name} = {name}; {buffer.name}_at = {buffer.name}.data_ptr()")
        self._mismatches.append(f"{buffer.name}_at & {ALIGNMENT - 1} != {buffer.address % ALIGNMENT}")
        return x

    def choose(self, kernel: str, problem: Problem, candidates: Sequence[AnyTile]) -> AnyTile:
        return self._gpu.choose(kernel, problem, candidates)

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        launch, passed = self._gpu.driver_call(kernel, programs, _STREAM, arguments)
        launch(*self._now(passed))
        self._lines.append(f"{self._constant(launch)}(*{self._passed(passed)})")

    def _now(self, value: Any) -> Any:
        if isinstance(value, TensorMap):
            return value.encode(value.base.data_ptr())
        if _varies(value) and isinstance(value, tuple):
            return tuple(map(self._now, value))
        return private.current_stream(self._gpu.device.index) if value is _STREAM else value

    def _passed(self, value: Any) -> str:
        """The source of a launch's argument."""
        if isinstance(value, TensorMap):
            encode = functools.lru_cache(_MAPS_KEPT)(self._gpu.current()(value.encode))
            return f"{self._constant(encode)}({self._passed(value.base)})"
        if isinstance(value, Tensor):
            if (buffer := self._buffer_of(value)) is None:
                self._constant(value)  # keeps it alive
                return self._constant(value.data_ptr())
            distance = value.data_ptr() - buffer.address if value.numel() else 0
            return f"{buffer.name}_at" + (f" + {self._constant(distance)}" if distance else "")
        if value is _STREAM:
            return "stream"
        if _varies(value):
            return f"({''.join(f'{self._passed(part)}, ' for part in value)})"
        return self._constant(value)

    @contextmanager
    def watching(self) -> Iterator[None]:
        note = self._note

        class Watcher(private.TorchDispatchMode):
            def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                note(op, args, kwargs or {}, result := op(*args, **(kwargs or {})))
                return result

        with Watcher():
            yield

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """One of PyTorch's ops. A view needs no line, since its users name its place in the buffer."""
        results = private.tree_leaves(result)
        if not _tensors_in((args, kwargs, results)):  # such as `promote_types`
            return
        self._is_repeatable &= all(isinstance(x, Tensor) for x in results)  # or it read a value
        old = {StorageWeakRef(x.untyped_storage()) for x in _tensors_in((args, kwargs))}
        new = [x for x in _tensors_in(results) if StorageWeakRef(x.untyped_storage()) not in old]
        if op.overloadpacket.__name__ in _ALLOCATIONS and result.is_cuda:
            self._add(result).is_uninitialized = True
            self._lines.append("")  # written last, when its uses are known
        elif new or private.writes_in_place(op) or op.namespace != "aten":
            given = [*map(self._operand, args), *(f"{k}={self._operand(x)}" for k, x in kwargs.items())]
            call = f"{self._constant(op)}({', '.join(given)})"
            names = [self._add(x).name if any(x is y for y in new) else "_" for x in results]
            addresses = "".join(f"; {name}_at = {name}.data_ptr()" for name in names if name != "_")
            targets = ", ".join(names) + "," * (not isinstance(result, Tensor))
            self._lines.append(f"{targets} = {call}{addresses}" if new else call)

    def _operand(self, value: Any) -> str:
        """The source of an op's argument, or of the plan's result."""
        if isinstance(value, list | tuple):
            parts = "".join(f"{self._operand(part)}, " for part in value)
            return f"[{parts}]" if isinstance(value, list) else f"({parts})"
        if not isinstance(value, Tensor) or (buffer := self._buffer_of(value)) is None:
            return self._constant(value)
        is_whole = value.storage_offset() == 0 and value.nbytes == buffer.bytes and all(value.stride())
        if buffer.is_uninitialized and not buffer.needs_tensor and is_whole:
            buffer.layout = _layout_of(value)  # so it is allocated as this view
        buffer.needs_tensor = True
        if (_layout_of(value), value.storage_offset()) == (buffer.layout, buffer.offset):
            return buffer.name
        self._is_repeatable &= value.dtype == buffer.layout[2]
        place = tuple(value.shape), value.stride(), value.storage_offset() - buffer.offset
        return f"view({buffer.name}, *{self._constant(place)})"

    def _add(self, x: Tensor, is_input: bool = False) -> _Buffer:
        name, line = f"t{len(self._buffers)}", None if is_input else len(self._lines)
        place = int(x.storage_offset()), x.data_ptr(), x.untyped_storage().nbytes()
        buffer = _Buffer(name, _layout_of(x), *place, line, line)
        self._buffers[StorageWeakRef(x.untyped_storage())] = buffer
        return buffer

    def _buffer_of(self, x: Tensor) -> _Buffer | None:
        buffer = self._buffers.get(StorageWeakRef(x.untyped_storage()))
        if buffer and buffer.last_line is not None:
            buffer.last_line = len(self._lines)
        return buffer

    def _constant(self, value: Any) -> str:
        """Even numbers get a name, so that plans for other sizes have the same source and compile once."""
        if value is None:
            return "None"
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _lifetime(self, buffer: _Buffer) -> tuple[str, str]:
        """The statements that make and free it. Allocating raw memory takes half as long as a tensor."""
        name = buffer.name
        if not buffer.is_uninitialized:
            return "", f"del {name}"
        if buffer.needs_tensor:
            layout = self._constant(buffer.layout)
            return f"{name} = empty(*{layout}); {name}_at = {name}.data_ptr()", f"del {name}"
        if not buffer.bytes:
            return f"{name}_at = 0", "pass"
        return f"{name}_at = allocate({self._constant(buffer.bytes)}, stream)", f"free({name}_at)"

    def plan(self, arguments: int, result: Any, otherwise: LaunchPlan, is_stale: Any) -> LaunchPlan | None:
        # A result that no recorded op made means that the dispatcher did not show us the ops.
        if not self._is_repeatable or not all(map(self._buffer_of, _tensors_in(result))):
            return None
        lines = [*self._lines, f"return {self._operand(result)}"]
        for buffer in self._buffers.values():
            if buffer.first_line is not None and buffer.last_line is not None:
                allocation, release = self._lifetime(buffer)
                lines[buffer.first_line] = allocation + lines[buffer.first_line]
                lines[buffer.last_line] += f"; {release}" if buffer.last_line < len(self._lines) else ""
        parameters = ", ".join(f"a{i}" for i in range(arguments))
        mismatch = " or ".join(self._mismatches + ["is_stale()"] * bool(is_stale))
        body = [
            *self._reads,
            f"if {mismatch}: return otherwise({parameters})",
            f"stream = current_stream({self._gpu.device.index})",
            *lines,
        ]
        source = "\n    ".join([f"def plan({parameters}):", *body])
        names = self._constants | {
            "otherwise": otherwise,
            "is_stale": is_stale,
            "empty": private.empty_strided_cuda,
            "allocate": private.allocate,
            "free": private.free,
            "view": private.reinterpret_tensor,
            "current_device": private.current_device,
            "current_stream": private.current_stream,
        }
        exec(_compiled(source), names)
        return names["plan"]


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<launch plan>", "exec")


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in private.tree_leaves(tree) if isinstance(x, Tensor)]


def _varies(value: Any) -> bool:
    """Whether a launch's argument differs from call to call."""
    if isinstance(value, Tensor | TensorMap) or value is _STREAM:
        return True
    return isinstance(value, tuple) and any(map(_varies, value))
