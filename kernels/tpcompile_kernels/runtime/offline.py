"""Compiles what a launcher would launch, without a GPU, and reads the machine code."""

import math
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import triton_private as private
from .target import Runner, Target

_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_TILE_STORE = re.compile(r"tt\.descriptor_store|tt\.store .*tensor<\d+x(?!1x)\d+x")
_RING = re.compile(r"local_alloc\s+: \(\) -> !ttg\.memdesc<(\d+)x\d+x[\dx]+b?f\d+")


@dataclass(frozen=True)
class Binary:
    name: str
    programs: int
    warps: int
    registers: int  # per thread
    stack_bytes: int  # per thread; spilled registers live here
    shared_memory: int
    load_buffers: int  # tiles in the deepest ring of shared memory; 2 or more means pipelined loads
    instructions: Counter[str]  # by full mnemonic, such as LDG.E.128
    multiplies: bool  # whether its source has a `tl.dot`
    loads_blocks: bool  # whether its source loads 100 or more elements at once, and not only flags or sizes
    stores_tiles: bool  # whether its source stores a matrix, and not only a number for each row
    tensor_memory: int  # columns, of the 512 that a multiprocessor has from sm_100 on

    @property
    def serializes_products(self) -> bool:
        """Whether ptxas made each of Hopper's tensor-core instructions wait for the one before."""
        return 0 < self.count("HGMMA") <= self.count("WARPGROUP", "DEPBAR")

    def count(self, opcode: str, *modifiers: str) -> int:
        """The number of `opcode` instructions that carry all of `modifiers`."""
        parsed = ((mnemonic.split("."), count) for mnemonic, count in self.instructions.items())
        return sum(count for parts, count in parsed if parts[0] == opcode and set(modifiers) <= set(parts))


class Launch:
    """A launch that has not been compiled yet. Launches with the same `key` share a binary."""

    def __init__(self, target: Target, kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        if target.is_cpu:
            raise ValueError("only a GPU target can be compiled for")
        self.target, self.name, self.programs = target, kernel.__name__, programs
        self._specialization = private.Specialization(kernel, target, arguments)
        self.key = self._specialization.key

    def compile(self) -> Any:
        """Threads can do this side by side, since the compiler releases the interpreter's lock."""
        return self._specialization.compile()

    def binary(self) -> Binary:
        compiled = self.compile()
        read = _read_amd if self.target.amd_architecture else _read_nvidia
        registers, stack_bytes, instructions = read(compiled.asm)
        return Binary(
            name=compiled.name,
            programs=self.programs,
            warps=compiled.metadata.num_warps,
            registers=registers,
            stack_bytes=stack_bytes,
            shared_memory=compiled.metadata.shared,
            load_buffers=max(map(int, _RING.findall(compiled.asm["ttgir"])), default=0),
            instructions=Counter(instructions),
            multiplies=" tt.dot " in compiled.asm["ttir"],
            loads_blocks=_loads_blocks(compiled.asm["ttir"]),
            stores_tiles=bool(_TILE_STORE.search(compiled.asm["ttir"])),
            tensor_memory=getattr(compiled.metadata, "tmem_size", None) or 0,
        )


class Collector(Runner):
    """A runner that only collects `launches`, so it also takes meta tensors."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self.launches.append(Launch(self.target, kernel, programs, arguments))


def _loads_blocks(source: str) -> bool:
    shapes = re.findall(r"tt\.(?:descriptor_)?load .*tensor<((?:\d+x)+)", source)
    return any(math.prod(map(int, shape.split("x")[:-1])) >= 100 for shape in shapes)


def _read_nvidia(assembly: dict[str, Any]) -> tuple[int, int, list[str]]:
    listing = _disassemble(assembly["cubin"])
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", listing))
    return int(usage["REG"]), int(usage["STACK"]), _INSTRUCTION.findall(listing)


def _read_amd(assembly: dict[str, Any]) -> tuple[int, int, list[str]]:
    listing = assembly["amdgcn"]
    usage = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s+(\d+)", listing))
    instructions = re.findall(r"^\t([a-z]\w+)", listing, re.MULTILINE)
    return int(usage["vgpr_count"]), int(usage["private_segment_fixed_size"]), instructions


def _disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [private.disassembler_path(), "--dump-resource-usage", "--dump-sass", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    return done.stdout + done.stderr
