"""What a kernel's machine code must and must not hold, by GPU and by what limits the kernel.

Triton compiles a kernel that spills, or that exceeds shared memory, without complaint.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum

from tpcompile_kernels.runtime import A100, B200, H100, MI300, Target
from tpcompile_kernels.runtime.offline import Binary
from tpcompile_kernels.workload import Workload

TENSOR_MEMORY_COLUMNS = 512
COMPUTE_BOUND_FLOPS_PER_BYTE = 100
# The copy engine cannot gather. These kernels gather one factor, and the last of them can use it for neither.
GATHERING = ("experts_forward_kernel", "experts_backward_kernel", "experts_outer_kernel")
ONLY_POINTERS = GATHERING[2:]


class Bound(Enum):
    PRODUCTS = "products"  # bound by the tensor cores
    THIN = "thin"  # products of a few rows, bound by memory
    STREAMING = "streaming"  # no products


@dataclass(frozen=True)
class Architecture:
    """Instructions are patterns that match the start of a mnemonic."""

    target: Target
    register_file: int  # 32-bit registers of a multiprocessor, over the threads of a warp
    tensor_cores: str
    fastest_tensor_cores: str
    wide_loads: str
    fastest_loads: str
    fastest_gathers: str
    wide_stores: str
    pipelines: bool  # whether products must read from a ring of tiles in shared memory


_SM80 = Architecture(
    replace(A100, shared_memory=99 * 1024),  # the same tiles serve sm_86 and sm_89, which have less
    register_file=2**16 // 32,
    tensor_cores=r"HMMA|HGMMA|UTCHMMA",
    fastest_tensor_cores=r"HMMA",
    wide_loads=r"UTMALDG|LDG.*\.(128|256)",
    fastest_loads=r"LDGSTS.*\.128",
    fastest_gathers=r"LDGSTS.*\.128",
    wide_stores=r"UTMASTG|STG.*\.(128|256)",
    pipelines=False,
)
_SM90 = replace(_SM80, target=H100, fastest_tensor_cores="HGMMA", fastest_loads="UTMALDG", pipelines=True)

ARCHITECTURES = {
    "sm_80": _SM80,
    "sm_90": _SM90,
    # It takes the portable tiles, of which the smaller have too few rows for its own instruction.
    "sm_100": replace(_SM90, target=B200, fastest_tensor_cores="UTCHMMA|HMMA", pipelines=False),
    "gfx942": Architecture(
        MI300,
        register_file=2**17 // 64,
        tensor_cores=r"v_mfma",
        fastest_tensor_cores=r"v_mfma",
        wide_loads=r"(global|buffer|flat)_load_dwordx4",
        fastest_loads=r"(global|buffer|flat)_load_dwordx4",
        fastest_gathers=r"(global|buffer|flat)_load_dwordx4",
        wide_stores=r"(global|buffer|flat)_store_dwordx[24]",  # a lane holds four neighbours of a product
        pipelines=False,
    ),
}


def is_compute_bound(workload: Workload) -> bool:
    return workload.flops >= COMPUTE_BOUND_FLOPS_PER_BYTE * workload.moved_bytes


def kind_of(binary: Binary, compute_bound: bool) -> Bound:
    """It goes by the work and not by the tile, so a tile that is too small is no excuse."""
    if not binary.multiplies:
        return Bound.STREAMING
    return Bound.PRODUCTS if compute_bound else Bound.THIN


def count(binary: Binary, pattern: str) -> int:
    return sum(times for mnemonic, times in binary.instructions.items() if re.match(pattern, mnemonic))


def faults(binary: Binary, architecture: Architecture, kind: Bound) -> list[str]:
    found = {
        "spills": binary.stack_bytes > 0 or binary.count("STL") > 0,
        "too many registers": binary.registers * binary.warps > architecture.register_file,
        "too much shared memory": binary.shared_memory > architecture.target.shared_memory,
        "too much tensor memory": binary.tensor_memory > TENSOR_MEMORY_COLUMNS,
        "no wide loads": binary.loads_blocks and count(binary, architecture.wide_loads) == 0,
    }
    if kind is not Bound.STREAMING:
        found["no tensor cores"] = count(binary, architecture.tensor_cores) == 0
    if kind is Bound.PRODUCTS:
        fastest = count(binary, architecture.fastest_tensor_cores)
        loads = [architecture.fastest_gathers] * (binary.name in GATHERING)
        loads += [architecture.fastest_loads] * (binary.name not in ONLY_POINTERS)
        found |= {
            "an older generation's tensor cores": fastest < count(binary, architecture.tensor_cores),
            "serialized products": binary.serializes_products,
            "not the fastest loads": any(count(binary, pattern) == 0 for pattern in loads),
            "loads are not pipelined": architecture.pipelines and binary.load_buffers < 2,
            "no wide stores": binary.stores_tiles and count(binary, architecture.wide_stores) == 0,
        }
    return [fault for fault, present in found.items() if present]
