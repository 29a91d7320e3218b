"""A projection of a few tokens, which only streams its weight, is split along the inputs."""

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile_kernels.projection import MAX_SKINNY_TOKENS, skinny_declines, skinny_forward
from tpcompile_kernels.projection.workloads import SkinnyWorkload

from ..ir.program import value_of
from .fuser import Fuser
from .matching import shape
from .projections import PRODUCTS, Projection, described, kernel_weights, projection_at


def fuse(fuser: Fuser) -> None:
    for node in fuser.find(*PRODUCTS):
        if statically_known_true(shape(node)[0] <= MAX_SKINNY_TOKENS) and (found := projection_at(node)):
            with fuser.attempt("skinny", node):
                _replace(fuser, node, found)


def _replace(fuser: Fuser, node: fx.Node, found: Projection) -> None:
    declines = skinny_declines(value_of(found.x), *kernel_weights([found]))
    fuser.require(found.x, declines, SkinnyWorkload, features=found.features, **described([found]))
    fuser.insert(
        "skinny_forward",
        lambda x, weight, bias: [skinny_forward(x, found.own_weight(weight), found.own_bias(bias))],
        [found.x, found.weight, found.bias],
        [node],
    )
