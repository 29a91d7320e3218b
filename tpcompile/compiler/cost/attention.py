"""The two ways in which attention can run on a split sequence, and what each costs on the reference machine.

Either the ranks exchange heads for tokens, so that each has all tokens of some heads (as in Ulysses), or each
keeps its queries and gathers all keys and values. The first sends less on many ranks and needs no blocks, but
is only as even as the heads are. Take 32 heads of size 128, with 8 for keys, in microseconds for each token:

    ranks    heads    keys and values
        2    0.468              0.505
        7    0.241              0.161
        8    0.121              0.144
"""

from typing import NamedTuple

from .layouts import DEVICE, LINK_BANDWIDTH

# Ranks must choose alike at any length, so the costs are those of a context that is worth splitting.
LENGTH = 2**15
# Assumed, not measured: blocks of queries fill the device less well, and each adds to all keys' gradients.
BLOCK_PENALTY = 1.1
_PRODUCTS, _ITEMSIZE = 7, 2  # in forward and backward together


class Heads(NamedTuple):
    """Those that one rank of the tensor axis has."""

    queries: int
    keys: int
    size: int

    def _compute_seconds(self) -> float:
        """A causal query sees half of the keys."""
        return _PRODUCTS * LENGTH * self.queries * self.size / DEVICE.flops_16

    def _link_seconds(self, heads: float, ranks: int) -> float:
        return heads * self.size * _ITEMSIZE * (1 - 1 / ranks) / LINK_BANDWIDTH

    def seconds_exchanging_heads(self, ranks: int) -> float:
        """Queries, keys, values and the output travel, and so do their gradients."""
        share = -(-self.keys // ranks) / self.keys
        return share * (self._compute_seconds() + self._link_seconds(4 * (self.queries + self.keys), ranks))

    def seconds_exchanging_keys(self, ranks: int) -> float:
        """Keys and values are gathered in forward and again in backward, and their gradients scattered."""
        return BLOCK_PENALTY * self._compute_seconds() / ranks + self._link_seconds(6 * self.keys, ranks)
