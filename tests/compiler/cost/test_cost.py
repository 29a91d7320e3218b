"""The cost of single ops and collectives."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.compiler.sharding.support import layout
from tpcompile.compat import aten, collectives
from tpcompile.compiler.cost import products
from tpcompile.compiler.cost.layouts import ReshardCost
from tpcompile.compiler.cost.machine import Device, Machine, loopback, nvswitch
from tpcompile.compiler.cost.memory import Lifetimes
from tpcompile.compiler.cost.ops import items_of, tasks_of
from tpcompile.layout import Axis
from tpcompile.tools.explain.hardware import HARDWARE
from tpcompile_kernels import attention, norm

FLOP_COUNTER = Device(flops_16=1, flops_32=1, bandwidth=float("inf"), launch=0)
BYTE_COUNTER = Device(flops_16=float("inf"), flops_32=float("inf"), bandwidth=1, launch=0)


def graph_of(function, *shapes):
    """A vector of 4 stands for the offsets of 4 experts."""
    inputs = [torch.empty(x, dtype=torch.int32 if x == (4,) else torch.bfloat16) for x in shapes]
    return make_fx(function, tracing_mode="fake")(*inputs).graph


def tasks(device, function, *shapes):
    return tasks_of(items_of(list(graph_of(function, *shapes).nodes), Machine("a test", device, {})), device)


def causal_attention(q, k, v):
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)


def causal_kernel(q, k, v):
    return attention.attention_forward(q, k, v, None, None, 1.0, 0.0, None, 0, float("-inf"))


@pytest.mark.parametrize(
    "function, shapes, flops",
    [
        (torch.mm, [(3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (torch.addmm, [(7,), (3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (torch.bmm, [(2, 3, 5), (2, 5, 7)], 2 * 2 * 3 * 5 * 7),
        # Each token meets one expert, in forward and in the gradient of the weights.
        (aten._grouped_mm.default, [(32, 8), (4, 8, 16), (4,)], 2 * 32 * 8 * 16),
        (aten._grouped_mm.default, [(8, 32), (32, 16), (4,)], 2 * 32 * 8 * 16),
        (aten._grouped_mm.default, [(4, 32, 8), (4, 8, 16)], 2 * 4 * 32 * 8 * 16),
        (causal_attention, [(2, 3, 10, 8)] * 3, 2 * 2 * (2 * 3 * 10 * 10 * 8) / 2),
        (causal_kernel, [(2, 3, 10, 16)] * 3, 2 * 2 * (2 * 3 * 10 * 10 * 16) / 2),
        (lambda x, y: torch.cat([x, y]) * 2, [(3, 5), (3, 5)], 0),
    ],
)
def test_products_cost_their_flops(function, shapes, flops):
    assert sum(task.seconds for task in tasks(FLOP_COUNTER, lambda *xs: function(*xs), *shapes)) == flops


def test_the_tables_name_kernels_that_exist():
    for name in (*products._ATTENTION, *products._KERNELS_WITHOUT_PRODUCTS):
        namespace, op = name.split("::")
        is_registered = namespace != "tpcompile_kernels" and hasattr(getattr(torch.ops, namespace), op)
        assert is_registered or any(hasattr(ops, op) for ops in (attention, norm)), name


def test_fused_ops_read_and_write_once():
    found = tasks(BYTE_COUNTER, lambda x: (x.sin().cos() + x).t(), (10, 10))
    assert sum(task.seconds for task in found) == 200 + 200


@pytest.mark.parametrize("fuses, peak", [(False, 400), (True, 200)])
def test_fused_ops_take_no_memory(fuses, peak):
    lifetimes = Lifetimes(fuses)
    lifetimes.follow(graph_of(lambda x: x.sin().cos().tan(), (10, 10)), {})
    assert max(lifetimes.totals()) == peak


def test_an_all_to_all_in_a_graph_is_costed_as_one():
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    start = graph.call_function(collectives.all_to_all_single.default, (x, [5, 5], [5, 5], "group"))
    wait = graph.call_function(collectives.wait_tensor.default, (start,))
    for node in (x, start, wait):
        node.meta["val"] = torch.empty(10**6, device="meta")
    task = tasks_of(items_of([x, start, wait], Machine("a test", BYTE_COUNTER, {})), BYTE_COUNTER)[1]
    assert (task.buffer, task.allocates) == (4e6, 4e6)
    assert task.link_seconds == pytest.approx(410e-6 + 4e6 / 1e9)
    assert loopback(2).seconds("all_gather", 4e6)[0] == pytest.approx(410e-6 + 4e6 / 2e9)


def test_between_hosts_an_all_to_all_has_one_network_card_and_a_gather_has_all():
    one_host, two_hosts = (HARDWARE["h100"].link(range(ranks)) for ranks in (8, 16))
    assert one_host == nvswitch(8)
    assert two_hosts.all_to_all.bandwidth == pytest.approx(45e9 * 15 / 8)
    assert two_hosts.all_gather.bandwidth == pytest.approx(8 * 45e9 * 16 / 15)


@pytest.mark.parametrize(
    "source, target, received",
    [("partial", None, 2 * 3 / 4), ("partial", 0, 3 / 4), (0, None, 3 / 4), (0, 1, 3 / 16)],
)
def test_a_reshard_costs_latency_transfer_and_a_copy(source, target, received):
    size, (source, target) = 8 * 8 * 2, (layout((8, 8), dim, Axis("tp", 4)) for dim in (source, target))
    assert ReshardCost(itemsize=2).move(source, target) == 32768 + 512 * size * received + 128 * size
