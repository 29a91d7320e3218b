"""Says in which module each sum of gradients lies, for causes and for the page."""

from torch import fx

_MODULES = "fwd_nn_module_stack"


def place_gradient_sums(graph: fx.Graph) -> None:
    """Autograd gives such a sum the source line of its last addend, but no module."""
    for node in graph.nodes:
        if node.meta.get("is_gradient_acc") and node.all_input_nodes:
            last = max(node.all_input_nodes)
            if _MODULES in last.meta:
                node.meta[_MODULES] = last.meta[_MODULES]
