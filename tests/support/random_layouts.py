"""Random meshes and layouts for property-based tests."""

import itertools

import sympy
from hypothesis import assume
from hypothesis import strategies as st

from tpcompile.layout import Axis, Digit, Inexpressible, Layout, Split, coordinates
from tpcompile.layout import ranges as sets

LENGTH = sympy.Symbol("length", integer=True, positive=True)
MESHES = [
    (Axis("a", 2),),
    (Axis("a", 3),),
    (Axis("a", 4),),
    (Axis("a", 2), Axis("b", 2)),
    (Axis("a", 3), Axis("b", 2)),
    (Axis("a", 2), Axis("b", 1), Axis("c", 2)),
    (Axis("a", 2), Axis("b", 2), Axis("c", 2)),
]


@st.composite
def splits(draw, shape, axes):
    """Chunked, strided, packed, overlapping or padded."""
    dim = draw(st.integers(0, len(shape) - 1))
    size, ranks = shape[dim], len(list(coordinates(axes)))
    number, dynamic = sympy.sympify(size).as_coeff_Mul()
    if dynamic != 1 and (number == 1 or draw(st.booleans())):
        return Split.chunked(dim, dynamic, axes).moved(dim, draw(st.sampled_from(sympy.divisors(number))))
    if draw(st.booleans()):
        return Split.chunked(dim, int(number), axes).moved(dim, dynamic)
    period = draw(st.sampled_from(sympy.divisors(number)))
    extent = draw(st.sampled_from(sympy.divisors(period)))
    most = draw(st.sampled_from([1, 1, 2]))
    owners = [draw(st.sets(st.integers(0, ranks - 1), min_size=1, max_size=most)) for _ in range(extent)]
    owned = tuple(sets.union((i, i + 1) for i in range(extent) if rank in owners[i]) for rank in range(ranks))
    block = period // extent * draw(st.sampled_from([1, dynamic]))
    return Split(
        dim, Digit(block if not sympy.sympify(block).is_Integer else int(block), extent), tuple(axes), owned
    )


@st.composite
def layouts(draw, shape, mesh, reductions=("sum", "max", "min")):
    axes = draw(st.permutations(mesh))
    edges = [0, *(i for i in range(1, len(axes)) if draw(st.integers(0, 3))), len(axes)]
    chosen, partial = [], []
    for group in (axes[a:b] for a, b in itertools.pairwise(edges)):
        if shape and draw(st.integers(0, 3)):
            chosen.append(draw(splits(shape, group)))
        if reductions and len(group) == 1 and not draw(st.integers(0, 2)):
            partial += group
    try:
        return Layout.of(shape, chosen, partial, draw(st.sampled_from(reductions or ("sum",))))
    except Inexpressible:
        assume(False)
