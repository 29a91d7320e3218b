"""The steps that programs are made of, by kind. `generate.Fields` says what each field stands for."""

VIEWS = [
    "{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.mT", "{x}.flatten({d})", "{x}.flatten(0, {d})",
    "{x}.flatten()", "{x}.unflatten({d}, ({n}, -1))", "{x}.unflatten({d}, (-1, {n}))", "{x}.reshape({n}, -1)",
    "{x}.reshape(-1, {n})", "{x}.reshape({n}, -1, {k})", "{x}.reshape({x}.shape[::-1])", "{x}.unsqueeze({d})",
    "{x}.squeeze({d})", "{x}.unsqueeze(0).expand({n}, *{x}.shape)", "{x}[..., None].expand(*{x}.shape, {n})",
    "{x}.contiguous()", "{x}.detach()", "{x}.narrow({d}, {start}, {n})", "{x}[{slice}]", "{x}[..., {slice}]",
    "{x}[:, {slice}]", "{x}.select({d}, {position})", "{x}.diagonal(0, {d}, {e})",
    "{x}.unfold({d}, {n}, {k})", "{x}.chunk({n}, {d})[-1]", "{x}.split({n}, {d})[0]",
    "{x}.unbind({d})[{position}]", "{x}[:0]",
]  # fmt: skip

ARRANGEMENTS = [
    "torch.cat([{x}, {same}], {d})", "torch.cat([{rows}, {x}], {d})", "torch.cat([{x}, {rows}, {x}], {d})",
    "torch.stack([{x}, {same}], {d})", "torch.cat({x}.chunk({n}, {d})[::-1], {d})",
    "torch.cat([-{x}[..., {n}:], {x}[..., :{n}]], -1)", "torch.mul(*{x}.chunk(2, {d}))", "{x}.flip({d})",
    "{x}.roll({n}, {d})", "F.pad({x}, ({start}, {n}))", "F.pad({x}, (0, 0, -1, {n}), value=1)", "{x}.tril()",
    "{x}.triu(1)", "{x}.repeat_interleave({n}, {d})", "{x}.tile(({n}, 1))", "{x}.tile(({n},))",
    "{x}.diff(dim={d})", "{x}.slice_scatter({x}.narrow({d}, 0, {n}) * 2, {d}, 0, {n})", "{x}.diag_embed()",
    "{x}.sort(dim={d}, stable=True)[{start}]", "{x}.topk({n}, {d})[0]",
]  # fmt: skip

POINTWISE = [
    "{x}.sin()", "F.silu({x})", "F.gelu({x})", "{x}.relu()", "{x}.abs()", "{x} * 2 + 1", "-{x} / 3",
    "2 - {x}", "{x} * 3", "{x} * {x}", "{x} + {y}", "{x} + {y}", "{x} - {y}", "{x} * {y}", "{y} * {x}",
    "{x} + {same} + {y}", "torch.add({x}, {y}, alpha=2)", "{x} / ({y} ** 2 + 1)", "{x} - {any}.sum()",
    "{x} * {any}.sum()", "torch.where({mask}, {x}, {y})", "torch.where({x} > 0, {x}, {y})",
    "torch.maximum({x}, {y})", "{x}.masked_fill({mask}, 2)", "{x}.clamp(-1, 1)", "({x}.abs() + 1).log()",
    "{x} // ({y}.abs() + 1)", "{x} % ({y}.abs() + 1)", "{x} // 3", "{x} ^ {y}", "{x} | {y}", "~{x}",
    "torch.addcmul({x}, {y}, {same})", "{x}.lerp({y}, 0.25)", "{x} + torch.arange({x}.shape[-1])",
    "{x} * torch.full_like({x}, 2)", "{x} + torch.ones({x}.shape[-1], dtype={x}.dtype)",
    "{x} + {x}.shape[{d}]",
]  # fmt: skip

REDUCTIONS = [
    "{x}.sum({d})", "{x}.sum({d}, True)", "{x}.sum(({d}, {e}))", "{x}.sum()",
    "{x}.sum({d}, dtype=torch.{dtype})", "{x}.mean({d})", "{x}.mean(({d}, {e}), True)", "{x}.mean()",
    "{x}.amax({d})", "{x}.amin({d}, True)", "{x}.max()", "{x}.min()", "{x}.max({d})[{start}]",
    "{x}.argmax({d})", "{x}.argmin()", "{x}.prod({d})", "({x} > 0).any({d})", "({x} > -1).all({d})",
    "{x}.any()", "{x}.all({d})", "{x}.count_nonzero({d})", "{x}.logsumexp({d})", "{x}.var({d}, correction=0)",
    "{x}.std({d})", "{x}.norm(dim={d})", "{x}.cumsum({d})", "{x}.softmax({d})", "{x}.log_softmax({d})",
    "{x} - {x}.mean({d}, True)", "{x}.nansum({d})",
    "{x}.masked_fill({x} < {x}.mean({d}, True) - 0.5, -torch.inf).softmax({d})",
    "F.layer_norm({x}, {x}.shape[-1:], {row})", "F.rms_norm({x}, {x}.shape[-1:], {row}, 0.01)",
    "F.cross_entropy({x}, {labels} % {x}.shape[1], ignore_index=1, label_smoothing=0.25)",
    "F.cross_entropy({x}, {labels} % {x}.shape[1], reduction='none')", "F.mse_loss({x}, {same})",
]  # fmt: skip

