"""Which keys a block of queries sees. The forward and dq kernels walk the same ranges."""

import triton
import triton.language as tl


@triton.jit
def key_ranges(
    first_query: tl.tensor,
    kv_length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Where the whole blocks that every query sees end, and where the keys that any query sees end."""
    seen_by_all = kv_length
    seen_by_any = kv_length
    if CAUSAL:
        seen_by_all = tl.minimum(kv_length, first_query + 1)
        seen_by_any = tl.minimum(kv_length, first_query + QUERIES)
    return seen_by_all // KEYS * KEYS, seen_by_any


@triton.jit
def visible(
    queries: tl.tensor, first_key: tl.tensor, kv_length: tl.tensor, KEYS: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tensor:
    """A mask that broadcasts to [queries, KEYS]."""
    last_key = kv_length - 1
    if CAUSAL:
        last_key = tl.minimum(queries, last_key)[:, None]
    return tl.arange(0, KEYS)[None, :] <= last_key - first_key
