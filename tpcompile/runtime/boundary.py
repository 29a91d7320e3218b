"""The ops through which shards and annotations enter a one-device program.

The compiler removes them. Run eagerly they really gather and slice, which is slow but right.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tpcompile.compat.modes import below_autograd
from tpcompile.layout import Layout
from tpcompile.shards import Rank

from .annotation import Annotation, annotation_of, shards_text
from .collectives import reshard
from .consistency.compare import GroupCheck, RankCheck, digest_exchanges_along
from .consistency.facts import CallSignature, call_fact, tensor_text
from .mesh import Mesh, MeshAxis

SAVE_SECONDS = 20.0  # how long rank 0 waits at a save, where nothing shows whether the others will come
_EVERY_RANK = "Read and write sharded tensors on every rank, and only then print or log on one."
_EVERY_RANK_SAVES = (
    "Each rank holds only its shards, so save on every rank: with torch.distributed.checkpoint, "
    "save_pretrained, or torch.save."
)


def _full_shape(shard: torch.Tensor, annotation: Annotation) -> list[Any]:
    sizes = dict(annotation.sizes)
    for dim in sizes:
        if shard.shape[dim] != annotation.held(dim):
            raise ValueError(
                f"A shard has {shard.shape[dim]} indices along dimension {dim}, where its placements give "
                f"this rank {annotation.held(dim)} of {sizes[dim]}. Give DTensor.from_local the true shape."
            )
    return [sizes.get(dim, size) for dim, size in enumerate(shard.shape)]


def _shard_shape(full: torch.Tensor, annotation: Annotation) -> list[Any]:
    sizes = dict(annotation.sizes)
    for dim, size in sizes.items():
        if full.shape[dim] != size:  # while tracing, this also pins a dynamic size
            shape = list(full.shape)
            raise ValueError(f"A tensor of shape {shape} should have {size} along dimension {dim}.")
    return [annotation.held(dim) if dim in sizes else size for dim, size in enumerate(full.shape)]


def check_outside_graphs(
    axes: Iterable[MeshAxis], text: str, sizes: Sequence[int] = (), is_save: bool = False
) -> RankCheck:
    """Guards uncompiled code that communicates, in case the script runs it on one rank alone."""
    advice = _EVERY_RANK_SAVES if is_save else _EVERY_RANK
    signature = CallSignature([call_fact(text, tuple(sizes), advice[0].lower() + advice[1:-1])])
    # Rank 0 is often late, after logging or evaluating, so the others wait for the group's full timeout.
    patience = SAVE_SECONDS if is_save and torch.distributed.get_rank() == 0 else None
    exchanges = digest_exchanges_along(axes)
    return RankCheck([GroupCheck(each, signature, advice=advice, patience=patience) for each in exchanges])


def gather(shard: torch.Tensor, layout: Layout, mesh: Mesh, annotation: Annotation) -> torch.Tensor:
    """The full tensor, from a shard in `layout`, which uses the axes of `annotation`."""
    shape: Any = layout.shape
    how = shards_text(annotation.shards, annotation.mesh)
    text = f"a gather of {tensor_text(shard.dtype, len(shape))} {how}"
    with check_outside_graphs((annotation.mesh[x.axis] for x in annotation.shards), text, shape):
        return _resharded(shard, layout, Layout.of(shape), mesh)


def _resharded(x: torch.Tensor, source: Layout, target: Layout, mesh: Mesh) -> torch.Tensor:
    """A copy, since a custom op may not return a view of its input."""
    moved = reshard(x, source, target, Rank(mesh.coordinate), mesh.groups)
    return moved.clone(memory_format=torch.contiguous_format)


def _convert(x: torch.Tensor, annotation: Annotation, gathers: bool) -> torch.Tensor:
    shape = _full_shape(x, annotation) if gathers else list(x.shape)
    if 0 in shape:
        return x.new_empty(shape if gathers else _shard_shape(x, annotation))
    mesh = Mesh()
    split = annotation.layout(tuple(shape), mesh.adopt(annotation.mesh))
    return gather(x, split, mesh, annotation) if gathers else _resharded(x, Layout.of(shape), split, mesh)


@torch.library.custom_op("tpcompile::from_shards", mutates_args=())
def from_shards(shard: torch.Tensor, annotation: str) -> torch.Tensor:
    return _convert(shard, annotation_of(annotation), gathers=True)


@torch.library.custom_op("tpcompile::to_shards", mutates_args=())
def to_shards(full: torch.Tensor, annotation: str) -> torch.Tensor:
    return _convert(full, annotation_of(annotation), gathers=False)


def _remember_annotation(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.annotation = inputs[1]


from_shards.register_fake(lambda x, text: x.new_empty(_full_shape(x, annotation_of(text))))
to_shards.register_fake(lambda x, text: x.new_empty(_shard_shape(x, annotation_of(text))))
from_shards.register_autograd(
    lambda ctx, grad: (to_shards(grad, ctx.annotation), None), setup_context=_remember_annotation
)
to_shards.register_autograd(
    lambda ctx, grad: (from_shards(grad, ctx.annotation), None), setup_context=_remember_annotation
)

# A mark returns nothing and counts as a side effect, so it holds even when its result is discarded.
_library = torch.library.Library("tpcompile", "FRAGMENT")
_library.define("mark(Tensor t, str annotation, bool gradient=True) -> ()")
MARK = torch.fx.node.has_side_effect(torch.ops.tpcompile.mark.default)
FROM_SHARDS = torch.ops.tpcompile.from_shards.default
TO_SHARDS = torch.ops.tpcompile.to_shards.default


def _mark_gradient_too(t: torch.Tensor, annotation: str, gradient: bool = True) -> None:
    if gradient and t.requires_grad and torch.is_grad_enabled():
        _ = t.grad_fn  # refreshes a view's node after a write to its base, or `register_hook` would crash
        t.register_hook(lambda grad: None if grad is None else MARK(grad, annotation))
    with below_autograd():
        MARK(t, annotation, gradient)


def _check_mark(t: torch.Tensor, annotation: str, gradient: bool = True) -> None:
    annotation_of(annotation)


_library.impl("mark", _mark_gradient_too, "Autograd")
_library.impl("mark", _check_mark, "CompositeExplicitAutograd")
torch.library.register_fake("tpcompile::mark", lambda t, annotation, gradient=True: None, lib=_library)

# Tells a graph that it enters a parallelized model, since it may end before it reads a sharded weight.
_library.define("enter(str annotation) -> ()")
_library.impl("enter", lambda annotation: None, "CompositeExplicitAutograd")
ENTER = torch.fx.node.has_side_effect(torch.ops.tpcompile.enter.default)
