"""Checks the mesh against the flags that give its axes their roles."""

import argparse
import re

from .values import limits, roles

# By the keywords of `parallelize`.
MEANINGS = {
    "data_parallel": "the mesh axes that split the batch, and keep the weights whole",
    "fully_shard": "those that split the batch and the weights, which are gathered for each use",
    "context_parallel": "those that split the sequence, through attention too",
    "expert_parallel": "those along which each rank stores some of the experts",
}


def flag_of(role: str) -> str:
    return f"--{role.replace('_', '-')}"


def find_mistake(arguments: argparse.Namespace) -> str | None:
    """The error message, if any."""
    sizes: dict[str, int] = arguments.mesh
    try:
        given = roles.assign_roles(list(sizes), {role: getattr(arguments, role) for role in MEANINGS})
    except ValueError as error:
        return re.sub(rf"(?<!')\b({'|'.join(MEANINGS)})\b", lambda role: flag_of(role[0]), str(error))
    tensor_axis = given.tensor_axis(list(sizes))
    if arguments.sequence_parallel and tensor_axis is None:
        return "--sequence-parallel needs a tensor axis, and every axis has another role. Add tp to --mesh"
    for subject, excess in (
        (f"the axis {tensor_axis}", limits.tensor_axis_excess(sizes.get(tensor_axis, 1))),
        ("the batch", limits.split_excess([size for name, size in sizes.items() if name != tensor_axis])),
    ):
        if excess:
            return f"argument --mesh: {subject} {excess}"
    return None
