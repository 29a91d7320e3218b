"""A language model of Llama-style blocks, and the ways to split one sequence of it."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import tpcompile
from tpcompile.backend import compile_graph
from tpcompile.tools.demo.model import Block, LanguageModel
from tpcompile.tools.explain.dry_run import fake_mesh
from tpcompile_cli.values import positive


@dataclass(frozen=True)
class Sizes:
    heads: int = 8
    kv_heads: int = 8
    head_size: int = 32
    hidden: int = 768
    layers: int = 4
    vocabulary: int = 1024

    def model(self) -> nn.Module:
        model = LanguageModel(self.vocabulary, 0, self.heads, self.head_size, self.hidden)
        sizes = self.heads * self.head_size, self.heads, self.kv_heads, self.head_size, self.hidden
        model.blocks.extend(Block(*sizes) for _ in range(self.layers))
        return model

    def tokens(self, length: int) -> Tensor:
        """One more than `length`, since the last is only a target."""
        return torch.randint(self.vocabulary, (1, length + 1))


class Way(NamedTuple):
    name: str
    axes: tuple[str, ...]  # the last has all the ranks
    roles: dict[str, Any]

    def mesh_sizes(self, ranks: int) -> dict[str, int]:
        return dict.fromkeys(self.axes, 1) | {self.axes[-1]: ranks}

    def sharded(self, sizes: Sizes, mesh: DeviceMesh) -> nn.Module:
        return tpcompile.parallelize(sizes.model(), mesh, example_inputs=(sizes.tokens(64),), **self.roles)


TENSOR = Way("tensor", ("tp",), {})
SEQUENCE = Way("sequence", ("tp",), {"sequence_parallel": True})
CONTEXT = Way("context", ("cp",), {"context_parallel": "cp"})
SHARDED_CONTEXT = Way("context+fully_shard", ("dp", "cp"), CONTEXT.roles | {"fully_shard": ("dp", "cp")})


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    for field in fields(Sizes):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=positive, default=field.default, help=f"{field.default}")
    parser.add_argument("--codegen", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results")


def sizes_from(arguments: argparse.Namespace) -> Sizes:
    sizes = Sizes(**{field.name: getattr(arguments, field.name) for field in fields(Sizes)})
    if sizes.head_size % 2 or sizes.heads % sizes.kv_heads:
        raise SystemExit("bench: --head-size must be even, and --heads a multiple of --kv-heads.")
    return sizes


@contextlib.contextmanager
def first_rank(way: Way, sizes: Sizes, ranks: int) -> Iterator[nn.Module]:
    with fake_mesh(way.mesh_sizes(ranks)) as mesh:
        yield way.sharded(sizes, mesh)


def compiled(model: nn.Module, codegen: str) -> Callable[[Tensor], Tensor]:
    torch.compiler.reset()
    options: dict[str, Any] = {"codegen": codegen, "transport": "process_group"}
    return torch.compile(model, backend=compile_graph, fullgraph=True, options=options)


def storage_of(x: Tensor) -> torch.UntypedStorage:
    return (x.to_local() if isinstance(x, DTensor) else x).untyped_storage()
