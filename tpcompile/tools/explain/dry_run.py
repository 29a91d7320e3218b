"""Compiles and calls a model as the first rank of a mesh would, on tensors that hold no data."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tpcompile.api.marks import MARK_ATTRIBUTE
from tpcompile.api.options import Options
from tpcompile.backend import dumping_if_asked
from tpcompile.compat import FakeTensorMode, join_fake_world, own_buffers, own_parameters, tree_map_only
from tpcompile.compat.dtensors import shard_of
from tpcompile.compat.provenance import graph_break_of, input_number
from tpcompile.compiler.cost.machine import MachineFor
from tpcompile.compiler.runner import PipelineRunner
from tpcompile.compiler.stage import StageEnd
from tpcompile.errors import ShardingError
from tpcompile.model.state.uninitialized import note_uninitialized

from ..loading.calling import loss_of
from ..loading.loader import Inputs
from ..recording import Recording
from .transfers import ParameterInput, Transfer, repeats_in, routed_transfers, transfers_in

# The stages that an explanation reads. The others are recorded only for a page.
_NEEDED = ("capture", "reshard", "overlap_forward", "overlap_backward")
_TENSOR_TABLES: list[Callable[[nn.Module], dict[str, Any]]] = [own_parameters, own_buffers, vars]


@contextlib.contextmanager
def fake_mesh(sizes: Mapping[str, int]) -> Iterator[DeviceMesh]:
    """As its first rank sees it. That is the fullest, and compiling needs no other."""
    if dist.is_initialized():
        if dist.get_backend() != "fake":
            raise ShardingError("This process is a rank of a real job. Explain a model in one of its own.")
        dist.destroy_process_group()
    join_fake_world(0, math.prod(sizes.values()))
    try:
        yield init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    finally:
        dist.destroy_process_group()


class Graph(Recording):
    """What is kept of one compiled graph."""

    def __init__(
        self,
        runner: PipelineRunner,
        traced: fx.GraphModule,
        inputs: list[ParameterInput | None],
        records_all: bool,
    ) -> None:
        super().__init__(runner, traced)
        self.parameters: dict[str, ParameterInput] = {}  # by the names of their nodes
        self.transfers: list[Transfer] = []
        self.halves: dict[str, fx.Graph] = {}
        self.context_axes: set[str] = set()  # those that split the sequence
        self.bucket_bytes = 0  # the most that a bucket of weights holds
        self.graph_break = graph_break_of(traced)
        self._inputs, self._records_all = inputs, records_all

    def observe(self, end: StageEnd) -> None:
        stage, graph = end.name, end.graph
        if self._records_all or stage in _NEEDED:
            super().observe(end)
        if end.has_failed:
            return
        if stage == "capture":
            numbers = {node.name: input_number(node) for node in graph.find_nodes(op="placeholder")}
            names = {node: self._inputs[i] for node, i in numbers.items() if i is not None}
            self.parameters = {node: name for node, name in names.items() if name is not None}
        elif stage == "reshard":
            self.transfers = list(transfers_in(graph, self.parameters))
            self.context_axes = {axis.name for axis in self._runner.program.context_axes}
        elif stage == "plan_repeats":
            self.transfers += repeats_in(graph, self.transfers)
            self.bucket_bytes = self._runner.program.bucket_bytes
        elif stage == "localize":
            self.transfers += routed_transfers(self.result.plan)
        elif stage.startswith("overlap_"):
            self.halves[stage.removeprefix("overlap_")] = graph


def dry_run(
    model: nn.Module,
    inputs: Inputs,
    options: Options,
    machine: MachineFor | None = None,
    *,
    loss_only: bool = False,
    records_all: bool = False,
) -> tuple[list[Graph], Any]:
    """The graphs that forward calls, in order and with repeats, and its result. `model` stays as it is."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    stand_in = functools.cache(functools.partial(_fake_like, mode))  # so that tied weights stay tied
    names = {id(stand_in(p)): ParameterInput(name, p.requires_grad) for name, p in model.named_parameters()}
    args, kwargs = tree_map_only(torch.Tensor, stand_in, inputs)
    calls: list[Graph] = []

    def backend(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        runner = PipelineRunner(options, dumping_if_asked, machine)
        graph = Graph(runner, module, [names.get(id(x)) for x in examples], records_all)
        run = runner.compile(module, examples)

        def counted(*arguments: Any) -> Any:
            calls.append(graph)
            return run(*arguments)

        return counted

    torch.compiler.reset()
    try:
        with _tensors_replaced(model, stand_in), mode:
            if loss_only:
                return calls, torch.compile(loss_of, backend=backend, dynamic=False)(model, args, kwargs)
            return calls, torch.compile(model, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        torch.compiler.reset()


@contextlib.contextmanager
def _tensors_replaced(model: nn.Module, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    tables = [table_of(x) for x in model.modules() for table_of in _TENSOR_TABLES]
    own = [{key: x for key, x in table.items() if isinstance(x, torch.Tensor)} for table in tables]
    try:
        for table, tensors in zip(tables, own, strict=True):
            table.update({key: stand_in(x) for key, x in tensors.items()})
        note_uninitialized(model)  # a model on `meta` refuses to run
        yield
    finally:
        for table, tensors in zip(tables, own, strict=True):
            table.update(tensors)
        note_uninitialized(model)


def _fake_like(mode: FakeTensorMode, x: torch.Tensor) -> torch.Tensor:
    """On the CPU, with the placements and the mark of `x`."""
    with mode:
        local = shard_of(x)
        new = torch.empty_strided(local.shape, local.stride(), dtype=x.dtype, device="cpu")
        if isinstance(x, DTensor):
            new = DTensor.from_local(new, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
        new = nn.Parameter(new, x.requires_grad) if isinstance(x, nn.Parameter) else new
        if mark := getattr(x, MARK_ATTRIBUTE, None):
            setattr(new, MARK_ATTRIBUTE, mark)
        return new.requires_grad_(x.requires_grad)
