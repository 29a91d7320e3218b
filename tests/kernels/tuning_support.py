"""A workload with planted flaws, a timer with planted times, and a GPU that is not there."""

from dataclasses import asdict, dataclass
from types import SimpleNamespace
from typing import ClassVar

import torch
import triton
import triton.language as tl

from tpcompile_kernels.tuning.timing import Timing
from tpcompile_kernels.workload import Workload

GPU = "Planted GPU 80GB"


@dataclass(frozen=True)
class Tile:
    size: int


@triton.jit
def triple(values, results, count, SIZE: tl.constexpr):
    offsets = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(results + offsets, 3 * tl.load(values + offsets, offsets < count), offsets < count)


@dataclass(frozen=True, kw_only=True)
class Tripling(Workload):
    """With a tile in `lazy`, the last program is left out. A size that is no power of two does not launch."""

    name: ClassVar[str] = "tripling"
    flops: ClassVar[int] = 10**9
    moved_bytes: ClassVar[int] = 10**8

    tokens: int = 100
    sizes: tuple[int, ...] = (16, 32, 64)
    lazy: tuple[int, ...] = ()

    def inputs(self, device):
        return [torch.randn(self.tokens, dtype=self.torch_dtype, device=device, requires_grad=self.training)]

    def plain(self, values):
        return [3 * values]

    def fused(self, runner, inputs, grads):
        return [
            self._tripled(runner, name, tensor) for name, tensor in zip("fb", [*inputs, *grads], strict=False)
        ]

    def _tripled(self, runner, kernel, values):
        size = runner.choose(kernel, {"tokens": self.tokens}, [Tile(size) for size in self.sizes]).size
        results = torch.empty_like(values)
        programs = -(-self.tokens // size) - (size in self.lazy)
        runner.launch(triple, programs, values=values, results=results, count=self.tokens, SIZE=size)
        return results


@dataclass(frozen=True)
class PlantedTimer:
    """Medians by name, where a sweep names its candidates "0", "1" and so on. Others take 100 us."""

    medians: tuple[tuple[str, float], ...] = ()

    def __call__(self, functions, device):
        for function in functions.values():
            function()
        medians = {name: dict(self.medians).get(name, 100) for name in functions}
        return {name: Timing(us, (0.95 * us, 1.05 * us), 10, 9) for name, us in medians.items()}


def planted_timer(**medians):
    return PlantedTimer(tuple((name.removeprefix("tile_"), median) for name, median in medians.items()))


def outcome_of(ours, inductors, our_host=0, inductors_host=0, spread=0.0, peaks=(0, 0)):
    """Times are in microseconds, and `spread` is the share of the median between the quartiles."""

    def timing(device, host):
        return asdict(Timing(device, (device * (1 - spread / 2), device * (1 + spread / 2)), host, 9))

    return {
        "status": "ok",
        "timings": {"tpcompile": timing(ours, our_host), "inductor": timing(inductors, inductors_host + 50)},
        "call_us": {"compiled_function": 50},
        "peak_bytes": dict(zip(("tpcompile", "inductor"), peaks, strict=True)),
    }


def pretend_gpu(monkeypatch, name=GPU):
    properties = SimpleNamespace(
        name=name,
        major=9,
        minor=0,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 * 1024,
        L2_cache_size=64,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
