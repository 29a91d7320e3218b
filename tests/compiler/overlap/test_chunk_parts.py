"""Taking and joining parts, against a simulated mesh."""

import sympy
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tpcompile.compiler.ir.parts import TokenChunks, TokenIndex, Tokens, owners_of
from tpcompile.layout import Axis, Layout, Split
from tpcompile.testing.simulation import World

LENGTH = sympy.Symbol("length", integer=True, positive=True)


@settings(max_examples=settings().max_examples // 3)
@given(st.data(), st.integers(2, 13), st.booleans(), st.sampled_from([1, 2, 3]), st.sampled_from([1, 3]))
def test_a_rank_takes_its_shard_of_a_part_and_joins_its_shard_of_the_full_tensor(
    data, length, is_dynamic, outer, inner
):
    tp, dp = Axis("tp", data.draw(st.integers(2, 4))), Axis("dp", 2)
    count, place, world = (
        LENGTH if is_dynamic else length,
        TokenIndex(0, inner),
        World([dp, tp], {LENGTH: length}),
    )
    shape = (outer * count * inner, 2)
    others = [Split.chunked(0, outer, [dp]).moved(0, count * inner)] * (outer > 1 and not is_dynamic)
    full = Layout.of(shape, others)
    scattered = Layout.of(shape, [*others, Split.chunked(0, count, [tp]).moved(0, inner)])
    layouts = [full, scattered][: data.draw(st.integers(1, 2))]
    tokens = Tokens(count, owners_of(layouts[-1], place, count))
    assume(tokens.most_parts > 1)
    chunks = TokenChunks(place, tokens, data.draw(st.integers(2, min(4, tokens.most_parts))))
    values = torch.arange(outer * length * inner * 2.0).view(-1, 2)
    nobody = World([], world.lengths).ranks[0]
    parts = [chunks.take(values, Layout.of(shape), part, nobody) for part in range(chunks.parts)]
    assert is_dynamic or torch.equal(torch.cat(parts).flatten().sort().values, values.flatten())
    for layout in layouts:
        shards = [world.distribute(x, chunks.layout(layout, part)) for part, x in enumerate(parts)]
        for i, (rank, shard) in enumerate(zip(world.ranks, world.distribute(values, layout), strict=True)):
            real = world.element_numbers(layout, rank) >= 0
            taken = [chunks.take(shard, layout, part, rank) for part in range(chunks.parts)]
            assert [x.shape for x in taken] == [each[i].shape for each in shards]
            for pieces in (taken, [each[i] for each in shards]):
                assert torch.equal(chunks.join(pieces, layout, rank)[real], shard[real])
