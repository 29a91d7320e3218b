"""A few numbers for each tensor and random generator, by which ranks tell whether theirs are the same."""

import ctypes
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tpcompile.compat.checks import flatten_tensors

SMALL_BYTES = 1 << 15  # a larger tensor is reduced to a summary before its checksum is taken
_WIDTH = 1021  # a prime, so that swapping two rows of a tensor moves values to other columns of the summary
# The tolerance on a GPU, whose kernels may add in any order. The difference grows through 16-bit layers.
_ROUNDING = 2**-4


class Named(NamedTuple):
    key: str  # the same on all ranks
    name: str  # this rank's, for a message
    tensor: torch.Tensor


def is_deferred(x: torch.Tensor) -> bool:
    """Whether reading `x` now would make the host wait for a device."""
    return x.is_cuda


def is_capturing() -> bool:
    """Whether the user is capturing a CUDA graph, which may not wait for the device, and replays no check."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    flat = x.resolve_conj().resolve_neg().reshape(-1)
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def _as_matrix(flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of `_WIDTH` elements, and the elements left over."""
    size = len(flat) // _WIDTH * _WIDTH
    return flat[:size].view(-1, _WIDTH), flat[size:]


def _exact_summary(x: torch.Tensor) -> torch.Tensor:
    """Sums the rows and the columns of its bytes as a matrix of integers, which is as fast as a copy."""
    data = _bytes_of(x)
    if len(data) <= SMALL_BYTES:
        return data
    size = len(data) // 8 * 8
    aligned = data[:size].clone() if data.storage_offset() % 8 else data[:size]
    matrix, rest = _as_matrix(aligned.view(torch.int64))
    return torch.cat([torch.cat([matrix.sum(0), matrix.sum(1), rest]).view(torch.uint8), data[size:]])


