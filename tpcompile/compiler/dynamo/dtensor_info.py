"""Reads what Dynamo's graph knows of its DTensors. AOTAutograd's graph has only their shards."""

from torch.distributed.tensor import DTensor

from tpcompile.api.specs import SPLITS
from tpcompile.compat import tree_leaves
from tpcompile.compat.groups import group_names_of
from tpcompile.compat.placements import sections_of
from tpcompile.layout.sizes import divide
from tpcompile.rules import shape_of

from ..ir.dynamo_graph import all_nodes, example_of
from ..ir.program import DTensorInfo
from .compilation import Compilation


def read_dtensor_info(compilation: Compilation) -> None:
    values = tree_leaves([example_of(node) for node in all_nodes(compilation.module)])
    tensors = [x for x in values if isinstance(x, DTensor)]
    axes: dict[str, str] = {}
    for mesh in {id(x.device_mesh): x.device_mesh for x in tensors}.values():
        names = mesh.mesh_dim_names or map(str, range(mesh.ndim))
        axes = dict(zip(group_names_of(mesh), names, strict=False)) | axes
    compilation.dtensors = DTensorInfo(axes, ranks_are_alike=bool(tensors) and all(map(_is_even, tensors)))


def _is_even(x: DTensor) -> bool:
    """Judged by the global shape, so that all ranks find the same."""
    parts = [1] * x.ndim
    for axis, placement in enumerate(x.placements):
        if isinstance(placement, SPLITS):
            parts[placement.dim] *= x.device_mesh.size(axis)
    if any(units % parts[p.dim] for p in x.placements for units, _ in sections_of(p)):  # type: ignore[attr-defined]
        return False
    return all(divide(size, count) is not None for size, count in zip(shape_of(x), parts, strict=True))
