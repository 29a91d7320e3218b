"""What lies where in a rank's buffer: control words, two sets of flags, then two slots of data.

Calls alternate between the two sets and slots. Positions count 64-bit words.
"""

import triton.language as tl

from ..operands import ceil_div

MAX_RANKS = 16
QUEUES = tl.constexpr(3)
LINE = tl.constexpr(16)  # each control word has a cache line of its own

EPOCH = tl.constexpr(0)  # calls completed
FAILURE = tl.constexpr(16)  # one more than the rank that a wait gave up on; it is never cleared
DEPARTED = tl.constexpr(32)  # programs that have finished this call
TICKETS = tl.constexpr(48)  # for each queue, the tickets taken in this call
FIRST_FLAG = tl.constexpr(128)
FLAGS = tl.constexpr(4096)  # in each set

HEADER_BYTES = tl.constexpr(8 * (FIRST_FLAG.value + 2 * FLAGS.value))
SLOT_ALIGNMENT = 128
MIN_SLOT_BYTES = 2048  # the smallest round of an all-reduce
MAX_SLOT_BYTES = 2**30  # offsets within a slot are 32-bit

# A flag holds the call's number, above a digest of what the call is.
SIGNATURE_BITS = tl.constexpr(24)

# A rank's private table of 64-bit words.
RANK = tl.constexpr(0)
TIMEOUT = tl.constexpr(1)  # in nanoseconds
FATAL = tl.constexpr(2)  # whether a wait that gave up ends the CUDA context
ADDRESSES = tl.constexpr(3)  # of each rank's buffer, in this process


def slot_bytes(buffer_bytes: int) -> int:
    return min(MAX_SLOT_BYTES, (buffer_bytes - HEADER_BYTES.value) // 2 // SLOT_ALIGNMENT * SLOT_ALIGNMENT)


def buffer_bytes(slot_bytes: int) -> int:
    return HEADER_BYTES.value + 2 * max(MIN_SLOT_BYTES, ceil_div(slot_bytes, SLOT_ALIGNMENT) * SLOT_ALIGNMENT)
