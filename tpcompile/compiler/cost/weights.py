"""The collectives of weights along a data axis: how many go into a bucket, and how early a gather starts."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from torch import fx

from tpcompile.api.report import Phase

from ..ir.node import info, move_of
from ..ir.ops import communicates
from ..ir.program import phase_of, value_of
from ..ir.source import module_of

# Below the first, latency decides. Above the second, a larger bucket only costs memory.
LEAST_BUCKET_BYTES, MOST_BUCKET_BYTES = 1 << 20, 256 << 20
SLACK = 1.01  # for the norms' weights, which should not start a bucket of their own
ASSUMED_LAYERS = 8  # of a model that has no such modules


def moved_bytes(node: fx.Node) -> int:
    """Of a `move`: its tensors, when they are whole along its axis."""
    sizes = (
        each.step.source.nominal_elements
        * each.step.source.gathered(each.axis).largest_share
        * x.element_size()
        for each, x in zip(info(node).moves, value_of(node), strict=True)
    )
    return round(sum(sizes))


def bucket_bytes(graph: fx.Graph) -> int:
    """Half of the most that one layer, such as `layers.3`, gathers or sums.

    Backward holds four at once: one in use, one on its way, and gradients before and after packing.
    """
    streams: dict[Hashable, list[fx.Node]] = {}
    for node in (node for node in graph.nodes if communicates(node) and move_of(node).cargo == "weight"):
        streams.setdefault((move_of(node).step.kind, move_of(node).axis), []).append(node)
    half = math.ceil(max(map(_layer_bytes, streams.values()), default=0) / 2 * SLACK)
    return min(max(LEAST_BUCKET_BYTES, half), MOST_BUCKET_BYTES)


def _layer_bytes(nodes: list[fx.Node]) -> int:
    """Layers are the outermost numbered modules of which none has most of the weights."""
    paths = [module_of(node).split(".") for node in nodes]
    ends = [[i + 1 for i, part in enumerate(path) if part.isdigit()] for path in paths]
    sizes = list(map(moved_bytes, nodes))
    for depth in range(max(map(len, ends))):
        layers = Counter[Hashable]()
        for path, own, size in zip(paths, ends, sizes, strict=True):
            if depth < len(own):
                layers[tuple(path[: own[depth]])] += size
        if max(layers.values()) <= 0.6 * sum(sizes):
            return max(layers.values())
    return sum(sizes) // ASSUMED_LAYERS


def window_bytes(bucket: int, phase: Phase) -> int:
    """How far gathers run ahead: a layer in forward, and as long a time in backward, at half the pace."""
    return 2 * bucket if phase == "forward" else bucket


def weight_gathers(graph: fx.Graph) -> dict[fx.Node, int]:
    """The forward gathers that wait for no collective but their like, each with how many precede it."""
    depths: dict[fx.Node, float] = {}
    gathers = {}
    for node in graph.nodes:
        depths[node] = depth = max(map(depths.__getitem__, node.all_input_nodes), default=0)
        if communicates(node):
            each = move_of(node)
            is_gather = (each.cargo, each.step.kind, phase_of(node)) == ("weight", "all_gather", "forward")
            depths[node] = depth + 1 if is_gather else float("inf")
            if is_gather and depth != float("inf"):
                gathers[node] = int(depth)
    return gathers


def lookahead(sizes: Sequence[int], window: int) -> list[int]:
    """For gathers in the order of use: the earlier one that, once compute needs it, lets each start.

    It is the one just before, or as many before as fit into `window` bytes. The first has only itself.
    """
    earliest, between, found = 0, 0, []
    for number, size in enumerate(sizes):
        while between > window and earliest < number - 1:
            between -= sizes[earliest]
            earliest += 1
        found.append(earliest)
        between += size
    return found
