"""What the loss allocates, counted on meta tensors, and the running sum that keeps it small."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tpcompile_kernels.loss.running_sum import RunningSum
from tpcompile_kernels.loss.workloads import HeadLossWorkload, MeanLossWorkload
from tpcompile_kernels.runtime import H100, Runner

from .support import DTYPES, assert_same_bits, runner_at


class NoLaunches(Runner):
    target = H100

    def launch(self, kernel, programs, **arguments):
        pass


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once, among the storages of new tensors."""

    def __init__(self, inputs):
        super().__init__()
        self.peak, self.live = 0, weakref.WeakKeyDictionary({t.untyped_storage(): 0 for t in inputs})

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.live.setdefault(result.untyped_storage(), result.untyped_storage().nbytes())
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def working_share(tokens, width, vocabulary, kind=HeadLossWorkload):
    """The peak beyond inputs and results in training, as a share of one bf16 copy of the logits."""
    workload = kind(training=True, tokens=tokens, width=width, vocabulary=vocabulary)
    inputs = [tensor.detach() for tensor in workload.inputs(torch.device("meta"))]
    grads = [torch.empty_like(workload.plain(*inputs)[0])]
    with PeakBytes(inputs) as counter:
        results = workload.fused(NoLaunches(), inputs, grads)
    return (counter.peak - sum(result.nbytes for result in results)) / (2 * tokens * vocabulary)


@pytest.mark.parametrize(
    ("tokens", "width", "ranks"), [(8192, 4096, 2), (8192, 4096, 4), (8192, 8192, 2), (32768, 4096, 8)]
)
def test_working_memory_is_under_a_quarter_of_the_logits(tokens, width, ranks):
    assert 0 < working_share(tokens, width, 128256 // ranks) < 1 / 4


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(("tokens", "width"), [(2560, 8192), (4000, 4096), (16384, 4096)])
def test_with_gradients_in_forward_it_is_so_for_any_head(tokens, width, ranks):
    assert 0 < working_share(tokens, width, 128256 // ranks, MeanLossWorkload) < 1 / 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_running_sum_is_rounded_once(dtype):
    terms = [4096.0, 1.0, 2.0**-10, -4096.0, 2.0**-10]  # 16 bits would lose every small term
    signs = torch.tensor([1.0, -1.0] * 4, dtype=dtype)[None]
    result = torch.empty(3, 8, dtype=dtype)
    running = RunningSum(runner_at("sm80"), result, len(terms), depth=1)
    for term in terms:
        running.add(torch.full((3, 1), term, dtype=dtype), signs)
    assert_same_bits([result], [(sum(terms) * signs.float()).to(dtype).expand(3, 8)])
