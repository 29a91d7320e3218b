"""An op is checked and planned once for each shape, and its plan launches what Triton's launcher would."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.stub_gpu.device import activity_of, listening
from tests.support.pool import on_stub_as_rank_0_of_8
from tpcompile_kernels import collective
from tpcompile_kernels.experts import experts_outer
from tpcompile_kernels.mlp.workloads import MlpWorkload
from tpcompile_kernels.norm import norm_forward
from tpcompile_kernels.projection import skinny_forward
from tpcompile_kernels.runtime import ops

from .launches import CUDA, check_workload

pytestmark = pytest.mark.quick


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=CUDA)


def norm(x):
    return norm_forward(x, None, None, None, 1e-5, False, 0.0, x.dtype)[0]


def recordings():
    ops.forget_plans()
    return mock.patch.object(ops, "record", wraps=ops.record)


@on_stub_as_rank_0_of_8
def test_a_plan_launches_what_triton_would():
    """With descriptors, padded copies and PyTorch's ops between the launches."""
    assert "mlp_forward_kernel" in check_workload(MlpWorkload(tokens=17, width=12, hidden=8))


@on_stub_as_rank_0_of_8
def test_only_another_size_stride_or_alignment_is_planned_anew():
    memory = zeros(1024)
    calls = [memory[:128], memory[128:256], memory[:64], memory[:256:2], memory[1:129], memory[129:257]]
    with recordings() as record:
        counts = [(norm(x.view(-1, 64)), record.call_count)[1] for x in calls]
    assert counts == [1, 1, 2, 3, 4, 4]


@on_stub_as_rank_0_of_8
def test_inputs_that_overlapped_while_planning_need_not_later():
    x, other = zeros(2, 64), zeros(2, 64)
    norm_forward(x, x, None, None, 1e-5, False, 0.0, x.dtype)
    seen = []
    with listening(lambda name, programs, parameters: seen.extend(map(first_word, parameters[:4]))):
        norm_forward(x, other, None, None, 1e-5, False, 0.0, x.dtype)
    assert {x.data_ptr(), other.data_ptr()} <= set(seen)


@on_stub_as_rank_0_of_8
def test_sizes_that_depend_on_data_are_planned_only_if_they_keep_coming():
    def launches(rows):
        order, offsets = zeros(rows, dtype=torch.int32), zeros(2, dtype=torch.int32)
        return activity_of(
            lambda: experts_outer(zeros(rows, 8), zeros(rows, 8), order, offsets, 1, False)
        ).ours

    with recordings() as record:
        seen = [(launches(rows), record.call_count) for rows in (31, 32, 32, 33, 32, 32)]
    assert seen == [({"experts_outer": 1}, count) for count in (0, 0, 0, 0, 1, 1)]


def first_word(address):
    return ctypes.c_int64.from_address(address).value


@on_stub_as_rank_0_of_8
def test_a_call_site_notices_alignment_and_precision():
    memory, weight = zeros(256, dtype=torch.float32), zeros(64, 64, dtype=torch.float32)

    def call(start):
        return ops.CALL_SITES["skinny_forward", (), "a site"](memory[start:][:64].view(1, 64), weight, None)

    with recordings() as record:
        assert [(call(start), record.call_count)[1] for start in (0, 64, 1, 0)] == [1, 1, 2, 2]
        with mock.patch.object(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32")):
            call(0)
        assert record.call_count == 3


@on_stub_as_rank_0_of_8
def test_plans_end_with_their_group_and_a_call_that_reads_the_device_has_none():
    def reduce_twice(**settings):
        collective.register_group(
            "planned", collective.Peers(0, [zeros(1 << 17, dtype=torch.uint8)], **settings)
        )
        activities = [activity_of(lambda: collective.all_reduce(zeros(64), "planned", 1, None)) for _ in "ab"]
        collective.unregister_group("planned")
        return activities[1].synchronizations

    with recordings() as record:
        assert (reduce_twice(), reduce_twice(), record.call_count) == (0, 0, 2)
        assert reduce_twice(fatal=False) == 1


@on_stub_as_rank_0_of_8
@torch.no_grad()
def test_inductors_code_skips_the_dispatcher_at_any_length():
    weight = zeros(64, 64)
    run = torch.compile(lambda x: skinny_forward(norm(x), weight, None), backend="tpcompile", dynamic=True)
    with recordings() as record:
        assert [run(zeros(rows, 64)).shape[0] for rows in (3, 5, 3, 5)] == [3, 5, 3, 5]
        assert record.call_count == 4
    x, held = zeros(5, 64), torch.cuda.memory_allocated()
    with mock.patch.object(ops, "_by_signature", side_effect=AssertionError):
        assert activity_of(lambda: run(x)).ours == {"norm_forward": 1, "projection": 1}
    assert torch.cuda.memory_allocated() == held
