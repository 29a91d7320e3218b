"""One rank's end of the native CPU transport. protocol.h moves the data; this file reports failures."""

import ctypes
import functools
import os
import time
from collections import deque
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
import torch.distributed as dist

from tpcompile.errors import ShardingError

from .agreement import Unavailable, gathered, together
from .build import load_library, source_digest
from .memory import SharedMemory

# The native code knows these by their positions.
KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
REDUCTIONS = ("sum", "max", "min")
REDUCIBLE = (
    torch.float32, torch.float64, torch.bfloat16, torch.float16,
    torch.uint8, torch.int8, torch.int32, torch.int64,
)  # fmt: skip
_OTHER_DTYPES = {x for x in vars(torch).values() if type(x) is torch.dtype} - set(REDUCIBLE)
_DTYPES = (*REDUCIBLE, *sorted(_OTHER_DTYPES, key=str))
_MISMATCH = 2

# Everything that a channel can carry: (kind, reduction, dtype).
CODES: dict[tuple[str, str | None, torch.dtype], int] = {
    (kind, reduction, dtype): k | r << 4 | d << 8
    for k, kind in enumerate(KINDS)
    for r, reduction in enumerate(REDUCTIONS if "reduce" in kind else [None])
    for d, dtype in enumerate(REDUCIBLE if reduction else _DTYPES)
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = load_library()
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.segment_bytes, c_size_t, []),
        (library.channel_open, c_void_p, [c_void_p, c_int, c_int]),
        (library.channel_close, None, [c_void_p]),
        (library.channel_start, c_uint64, [c_void_p, c_uint64, c_void_p, c_void_p, c_size_t, c_void_p]),
        (library.channel_wait, c_int, [c_void_p, c_uint64]),
        (library.channel_describe, None, [c_void_p, c_void_p, c_void_p]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library


class Channel:
    """Collectives match across ranks by the order of their starts, and may be waited for in any order."""

    _handle: int | None = None
    _starts = 0  # never less than the last ticket

    def __init__(self, group: dist.ProcessGroup, timeout: Callable[[], float]) -> None:
        """All ranks of `group` make theirs together. `timeout` gives the seconds that a wait may take."""
        self.ranks, self.rank, self.timeout = dist.get_process_group_ranks(group), group.rank(), timeout
        self._library = library = together(group, _library)
        if len(set(gathered(group, (source_digest(), _DTYPES)))) > 1:
            raise Unavailable("the ranks have different versions of tpcompile or torch")
        if len(self.ranks) > library.max_ranks():
            raise Unavailable(f"shared memory takes {library.max_ranks()} ranks at most")
        self.memory = SharedMemory(group, library.segment_bytes())
        self._start, self._wait, self._process = library.channel_start, library.channel_wait, os.getpid()
        self._in_use: deque[tuple[int, torch.Tensor, torch.Tensor]] = deque()
        self._failure: str | None = None
        together(group, self._open)

    def _open(self) -> None:
        segments = (c_void_p * len(self.ranks))(*(buffer.data_ptr() for buffer in self.memory.buffers))
        self._handle = self._library.channel_open(segments, len(self.ranks), self.rank)
        if self._handle is None:
            raise Unavailable("no thread could be started")

    def __del__(self) -> None:
        if self._handle is not None and self._process == os.getpid():  # a forked child has no thread to end
            self._library.channel_close(self._handle)
            self.memory.leave()

    def start(self, code: int, x: torch.Tensor, result: torch.Tensor, blocks: Any = None) -> int:
        """Returns a ticket. Both tensors are contiguous, and neither may be touched before the wait."""
        if self._failure:
            raise dist.DistBackendError(self._failure)
        # Native code keeps their addresses. Ctrl-C may strike on any line, so they are held first.
        self._starts += 1
        self._in_use.append((self._starts, x, result))
        return self._start(self._handle, code, x.data_ptr(), result.data_ptr(), x.nbytes, blocks)

    def wait(self, ticket: int) -> None:
        if status := self._wait(self._handle, ticket):
            self._keep_waiting(ticket, status)
        in_use = self._in_use
        while in_use and in_use[0][0] <= ticket:
            in_use.popleft()

    def _keep_waiting(self, ticket: int, status: int) -> None:
        """The native wait returns ten times a second, and Python then handles signals."""
        limit, began, me = self.timeout(), time.monotonic(), self.ranks[self.rank]
        gone: set[int] = set()
        while status:
            bits, mismatch = c_uint64(), (c_uint64 * 5)()
            self._library.channel_describe(self._handle, ctypes.byref(bits), mismatch)
            if status == _MISMATCH:
                other = self.ranks[mismatch[0]]
                ours, theirs = _describe(*mismatch[1:3]), _describe(*mismatch[3:])
                fix = "Make the same calls on all ranks, with the same shapes."
                raise ShardingError(self._fail(f"Rank {me} runs {ours}, and rank {other} {theirs}. {fix}"))
            missing = {i for i in range(len(self.ranks)) if bits.value >> i & 1}
            if missing & gone:  # it had left before the last wait, so its part will never come
                problem = f"{self._name(missing & gone)}, which exited or failed. Look for an error there"
            elif missing and time.monotonic() - began > limit:
                problem = f"{self._name(missing)} past the process group's timeout of {limit:g} s"
            else:
                gone = set(filter(self.memory.has_left, missing))
                status = self._wait(self._handle, ticket)
                continue
            raise dist.DistBackendError(self._fail(f"In a collective, rank {me} waited for {problem}."))

    def _fail(self, message: str) -> str:
        self._failure = f"An earlier collective failed on this process group. {message}"
        self.memory.leave()
        return message

    def _name(self, members: set[int]) -> str:
        return " and ".join(f"rank {self.ranks[i]}" for i in sorted(members))


def _describe(code: int, size: int) -> str:
    kind, reduction, dtype = next(key for key, value in CODES.items() if value == code)
    return f"{kind}{f' ({reduction})' if reduction else ''} on {size:,} bytes of {dtype}"