PRODUCTS = [
    "{x} @ {matrix}", "{x} @ {matrix}", "F.linear({x}, {weight})", "F.linear({x}, {weight}, {bias})",
    "F.linear({x}, {weight}, {bias})", "{x} @ {same}.mT", "{x}.mT @ {same}", "{x} @ {row}", "{any} @ {x}",
    "F.linear({x}, {weight}).tanh() @ {weight} + {x}", "torch.outer({x}, {any})",
    "torch.addmm({bias}, {x}, {matrix}, beta=2, alpha=3)", "torch.addmm({bias}, {x}, {matrix}, alpha=3)",
    "torch.baddbmm({x}, {x} @ {same}.mT, {x})", "torch.einsum('i...,i...->...', {x}, {same})",
    "F.scaled_dot_product_attention({x}, {same}, {x}.cos(), is_causal={flag})",
    "F.conv1d({x}.mT, {weight}[..., None], {bias}, padding={start})",
]  # fmt: skip

INDEXING = [
    "{x}.index_select({d}, {index} % {size})", "{x}[{index} % {x}.shape[0]]",
    "{x}[..., {index} % -{x}.shape[-1]]", "{x}[{table} % {x}.shape[0]]",
    "{x}[{index} % {x}.shape[0], ..., {index} % {x}.shape[-1]]",
    "{x}[:, {index}[:, None] % {x}.shape[1], {index} % {x}.shape[2]]", "{x}[torch.tensor([0, -1, 0])]",
    "{x}[torch.arange({x}.shape[0]), {labels} % {x}.shape[1]]", "{x}.gather({d}, {picks} % {size})",
    "{x}.gather({d}, {x}.argmax({d}, True))", "{x}.take({index} % {x}.numel())",
    "F.embedding({table} % {x}.shape[0], {x})", "F.embedding({index} % {x}.shape[0], {x}, padding_idx=0)",
    "F.embedding({x}.long() % {k}, {weight})", "F.one_hot({x}.long() % {k}, {k})",
    "{x}.index_add({d}, {index} % {size}, {rows})", "{x}.index_fill({d}, {index} % {size}, 2)",
    "{x}.index_copy({d}, {order}, {same})", "{x}.scatter({d}, {picks} % {size}, 2)",
    "{x}.scatter_add({d}, {picks} % {size}, {rows})",
    "{x}.scatter({d}, {same}.argsort(dim={d}, stable=True), {x})",
    "{x}.scatter_reduce({d}, {picks} % {size}, {rows}, 'amax')",
    "{x}.index_put(({index} % {x}.shape[0],), {row}, accumulate=True)",
    "{x}.index_put(({index} % {x}.shape[0], {index} % -{x}.shape[1]), {any}.sum(), accumulate=True)",
]  # fmt: skip

CASTS = [
    "{x}.to(torch.{dtype})", "{x}.to(torch.{dtype})", "{x}.double()", "{x}.to(torch.{dtype}).to({x}.dtype)",
    "({x} * 3).long()", "{x}.int()", "{x} > 0", "{x} <= {y}", "{x}.bool()", "({x} > 0).double() * {x}",
    "{x} + {x}.long()", "{x} * {mask}", "{x} + {mask}", "{x}.sum({d}).to(torch.{dtype})",
]  # fmt: skip

# These are statements. `t` is an intermediate, a view or an input.
WRITES = [
    "{t}.add_({y})", "{t}.mul_({y})", "{t}.mul_(2)", "{t}.sub_({any}.sum())", "{t}.copy_({y})",
    "{t}.copy_({mask})", "{t}.fill_(3)", "{t}.tanh_()", "{t}.clamp_(min=0)", "{t}.masked_fill_({mask}, 1)",
    "{t}.cumsum_({d})", "{t}[{slice}] = 2", "{t}[..., {slice}] *= 3", "{t}[{slice}] += {y}[{slice}]",
    "{t}[..., {slice}] = {any}.sum()", "{t}.select({d}, {position}).copy_({same}.sum({d}))",
    "{t}.narrow({d}, {start}, {n}).neg_()", "{t}.transpose({d}, {e}).add_({same}.transpose({d}, {e}))",
    "{t}.view(-1)[{slice}].zero_()", "{t}.diagonal(0, {d}, {e}).add_(1)", "{t}.chunk({n}, {d})[-1].mul_(2)",
    "{t}[{mask}] = 1", "{t}[{index} % {t}.shape[0]] = 0", "{t}[..., {index} % {t}.shape[-1]] *= 2",
    "{t}.index_add_({d}, {index} % {size}, {rows})", "{t}.index_copy_({d}, {order}, {same})",
    "{t}.scatter_add_({d}, {picks} % {size}, {rows})", "{t}.addmm_({same} @ {matrix}, {weight})",
]  # fmt: skip

