"""Accuracy, awkward inputs, and what a compiler needs from the ops."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from bench.forked_ranks import run_ranks, shared_zeros
from bench.kernels.covering import launch_covering
from tpcompile_kernels import collective
from tpcompile_kernels.collective import Link, Peers, buffer, ops, protocol, reduce
from tpcompile_kernels.norm import norm_forward
from tpcompile_kernels.runtime import A100, B200, H100, MI300, Interpreter
from tpcompile_kernels.runtime.offline import Collector

from .collective_support import (
    BF16,
    FP32,
    ONE_SHOT,
    ROOMY,
    TWO_SHOT,
    AllReduce,
    Gather,
    Scatter,
    interpret_once,
    runner_of,
    values,
)
from .support import (
    DTYPES,
    STORAGES,
    assert_adds_no_guard,
    assert_as_accurate,
    assert_passes_opcheck,
    assert_same_bits,
    in_fp64,
    meta,
)


def setup_module():
    interpret_once()
    norm_forward(torch.ones(1, 8), None, None, None, 0.0, False, 0.0, FP32)  # an op's first call imports much


@pytest.mark.parametrize("dtype", DTYPES)
def test_gemms_are_as_accurate_as_one_device(dtype):
    gather = Gather(0, 9, 200, ((24, 8),), dtype, whole=False)
    scatter = Scatter(1, 9, 40, ((72, 24), (16, 40)), dtype, whole=False)
    found = run_ranks(
        2, ROOMY, lambda peers: [c.run(runner_of(peers.rank), peers) for c in (gather, scatter)]
    )

    x = torch.stack([gather.x(rank) for rank in range(2)])
    xs, weights = zip(*(scatter.factors(2, rank) for rank in range(2)), strict=True)
    hidden, down = (torch.cat([*first, *second], -1) for first, second in (xs, weights))
    for rank, ((*products, _), scattered) in enumerate(found):
        linears = [(x, *pair) for pair in zip(*gather.parameters(rank), strict=True)] + [(hidden[rank], down)]
        pytorch, exact = [linear(*each) for each in linears], [linear(*in_fp64(*each)) for each in linears]
        assert_as_accurate(products + scattered, pytorch, exact)


@pytest.mark.parametrize("link", [ONE_SHOT, TWO_SHOT])
def test_ranks_are_summed_in_order_in_fp32(link):
    # In bf16 the first column would end at 258. Summed backwards, the second would be 0.
    partial_sums = torch.tensor([[256, 2**30], [1, 1], [1, -(2**30)], [2, 1]], dtype=BF16).repeat(1, 256)
    found = run_ranks(
        4, ROOMY, lambda p: reduce.launch_all_reduce(Interpreter(), p, partial_sums[p.rank]), link=link
    )
    assert [sums.tolist() for sums in found] == [[260, 1] * 256] * 4


@pytest.mark.parametrize(
    ("link", "buffer_bytes"), [(ONE_SHOT, ROOMY), (TWO_SHOT, ROOMY), (ONE_SHOT, buffer.buffer_bytes(2048))]
)
def test_the_fused_norm_equals_the_norm_of_the_sum(link, buffer_bytes):
    call = AllReduce(0, 6, 100)
    weight, bias, residual = values(1, BF16, 100), values(2, FP32, 100), values(3, FP32, 100, 6).T
    norms = [
        (residual, weight, bias, 1e-5, True, 0.0, BF16),
        (residual.to(BF16), weight, None, 1e-6, False, 1.0, BF16),
        (None, None, None, 1e-5, False, 0.0, FP32),
    ]

    def body(peers):
        collective.register_group("tp", peers)
        return [ops.all_reduce_norm(call.partial_sum(peers.rank), *norm, "tp", 2, None)[:4] for norm in norms]

    (reduced,) = call.expected(2, 0)
    for found in run_ranks(2, buffer_bytes, body, link=link):
        for results, norm in zip(found, norms, strict=True):
            normed, summed, mean, rstd = norm_forward(reduced, *norm)
            assert_same_bits(results, (normed, reduced if norm[0] is None else summed, mean, rstd))
            reference = collective.all_reduce_norm_reference(
                [call.partial_sum(0), call.partial_sum(1)], *norm
            )
            torch.testing.assert_close(results, reference)


@pytest.mark.parametrize("buffer_bytes", [ROOMY, buffer.buffer_bytes(2048)])
def test_one_rank_may_scatter_a_product_that_it_already_has(buffer_bytes):
    xs = [values(rank, BF16, 2, 13, 8, whole=True) for rank in range(2)]
    weight = values(2, BF16, 60, 8, whole=True)

    def body(peers):
        collective.register_group("tp", peers)
        if peers.rank:
            return ops.reduce_scatter(linear(xs[1], weight), "tp", 2, None)[0]
        return ops.gemm_reduce_scatter(xs[:1], [weight], "tp", 2, None)[0]

    expected = [
        collective.reduce_scatter_reference([linear(x, weight) for x in xs], rank) for rank in range(2)
    ]
    assert_same_bits(run_ranks(2, buffer_bytes, body), expected)


def chain(x, weight, bias, hidden, ranks):
    """Four ops that only their tokens put in order."""
    (product,), gathered, token = ops.all_gather_gemm(x, [weight], [bias], True, "tp", ranks, None)
    summed, token = ops.all_reduce(hidden, "tp", ranks, token)
    scattered, token = ops.gemm_reduce_scatter([hidden], [weight.T], "tp", ranks, token)
    normed, *_, token = ops.all_reduce_norm(x, x, None, None, 1e-5, False, 0.0, x.dtype, "tp", ranks, token)
    return product, gathered, summed, scattered, normed


def chain_inputs(ranks, rank=0, rows=3, features=24):
    shapes = (rows, 16), (features, 16), (features,), (ranks, rows, features)
    return [values((rank, index), FP32, *shape, whole=True) for index, shape in enumerate(shapes)]


@pytest.fixture
def alone():
    peers = Peers(0, [shared_zeros(ROOMY)])
    collective.register_group("tp", peers)
    yield peers
    collective.unregister_group("tp")


def test_inputs_may_have_any_strides():
    def body(peers):
        collective.register_group("tp", peers)
        pairs = []
        for store in STORAGES.values():
            x, weight, bias, hidden = chain_inputs(2, peers.rank)
            stored = store(x), store(weight), bias, store(hidden)
            pairs.append((chain(*stored, 2), chain(*(tensor.contiguous().clone() for tensor in stored), 2)))
        return pairs

    for pairs in run_ranks(2, ROOMY, body):
        for found, expected in pairs:
            assert_same_bits(found, expected)


def test_ops_pass_opcheck(alone):
    x, weight, bias, hidden = chain_inputs(1)
    place = ("tp", 1, torch.empty(0))
    assert_passes_opcheck(ops.all_reduce, (x.T, *place))
    assert_passes_opcheck(ops.all_reduce_norm, (x, None, x[0], None, 1e-5, True, 0.0, BF16, *place))
    assert_passes_opcheck(ops.all_gather_gemm, (x, [weight, weight[:0]], [bias, None], True, *place))
    assert_passes_opcheck(ops.reduce_scatter, (hidden, *place))
    assert_passes_opcheck(ops.gemm_reduce_scatter, ([hidden], [weight.T], *place))


@pytest.mark.quick
def test_fakes_need_no_group_and_add_no_guard_on_the_rows():
    assert_adds_no_guard(chain, (*chain_inputs(2, rows=7), 2))


@pytest.mark.extended
def test_inductor_keeps_the_order_of_a_chain(alone, monkeypatch):
    sizes, seen = [8, 4096, 2, 512, 64], []

    def reduce_all(*tensors):
        results, token = [], None
        for tensor in tensors:
            result, token = ops.all_reduce(tensor * 2, "tp", 1, token)
            results.append(result)
        return [result.sum() for result in reversed(results[1:])]

    compiled = torch.compile(reduce_all, fullgraph=True)
    inputs = chain_inputs(1)
    assert_same_bits(torch.compile(chain, fullgraph=True)(*inputs, 1), chain(*inputs, 1))
    monkeypatch.setattr(ops, "launch_all_reduce", lambda runner, peers, x: seen.append(len(x)) or x.clone())
    compiled(*map(torch.ones, sizes))
    assert seen == sizes


@given(
    st.integers(1, 16),
    st.integers(1, 2**26),
    st.sampled_from([Link(), TWO_SHOT]),
    st.integers(2048, 2**28),
)
def test_every_plan_fits_its_slot_and_flags(ranks, elements, link, slot_bytes):
    def plan_in(buffer_bytes):
        peers = Peers(0, [meta(buffer_bytes, dtype=torch.uint8)] * ranks, link=link)
        plan = protocol.plan_reduction(peers, elements, FP32)
        chunks = -(-plan.elements // plan.chunk)
        flags = ranks * -(-chunks // ranks) + chunks if plan.two_shot else ranks * chunks
        assert 0 < flags <= buffer.FLAGS.value
        assert 0 < 4 * plan.elements <= 4 * plan.slot_elements(ranks) <= peers.slot_bytes
        return plan

    plan_in(buffer.buffer_bytes(slot_bytes))
    needed = collective.all_reduce_buffer_bytes(ranks, elements, FP32, link)
    if needed <= buffer.buffer_bytes(buffer.MAX_SLOT_BYTES):
        assert plan_in(needed).elements == elements


def test_eight_ranks_take_two_shots_only_for_large_tensors():
    peers = Peers(0, [meta(2**28, dtype=torch.uint8)] * 8)
    assert [protocol.plan_reduction(peers, rows * 4096, BF16).two_shot for rows in (1, 32, 64)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.all_reduce(x, "dp", 1, None), "no group is named 'dp'"),
        (lambda x: ops.all_reduce(x, "tp", 2, None), "has 1 ranks on cpu, but the call is for 2"),
        (lambda x: ops.all_reduce(x.long(), "tp", 1, None), "int64 is not bfloat16"),
        (lambda x: ops.all_gather_gemm(x, [x] * 4, [None] * 4, True, "tp", 1, None), "4 weights"),
        (lambda x: ops.gemm_reduce_scatter([x[None]], [x.T], "tp", 1, None), "has shape"),
        (lambda x: ops.gemm_reduce_scatter([x[:, None]], [x], "tp", 1, None), r"xs\[0\] has shape"),
        (lambda x: protocol.rows_per_round(Peers(0, [shared_zeros(ROOMY)]), 2**20, BF16), "at least 4260864"),
        (lambda x: collective.register_group("tp", Peers(0, [shared_zeros(ROOMY)])), "exists"),
        (lambda x: Peers(0, [shared_zeros(ROOMY), shared_zeros(2**20)]), "buffer 1 has 1048576 bytes"),
        (lambda x: Peers(0, [shared_zeros(64)]), "have 64 bytes, and need"),
        (lambda x: Peers(0, [x]), "not a dense uint8 vector"),
    ],
)
def test_mistakes_are_named(alone, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 16))


@pytest.mark.extended
@pytest.mark.parametrize("target", [H100, replace(A100, shared_memory=99 * 1024), B200, MI300])
def test_spins_and_fences_survive_in_the_machine_code(target):
    compiler = Collector(target)
    launch_covering(compiler)
    binaries = {binary.name: binary for binary in [launch.binary() for launch in compiler.launches]}
    assert [
        name for name, b in binaries.items() if b.stack_bytes or b.shared_memory > target.shared_memory
    ] == []
    for name in ("all_gather_gemm", "sum_scattered", "all_reduce", "all_reduce_norm"):
        binary = binaries[f"{name}_kernel"]
        if target.amd_architecture:
            needed = [("s_memrealtime",), ("buffer_inv",), ("buffer_wbl2",)]
        else:  # the release, the acquire, the dropping of L1, and the giving up
            needed = [("MEMBAR", "SYS"), ("ATOMG", "ADD", "SYS"), ("CCTL", "IVALL"), ("ATOMG", "CAS")]
        assert [parts for parts in needed if binary.count(*parts) == 0] == [], name
    gather = binaries["all_gather_gemm_kernel"]
    assert not gather.serializes_products
    assert (gather.count("FENCE", "ASYNC", "G") > 0) == target.uses_descriptors
