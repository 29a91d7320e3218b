"""One rank's view of a group's buffers, and the names under which the ops find groups."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpcompile_kernels.collective import buffer
from tpcompile_kernels.collective.clocks import clock_for, napping_clock
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import forget_plans


class MissingRankError(RuntimeError):
    def __init__(self, rank: int, missing: int, timeout: float | None) -> None:
        """Without a `timeout`, the missing rank is known to be gone."""
        problem = (
            f"waited in a collective for rank {missing}, which exited or failed. Look for an error there."
            if timeout is None
            else f"waited {timeout:g} s in a collective for rank {missing}. It ended, is stuck, or made a "
            "different call. Look at that rank's log, or raise the timeout if it is only slow."
        )
        super().__init__(f"rank {rank} {problem} This group cannot be used again.")
        self.missing = missing


@dataclass(frozen=True)
class Link:
    """What the protocols assume about the interconnect. All ranks of a group need the same."""

    chunk_bytes: int = 2**13  # the least that is worth a flag and a fence of its own
    hop_bytes: int = 3 * 2**19  # what a rank could send in the time that one more exchange costs


class Peers:
    """`buffers` holds each rank's zeroed bytes as this process maps them. `timeout` is in seconds.

    All ranks make the same calls in the same order, and a rank's calls must not run concurrently.
    On a GPU a timeout ends the CUDA context. With `fatal=False` it raises instead, but each call then waits
    for the GPU. An interpreted wait gives up early on a rank for which `has_left` is true.

    A peer may be held up by an NCCL kernel on another stream, such as FSDP2's gather, which must also run on
    this GPU to end. So a kernel that waits leaves `spare_multiprocessors` free. NCCL needs 4 within one of an
    H100's 8 processing clusters, and 32 free ones ensure that.
    """

    def __init__(
        self,
        rank: int,
        buffers: Sequence[Tensor],
        timeout: float = 600.0,
        link: Link | None = None,
        *,
        fatal: bool = True,
        has_left: Callable[[int], bool] = lambda rank: False,
        spare_multiprocessors: int = 32,
    ) -> None:
        if reason := _buffers_decline(rank, buffers):
            raise ValueError(f"these buffers cannot serve a group: {reason}")
        if not 0 < timeout < 1e9:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
        self.rank, self.ranks, self.timeout, self.link = rank, len(buffers), timeout, link or Link()
        self.buffers, self.fatal, self._has_left = tuple(buffers), fatal, has_left
        self.device, self.spare_multiprocessors = buffers[rank].device, spare_multiprocessors
        self.slot_bytes = buffer.slot_bytes(buffers[rank].numel())
        self._words = _words_of(buffers[rank])
        table = [rank, int(timeout * 1e9), int(fatal), *(each.data_ptr() for each in buffers)]
        self._table = torch.tensor(table, dtype=torch.int64, device=self.device)

    @property
    def interpreted(self) -> bool:
        return self.device.type == "cpu"

    def slot(self, index: int, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        """The start of one of this rank's two slots, as a matrix."""
        start = buffer.HEADER_BYTES.value + index * self.slot_bytes
        data = self.buffers[self.rank][start : start + rows * columns * dtype.itemsize]
        return data.view(dtype).view(rows, columns)

    def waiting_arguments(self, runner: Runner, *facts: object) -> dict[str, Any]:
        """For a kernel that waits. Ranks whose `facts` differ do not accept each other's flags."""
        digest = zlib.crc32(repr((facts, self.ranks, self.slot_bytes)).encode())
        # The low bits keep Triton from compiling anew for a 1 or a multiple of 16.
        signature = digest % 2**buffer.SIGNATURE_BITS.value | 3
        return {
            "group": (self._words, self._table, self.slot_bytes, signature),
            "RANKS": self.ranks,
            "CLOCK": self._nap if self.interpreted else clock_for(runner.target),
        }

    def raise_if_failed(self) -> None:
        """Called after each launch. A fatal timeout on a GPU needs no check, since the kernel asserts."""
        if (self.interpreted or not self.fatal) and (failure := int(self._words[buffer.FAILURE.value])):
            missing = failure - 1
            raise MissingRankError(self.rank, missing, None if self._has_left(missing) else self.timeout)

    def _nap(self, waited: Any, began: Any) -> tuple[Any, Any]:
        """The interpreter's clock. It also fails the call if a rank left without finishing it."""
        epoch, failure = buffer.EPOCH.value, buffer.FAILURE.value
        for rank in filter(self._has_left, range(self.ranks)):
            if _words_of(self.buffers[rank])[epoch] <= self._words[epoch] and not self._words[failure]:
                self._words[failure] = rank + 1
        return napping_clock(waited, began)


def _words_of(memory: Tensor) -> Tensor:
    return memory[: buffer.HEADER_BYTES.value].view(torch.int64)


def _buffers_decline(rank: int, buffers: Sequence[Tensor]) -> str | None:
    if not 1 <= len(buffers) <= buffer.MAX_RANKS:
        return f"there are {len(buffers)} ranks, not 1 to {buffer.MAX_RANKS}"
    if not 0 <= rank < len(buffers):
        return f"rank {rank} is not one of {len(buffers)}"
    for index, each in enumerate(buffers):
        if each.dtype != torch.uint8 or each.stride() != (1,) or each.data_ptr() % 16:
            return f"buffer {index} is not a dense uint8 vector that starts on a multiple of 16 bytes"
        if each.numel() != buffers[0].numel():
            return f"buffer {index} has {each.numel()} bytes, but buffer 0 has {buffers[0].numel()}"
    least = buffer.buffer_bytes(buffer.MIN_SLOT_BYTES)
    return f"they have {buffers[0].numel()} bytes, and need {least}" if buffers[0].numel() < least else None


_groups: dict[str, Peers] = {}
_resolver: Callable[[str], Peers | None] | None = None


def register_group(name: str, peers: Peers) -> None:
    """Compiled graphs and their caches hold `name`, so it should be the same in every run."""
    if _groups.setdefault(name, peers) is not peers:
        raise ValueError(f"a group named {name!r} exists: call unregister_group first")


def unregister_group(name: str) -> None:
    """Its buffers may be freed once every rank has finished its calls."""
    if _groups.pop(name, None):
        forget_plans()


def resolve_groups_with(resolver: Callable[[str], Peers | None]) -> None:
    """For a caller that keeps its groups itself. When it drops one, it must call `forget_plans`."""
    global _resolver
    _resolver = resolver


def group_named(name: str) -> Peers:
    if (peers := _groups.get(name) or (_resolver(name) if _resolver else None)) is None:
        raise ValueError(f"no group is named {name!r}: call register_group on every rank first")
    return peers
