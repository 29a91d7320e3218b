"""The lowest layer: a call's epoch, its tickets, and the flags by which ranks synchronise.

The *epoch* numbers a group's calls. A *ticket* is the next value of an atomic counter, by which running
programs claim work. A rank *raises a flag* in a peer's buffer to say that its data has arrived there.

Two rules keep every protocol above it safe:

- A program waits only when all the sends that the awaited rank may need first have been claimed, by
  ticket, by programs that are running. One resident program is then enough, in any order of scheduling.
- No call ends before every peer has begun it. A peer has then finished the call before, whose slot
  and flags the next call overwrites.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .buffer import (
    ADDRESSES,
    DEPARTED,
    EPOCH,
    FAILURE,
    FATAL,
    FIRST_FLAG,
    FLAGS,
    HEADER_BYTES,
    LINE,
    MAX_RANKS,
    QUEUES,
    RANK,
    SIGNATURE_BITS,
    TICKETS,
    TIMEOUT,
)

# The options of a launch that calls `leave`. Without `debug`, Triton drops assertions.
ASSERTING = {"debug": True, "sanitize_overflow": False}

_LANES = tl.constexpr(32)  # flags read at a time
_ALL_RANKS = tl.constexpr(MAX_RANKS)


class KernelCall(NamedTuple):
    words: tl.tensor  # this rank's buffer
    table: tl.tensor
    rank: tl.tensor
    slot: tl.tensor  # 0 or 1
    data: tl.tensor  # the byte at which that slot starts, in every buffer
    stamp: tl.tensor  # what a flag holds once it is raised in this call


@triton.jit
def slot_of(epoch: tl.tensor) -> tl.tensor:
    return (epoch & 1).to(tl.int32)


@triton.jit
def enter(group: tl.tuple) -> KernelCall:
    """The epoch comes from device memory, so each replay of a CUDA graph is a new call."""
    words, table, slot_bytes, signature = group
    epoch = tl.load(words + EPOCH)
    slot = slot_of(epoch)
    data = HEADER_BYTES + slot.to(tl.int64) * slot_bytes
    stamp = (epoch << SIGNATURE_BITS) + signature
    return KernelCall(words, table, tl.load(table + RANK).to(tl.int32), slot, data, stamp)


@triton.jit
def take_ticket(call: KernelCall, QUEUE: tl.constexpr) -> tl.tensor:
    return tl.atomic_add(call.words + (TICKETS + QUEUE * LINE), 1, sem="relaxed", scope="gpu").to(tl.int32)


@triton.jit
def _raise_flag(call: KernelCall, ranks: tl.tensor, flag: tl.tensor, wanted: tl.tensor) -> None:
    tl.debug_barrier()  # the release below then covers the stores of every thread
    # After a wait that gave up, what this rank sends is not to be trusted.
    healthy = tl.load(call.words + FAILURE, volatile=True) == 0
    words = tl.load(call.table + ADDRESSES + ranks, mask=wanted).to(tl.pointer_type(tl.int64))
    flags = words + (FIRST_FLAG + call.slot * FLAGS + flag)
    tl.atomic_xchg(flags, call.stamp, mask=wanted & healthy, sem="release", scope="sys")


@triton.jit
def signal(call: KernelCall, rank: tl.tensor, flag: tl.tensor) -> None:
    """Tells `rank` that everything this program has stored is there."""
    _raise_flag(call, rank, flag, rank >= 0)


@triton.jit
def signal_all(call: KernelCall, flag: tl.tensor, RANKS: tl.constexpr) -> None:
    ranks = tl.arange(0, _ALL_RANKS)
    _raise_flag(call, ranks, flag, ranks < RANKS)


@triton.jit
def wait(
    call: KernelCall,
    first: tl.tensor,
    end: tl.tensor,
    run: tl.tensor,
    PATIENCE: tl.constexpr,
    RANKS: tl.constexpr,
    CLOCK: tl.constexpr,
) -> None:
    """Until this rank's flags from `first` up to `end` are raised, or for `PATIENCE` timeouts.

    Flag i belongs to rank `i // run % RANKS`, which a timeout blames. When one wait gives up, so do all the
    others of this rank.
    """
    flags = call.words + (FIRST_FLAG + call.slot * FLAGS)
    flag, waited, began = tl.cast(first, tl.int32), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    while flag < end:
        lanes, past = flag + tl.arange(0, _LANES), tl.minimum(flag + _LANES, end)
        # Triton deletes a spin on a plain load. The acquire also drops stale lines from L1.
        seen = tl.atomic_add(flags + lanes, 0, mask=lanes < past, sem="acquire", scope="sys")
        flag = tl.min(tl.where((lanes < past) & (seen != call.stamp), lanes, past))
        if flag < past:
            waited, began = CLOCK(waited, began)
            late = waited > PATIENCE * tl.load(call.table + TIMEOUT)
            blame = tl.where(late, flag // run % RANKS + 1, 0).to(tl.int64)
            # Each thread reads its own time. The atomic's result is one thread's, so all leave together.
            failure = tl.atomic_cas(
                call.words + FAILURE, tl.cast(0, tl.int64), blame, sem="relaxed", scope="gpu"
            )
            flag = tl.where(failure == 0, flag, end)
    tl.debug_barrier()


@triton.jit
def fence_copy_engine() -> None:
    """An acquire orders ordinary loads only. This extends it to those of NVIDIA's copy engine."""
    tl.inline_asm_elementwise("fence.proxy.async.global; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.constexpr_function
def _complaint(rank: int) -> str:
    return (
        f"a collective timed out waiting for rank {rank}. It ended, is stuck, or made a different call. "
        "Look at that rank's log, or raise the timeout if it is only slow."
    )


@triton.jit
def leave(call: KernelCall, RANKS: tl.constexpr) -> None:
    """Ends a call, in every program of its last launch. The last to leave readies the next call."""
    tl.debug_barrier()
    if tl.atomic_add(call.words + DEPARTED, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1:
        tl.store(call.words + DEPARTED, 0)
        for queue in tl.static_range(QUEUES):
            tl.store(call.words + (TICKETS + queue * LINE), 0)
        tl.store(call.words + EPOCH, (call.stamp >> SIGNATURE_BITS) + 1)
        # An assertion stops the stream, also in a CUDA graph, so that nothing reads the results.
        failure = tl.load(call.words + FAILURE, volatile=True) * tl.load(call.table + FATAL)
        for rank in tl.static_range(RANKS):
            tl.device_assert(failure != rank + 1, _complaint(rank))
