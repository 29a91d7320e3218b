"""The largest inputs that tpcompile takes. The command reads this file before it imports torch, so it imports
only the standard library."""

import math
from collections.abc import Sequence

MAX_AXES = 16
MAX_RANKS = 2**20
# A layout stores a range for each rank that splits a dimension, so its size grows with them.
MAX_SPLIT_RANKS = 2**17
# If the tensor axis does not divide the heads, an all-to-all adds graph nodes for each rank on that axis.
MAX_TENSOR_RANKS = 1024
MAX_PROCESSES = 64  # that a command starts

MAX_CHARACTERS = 1000  # of a mesh or a spec as a string, and of a plan's key
MAX_DIMENSIONS = 64  # of a spec in a file
MAX_PLAN_BYTES = 2**24
MAX_YAML_BYTES = 2**20  # its parser is far slower than JSON's
MAX_PLAN_DEPTH = 64  # of dicts within a plan
MAX_COUNT = 2**24  # of sequences, tokens, layers and steps


def mesh_excess(sizes: Sequence[int]) -> str | None:
    """Why a mesh is too large, as the end of a sentence that starts with its name. None if it is not."""
    if len(sizes) > MAX_AXES:
        return f"has {len(sizes):,} axes, above the limit of {MAX_AXES}. Leave out those of size 1"
    if (ranks := math.prod(sizes)) > MAX_RANKS:
        return f"has {ranks:,} ranks, above the limit of {MAX_RANKS:,}. Use a slice of it"
    return None


def split_excess(sizes: Sequence[int]) -> str | None:
    """Likewise for the axes that split one dimension."""
    if (ranks := math.prod(sizes)) > MAX_SPLIT_RANKS:
        return f"is split over {ranks:,} ranks, above the limit of {MAX_SPLIT_RANKS:,}. Split it over fewer"
    return None


def tensor_axis_excess(size: int) -> str | None:
    """Likewise for the axis along which styles and inferred plans split weights."""
    if size > MAX_TENSOR_RANKS:
        return (
            f"splits the weights over {size:,} ranks, above the limit of {MAX_TENSOR_RANKS:,}. "
            "Name a smaller axis tp"
        )
    return None