def _may_round(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.element_size() > 1


def _rounded_summary(x: torch.Tensor) -> torch.Tensor:
    """The means of rows and columns. Unlike sums of bits, they change little under rounding."""
    matrix, rest = _as_matrix(x.reshape(-1))
    means = [matrix.mean(dim, dtype=torch.float32) for dim in (0, 1)]
    return torch.cat([*means, rest.sum(0, keepdim=True, dtype=torch.float32) / _WIDTH])


def is_plain_memory(x: torch.Tensor) -> bool:
    return x.is_cpu and x.is_contiguous() and not x.is_conj() and not x.is_neg() and not is_deferred(x)


def checksum_of_memory(x: torch.Tensor) -> int:
    """Of a contiguous tensor on the host. `numpy()` would fix the size of its memory, which FSDP2 changes."""
    return zlib.crc32(ctypes.string_at(x.data_ptr(), x.nbytes))


def checksum(x: torch.Tensor) -> int:
    """Of the bits of `x`, or of their summary. It waits for the device."""
    is_ready = x.nbytes <= SMALL_BYTES and is_plain_memory(x)
    return checksum_of_memory(x if is_ready else _exact_summary(x.detach()).cpu())


def thorough_checksum(x: torch.Tensor) -> int:
    """Of every bit, on the host, with all NaNs as one."""
    x = x.detach().cpu()
    if _may_round(x):
        x = x.masked_fill(x.isnan(), torch.nan)
    return zlib.crc32(_bytes_of(x).clone().numpy().data)


class Fingerprints:
    """Of tensors as they were when this was made. `table` maps each key to a name and a checksum."""

    is_deferred = False
    occasion = ""  # for a message

    def __init__(self, table: dict[str, tuple[str, int]]) -> None:
        self.table = table

    def digest(self) -> int:
        return hash(tuple([number for _, number in self.table.values()]))

    def reference(self) -> dict[str, Any]:
        """What the first rank sends the others if their digests differ."""
        return {key: (number, None) for key, (_, number) in self.table.items()}

    def compared(self, reference: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
        """The table, with the first rank's checksum wherever the values differ only by rounding."""
        return self.table


class DeferredFingerprints(Fingerprints):
    """Computed on the GPU and copied to the host asynchronously. The next call compares them."""

    is_deferred = True
    occasion = "in the previous call"

    def __init__(self, tensors: Iterable[Named]) -> None:
        # A decoding step has a few small inputs for each layer. One kernel joins those of each dtype.
        batches: dict[torch.dtype, list[Named]] = defaultdict(list)
        for key, name, x in tensors:
            if x.nbytes > SMALL_BYTES:
                x = (_rounded_summary if _may_round(x) else _exact_summary)(x.detach())
            batches[x.dtype].append(Named(key, name, x))
        with torch.no_grad():
            joined = [flatten_tensors([each.tensor for each in batch]) for batch in batches.values()]
            data = torch.cat([_bytes_of(x.float() if _may_round(x) else x) for x in joined])
        self._entries = [
            (key, name, x.numel() * (4 if may_round else x.itemsize), may_round)
            for batch, may_round in zip(batches.values(), map(_may_round, joined), strict=True)
            for key, name, x in batch
        ]
        self._data = data.to("cpu", non_blocking=True)  # into pinned memory
        self._copied = torch.cuda.current_stream(data.device).record_event() if data.is_cuda else None

    def digest(self) -> int:
        if self._copied is not None:
            self._copied.synchronize()  # the GPU stays busy: the previous call is queued behind the copy
            self._copied = None
        return checksum_of_memory(self._data)

    def _parts(self) -> Iterator[tuple[str, str, int, list[float] | None]]:
        """Each key, name and checksum, with the summary if it may be rounded."""
        parts = self._data.split([size for _, _, size, _ in self._entries])
        for (key, name, _, may_round), part in zip(self._entries, parts, strict=True):
            numbers = part.clone().view(torch.float32).tolist() if may_round else None
            yield key, name, checksum_of_memory(part), numbers

    def reference(self) -> dict[str, Any]:
        return {key: (number, numbers) for key, _, number, numbers in self._parts()}

    def compared(self, reference: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
        table = {}
        for key, name, number, numbers in self._parts():
            first, theirs = reference.get(key, (None, None))
            table[key] = name, first if _is_close(numbers, theirs) else number
        return table


def _is_close(own: list[float] | None, theirs: list[float] | None) -> bool:
    if own is None or theirs is None or len(own) != len(theirs):
        return False
    a, b = torch.tensor(own, device="cpu"), torch.tensor(theirs, device="cpu")
    if not torch.equal(finite := a.isfinite(), b.isfinite()):
        return False
    a, b = a[finite].double(), b[finite].double()
    # Relative to their spread, since the means of any two images, say, are near each other.
    return bool((a - b).norm() <= _ROUNDING * (b - b.mean()).norm() + _ROUNDING**2 * b.norm())


def fingerprints_of(tensors: list[Named], is_thorough: bool = False) -> list[Fingerprints]:
    of = thorough_checksum if is_thorough else checksum
    table = {key: (name, of(x)) for key, name, x in tensors if is_thorough or not is_deferred(x)}
    later = [each for each in tensors if each.key not in table]
    if not later or is_capturing():
        return [Fingerprints(table)]
    return [Fingerprints(table), DeferredFingerprints(later)]


def _generators(device_type: str) -> list[torch.Generator]:
    """PyTorch's default ones. Ranks that run one model keep them in the first rank's state."""
    if device_type == "cpu":
        return [torch.default_generator]
    module = torch.get_device_module(device_type)
    return [torch.default_generator, module.default_generators[module.current_device()]]


def generator_digest(device_type: str) -> int:
    digest = checksum_of_memory(torch.default_generator.get_state())
    if device_type == "cpu":
        return digest
    generator = _generators(device_type)[1]
    return hash((digest, generator.initial_seed(), generator.get_offset()))


def generator_states(device_type: str) -> list[str]:
    return [generator.get_state().numpy().tobytes().hex() for generator in _generators(device_type)]


def set_generator_states(device_type: str, states: list[str]) -> None:
    for generator, state in zip(_generators(device_type), states, strict=True):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
