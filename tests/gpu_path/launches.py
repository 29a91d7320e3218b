"""Launches kernels into the stub, through Triton's launcher and through a plan, and compares what arrives.

The interpreter and the offline compiler both go around that launcher. For another GPU than an H100:
`python -m tests.stub_gpu python -m tests.gpu_path.launches CAPABILITY`.
"""

import ctypes
import functools
import re
import sys

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.stub_gpu.device import listening, variable
from tpcompile_kernels.attention.workloads import AttentionWorkload, DecodeWorkload
from tpcompile_kernels.collective import Peers
from tpcompile_kernels.collective.gather import launch_all_gather_gemm
from tpcompile_kernels.collective.reduce import launch_all_reduce, launch_all_reduce_norm
from tpcompile_kernels.collective.scatter import launch_gemm_reduce_scatter, launch_reduce_scatter
from tpcompile_kernels.experts.workloads import ExpertsWorkload
from tpcompile_kernels.loss.workloads import HeadLossWorkload, MeanLossWorkload
from tpcompile_kernels.mlp.workloads import MlpWorkload
from tpcompile_kernels.norm.workloads import NormWorkload
from tpcompile_kernels.projection.workloads import QkvWorkload
from tpcompile_kernels.runtime import Gpu
from tpcompile_kernels.runtime.recording import record
from tpcompile_kernels.runtime.table import fields_of
from tpcompile_kernels.runtime.triton_private import OPTIONS

CUDA = torch.device("cuda", 0)
# Triton turns an argument of 1 into a constant, which the interpreter does not. So many sizes are 1.
_HEADS = {"batch": 1, "heads": 1, "kv_heads": 1, "q_length": 1, "causal": True}
WORKLOADS = [
    AttentionWorkload(training=True, kv_length=1, head_size=16, mask="bool", softcap=2.0, **_HEADS),
    AttentionWorkload(kv_length=1, head_size=128, **_HEADS),
    DecodeWorkload(kv_length=1025, head_size=16, mask="additive", **_HEADS),
    QkvWorkload(training=True, tokens=1, width=1, features=(16, 1, 1), bias=True, rotated=1, head_size=16),
    QkvWorkload(dtype="float32", tokens=1, width=1025, features=(1,)),
    MlpWorkload(training=True, tokens=17, width=1, hidden=1),
    MlpWorkload(dtype="float32", tokens=1, width=1025, hidden=1, bias=True),
    ExpertsWorkload(training=True, tokens=1, choices=1, experts=1, width=1, hidden=1, bias=True),
    ExpertsWorkload(training=True, tokens=17, choices=1, experts=1, width=1, hidden=1, packing="interleaved"),
    NormWorkload(training=True, tokens=1, width=1, centered=True),
    HeadLossWorkload(training=True, tokens=1, width=1, vocabulary=1, bias=True),
    HeadLossWorkload(training=True, tokens=2**19, width=1, vocabulary=1),  # enough for several chunks
    MeanLossWorkload(tokens=513, width=1, vocabulary=1, bias=True),
]
_SCALARS = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float, "b8": ctypes.c_int64}


class Checking(Gpu):
    """Compares what reaches the driver with the arguments, by the parameters that the binary declares."""

    def __init__(self):
        super().__init__(CUDA)
        self.names, self.types = set(), []  # the latter of each launch's parameters

    def choose(self, kernel, problem, candidates):
        """Tiles with specialized warps make their own descriptors, in memory that the runner provides."""
        return max(candidates, key=lambda tile: fields_of(tile).get("specialized", False))

    def launch(self, kernel, programs, **arguments):
        compiled = kernel.warmup(grid=(programs,), **OPTIONS, **arguments)
        entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
        self.types.append(re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", entry))
        self.names.add(kernel.__name__)
        super().launch(kernel, programs, **arguments)
        kinds = compiled.src.signature
        sent = list(_flattened(tuple(kinds.values()), [arguments[name] for name in kinds]))
        assert self.received[:-2] == sent, kernel.__name__  # the last two are Triton's scratch memory
        assert bool(self.received[-2]) == bool(compiled.metadata.global_scratch_size)

    def launches_of(self, function, inputs):
        """Each with its addresses as places in `inputs`, or in another block that is allocated just then."""
        found = []

        def receive(name, programs, parameters):
            if name not in self.names:  # some of PyTorch's ops are Triton kernels too
                return
            types = self.types[len(found)]
            self.received = [_SCALARS[kind].from_address(parameters[i]).value for i, kind in enumerate(types)]
            found.append((name, programs, [_place_of(x, inputs) for x in self.received]))

        with listening(receive):
            results = function(*inputs)
        return found, [(x.shape, x.stride(), x.dtype) for x in results]


def _place_of(number, inputs):
    for i, x in enumerate(inputs):
        if 0 <= number - x.data_ptr() < x.untyped_storage().nbytes():
            return f"input {i}", number - x.data_ptr()
    for block in (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]):
        if 0 <= number - block["address"] < block["size"]:
            return block["state"], block["requested_size"], number - block["address"]
    return number


def _flattened(kind, value):
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flattened(*pair)
    elif isinstance(value, TensorDescriptor):
        yield from (value.base.data_ptr(), *value.shape, *value.strides)
    elif kind == "fp32":
        yield ctypes.c_float(value).value
    elif kind != "constexpr":
        yield value.data_ptr() if torch.is_tensor(value) else value


@torch.no_grad()
def check(launcher, make_inputs):
    """Returns the names of the kernels that `launcher(runner, *inputs)` launches."""
    gpu, first, second = Checking(), make_inputs(), make_inputs()
    expected = gpu.launches_of(functools.partial(launcher, gpu), first)
    _, plan = record(gpu, launcher, first)
    assert gpu.launches_of(plan, second) == expected
    return {name for name, *_ in expected[0]}


def check_workload(workload):
    count = len(workload.inputs(torch.device("meta")))

    def make_inputs():
        inputs = [x.detach() for x in workload.inputs(CUDA)]
        return [*inputs, *map(torch.zeros_like, workload.plain(*inputs))]

    return check(lambda runner, *xs: workload.fused(runner, xs[:count], xs[count:]), make_inputs)


def check_collectives():
    peers = Peers(1, [torch.zeros(2**17, dtype=torch.uint8, device=CUDA) for _ in range(2)])

    def launcher(runner, x, partials):
        return [
            launch_all_gather_gemm(runner, peers, x, [x], [x[0]], keep=True)[1],
            launch_gemm_reduce_scatter(runner, peers, [partials], [x]),
            launch_reduce_scatter(runner, peers, partials),
            launch_all_reduce(runner, peers, x),
            *launch_all_reduce_norm(runner, peers, x, x, x[0], None, 1e-5, False, 0, x.dtype),
        ]

    shapes = [(1, 1), (2, 1, 1)]
    return check(
        launcher, lambda: [torch.zeros(shape, dtype=torch.bfloat16, device=CUDA) for shape in shapes]
    )


if __name__ == "__main__":
    variable("capability").value = int(sys.argv[1])
    print(*check_collectives().union(*map(check_workload, WORKLOADS)))
