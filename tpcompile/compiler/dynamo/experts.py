"""Has AOTAutograd trace the experts' op, with its own backward, where the model spells a mixture out."""

from tpcompile.runtime.boundary import FROM_SHARDS, MARK

from ..importing.experts.rewrite import replace_experts
from ..ir.dynamo_graph import all_nodes, parts_of
from .compilation import Compilation


def find_experts(compilation: Compilation) -> None:
    is_ours = any(node.target in (FROM_SHARDS, MARK) for node in all_nodes(compilation.module))
    if is_ours or not compilation.dtensors.axes:  # adoption follows the ops that DTensor has sharded
        for part in parts_of(compilation.module):
            compilation.result.declined += replace_experts(part)