KINDS = {
    "views": VIEWS,
    "arrangements": ARRANGEMENTS,
    "point-wise ops": POINTWISE,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
    "indexing": INDEXING,
    "casts": CASTS,
    "writes": WRITES,
}

# The steps of `layers.py`. There `x` is [batch, length, features].
BLOCKS = [
    "F.linear({x}, {up})", "F.linear({x}, {up}, {bias}).tanh()", "F.linear({x}, {up}).tanh() @ {up} + {x}",
    "{x} + F.linear(F.silu(F.linear({x}, {gate})) * F.linear({x}, {up}).tanh(), {down}) / 4",
    "{x} + F.linear(F.gelu(F.linear(F.rms_norm({x}, {x}.shape[2:], {gain}, 0.01), {up}, {bias})), {down})",
    "F.layer_norm({x}, {x}.shape[2:], {gain}, eps=0.1)", "{x} * {gain}", "{x} + {places}[: {x}.shape[1]]",
    "{x} + F.embedding(torch.arange({x}.shape[1]), {places})",
    "F.linear({x}.transpose(0, 1), {up}).transpose(0, 1)", "F.linear({x}.flatten(0, 1), {up})",
    "F.linear({x}[:, -1:], {up})", "F.linear({x}.mean(1), {up}, {bias})",
    "({x} @ F.linear({x}, {up}).tanh().matmul({up}).mT).tril().softmax(-1) @ {x}",
    "F.cross_entropy(F.linear({x}, {up}).flatten(0, 1), {ids}.flatten() % {up}.shape[0], ignore_index=1)",
    "F.cross_entropy(F.linear({x}, {up})[:, :-1].flatten(0, 1), {ids}[:, 1:].flatten() % {up}.shape[0])",
]  # fmt: skip

# Here `x` is [batch, heads, length, head size].
POSITIONS = [
    "{x} * torch.arange({x}.shape[2], dtype={x}.dtype)[:, None].cos()",
    "{x} + torch.cat([-{x}[..., 1:], {x}[..., :1]], -1) * torch.arange({x}.shape[2])[:, None].to({x}).sin()",
]

# Arguments of SDPA. `i` and `j` are the positions of the queries and of the keys.
MASKS = {
    "no mask": [""],
    "causal": [
        "is_causal=True", "is_causal=True", "{j} <= {i}", "{ones}.tril()", "{j} < {i}", "{j} >= {i}",
        "torch.where({j} <= {i}, 0.0, -1e30).to({q}.dtype)", "({j} <= {i}) | ({j} < {n})",
        "torch.full({ones}.shape, -torch.inf, dtype={q}.dtype).triu({n})",
    ],
    "window": [
        "({j} <= {i}) & ({i} - {j} < {n})", "({i} - {j}).abs() <= {n}", "{ones}.tril().triu(-{n})",
        "({j} <= {i}) & ({i} // {n} == {j} // {n})", "({j} <= {i}) & ({i} - {j} <= {q}.shape[2] // 2)",
        "({i} - {j}) % {n} == 0", "({j} > {i} + 1) & ({j} <= {i} + {n})",
    ],
    "padding": [
        "({key_ids} > -10)[:, None, None]", "({key_ids} > -10)[:, None, None] & ({j} <= {i})",
        "({key_ids} > 0)[:, None, None], is_causal=True", "{j} < {key_ids}[:, :1, None, None] % 8",
        "({ids} > -10)[:, None, :, None] & ({ids} > -10)[:, None, None]",
        "(({key_ids} < -10)[:, None, None] | ({j} > {i})).to({q}.dtype) * torch.finfo({q}.dtype).min",
    ],
    "documents": [
        "(({ids} > 10).cumsum(1)[:, :, None] == ({ids} > 10).cumsum(1)[:, None])[:, None] & ({j} <= {i})",
        "({ids}[:, {i}] % 3 == {ids}[:, None, {j}] % 3).unsqueeze(1)",
        "({ids}[0, :, None] % 2 == {ids}[0] % 2).mT & ({i} - {j} < {n})",
    ],
    "additive": [
        "{bias}", "{bias}.detach()", "{bias}.detach().masked_fill({j} > {i}, -torch.inf)",
        "(({j} - {i}) * torch.arange({q}.shape[1])[:, None, None]).to({q}.dtype)[None] / 4",
        "-({i} - {j}).abs().to({q}.dtype) / {q}.shape[2]", "(({i} - {j}) / {n}).floor().clamp(-2, 2).to({q})",
        "torch.where({j} <= {i}, 0.5, -2.0).to({q}.dtype)", "({key_ids}[:, None, None] + {i}).to({q}).sin()",
    ],
    "dense": ["{seen}", "{seen} | ({j} == {i})", "{seen} & ({j} <= {i})", "~{seen}, is_causal=True"],
}  # fmt: skip
