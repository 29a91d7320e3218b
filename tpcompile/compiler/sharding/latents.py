"""Finds the down-projections of latents, which plan inference leaves whole.

Latent attention computes `up(norm(down(x)))`, where `down` narrows the features and `up` is split by head.
Every rank needs the whole latent, so splitting `down` would save little and add a collective to each layer.
Keys that all heads share, as in multi-query attention or a sparse attention's indexer, are latents too.
"""

from collections.abc import Collection, Mapping

from tpcompile.layout.sizes import nominal, product

from .dataflow import Dataflow, Op, OpResult


def down_projections(
    flow: Dataflow, weights: Collection[OpResult], chosen: Mapping[OpResult, int | None]
) -> list[OpResult]:
    """The `weights` with no `chosen` dimension that only narrow the input of split products."""
    products = _weights_of_products(flow, weights)
    depths: dict[Op, int] = {}  # the most products with a weight on any path up to and including each op
    for op in flow.ops:
        depths[op] = (op in products) + max((depths[x.producer] for x in op.operands), default=0)

    def makes_latent(op: Op) -> bool:
        readers = _next_products(op, products, depths) if _narrows(op) else []
        return any(reader not in products or chosen.get(products[reader]) is not None for reader in readers)

    verdicts: dict[OpResult, bool] = {}
    for op, weight in products.items():
        verdicts[weight] = verdicts.get(weight, weight not in chosen) and makes_latent(op)
    return [weight for weight, is_down_projection in verdicts.items() if is_down_projection]


def _weights_of_products(flow: Dataflow, weights: Collection[OpResult]) -> dict[Op, OpResult]:
    origins = {weight: weight for weight in weights}  # also of their views and casts
    products = {}
    for op in flow.ops:
        read = [origins[value] for value in op.operands if value in origins]
        if read and op.rule and op.rule.is_contraction:
            products[op] = read[-1]  # a bias comes first
        elif read and len(op.operands) == 1:
            origins |= dict.fromkeys(op.results, read[0])
    return products


def _narrows(op: Op) -> bool:
    assert op.rule is not None
    rows = next(port for number, port in enumerate(op.rule.operands) if number != op.rule.addend)
    return nominal(product(op.rule.results[0].shape)) < nominal(product(rows.shape))


def _next_products(start: Op, products: Collection[Op], depths: Mapping[Op, int]) -> list[Op]:
    """Those that read its result, attention included. Empty if the result joins the residual stream."""
    found, seen, stack = list[Op](), {start}, [start]
    while stack:
        for user in [user for value in stack.pop().results for user, _ in value.uses]:
            if user in seen:
                continue
            seen.add(user)
            if depths[user] > depths[start] + 1 and (user in products or not _is_contraction(user)):
                return []
            (found if _is_contraction(user) else stack).append(user)
    return found


def _is_contraction(op: Op) -> bool:
    return op.rule is not None and op.rule.is_contraction
