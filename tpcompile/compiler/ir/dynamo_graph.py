"""Reads the graph that Dynamo hands to the backend."""

from typing import Any

from torch import fx


def parts_of(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The graph and the bodies of its higher-order ops, such as checkpoints."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for part in parts_of(module) for node in part.graph.nodes]


def example_of(node: Any) -> Any:
    """The fake value that a node had while it was traced."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def outputs_of(module: fx.GraphModule) -> list[Any]:
    returned: Any = module.graph.output_node().args[0]
    return list(returned)
