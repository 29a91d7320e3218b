"""Finds a model's lists of layers, and shortens them. Equal layers compile alike, so a few stand for all."""

from collections.abc import Callable, Iterator

from torch import nn

from tpcompile.compat.dry_run import own_modules

Layers = nn.ModuleList | nn.Sequential


def layer_lists(
    module: nn.Module, accepts: Callable[[Layers], bool], name: str = ""
) -> Iterator[tuple[str, Layers]]:
    """The outermost lists of modules that `accepts` takes, with their names."""
    if isinstance(module, Layers) and accepts(module):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from layer_lists(child, accepts, f"{name}.{key}".lstrip("."))


def truncate(layers: nn.Module, count: int) -> dict[str, nn.Module]:
    """Keeps the first `count` layers, and returns the others by name."""
    children = own_modules(layers)
    return {key: children.pop(key) for key in list(children)[count:]}
