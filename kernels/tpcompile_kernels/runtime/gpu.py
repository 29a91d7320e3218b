"""The runner for a real GPU."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton

from . import triton_private as private
from .table import matching, shipped_table, tile_key
from .target import AnyTile, Problem, Runner, Target


class Gpu(Runner):
    """Launches on the current stream of one CUDA device, whichever device is current."""

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.target = _target_of(properties)
        self.table = shipped_table(properties.name)
        self.tiles = dict(self.table.tiles)  # a `Tuner` adds the ones that it measures
        # Triton keeps its allocator in a context variable. Ours stays out of the caller's context.
        self._context = contextvars.Context()
        self._context.run(triton.set_allocator, self._scratch)

    def choose(self, kernel: str, problem: Problem, candidates: Sequence[AnyTile]) -> AnyTile:
        return matching(candidates, self.tiles.get(tile_key(kernel, problem)))

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        with self.current():
            self._context.copy().run(kernel[(programs,)], **(private.OPTIONS | arguments))

    def driver_call(
        self, kernel: Any, programs: int, stream: object, arguments: dict[str, Any]
    ) -> private.DriverCall:
        return self._context.copy().run(private.driver_call, kernel, programs, stream, arguments)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self.device.index):
            # Encoding a descriptor needs a context, which a new autograd thread may not have yet.
            torch.cuda.set_device(self.device.index)
            yield

    def _scratch(self, size: int, alignment: int, stream: int | None) -> torch.Tensor:
        """For descriptors that a kernel makes itself. PyTorch aligns every block to 512 bytes."""
        return torch.empty(size, dtype=torch.int8, device=self.device)


def _target_of(properties: Any) -> Target:
    sizes = {"multiprocessors": properties.multi_processor_count, "l2_cache": properties.L2_cache_size}
    if torch.version.hip:
        architecture = properties.gcnArchName.split(":")[0]
        return Target(
            None, shared_memory=properties.shared_memory_per_block, amd_architecture=architecture, **sizes
        )
    capability = 10 * properties.major + properties.minor
    return Target(capability, shared_memory=properties.shared_memory_per_block_optin, **sizes)
