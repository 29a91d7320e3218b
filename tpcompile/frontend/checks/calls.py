"""Before each call of a graph and of its backward, the ranks make sure that all are making that call."""

import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.distributed.tensor import DTensor

from ...options import Options
from ...passes.pipeline import Pipeline
from ...runtime.annotation import annotation_of, is_refusal
from ...runtime.boundary import FROM_SHARDS, MARK, TO_SHARDS
from ...runtime.checks.facts import HOLE, Claim, Fact, call_fact
from ...runtime.checks.meeting import agree, board_of, groups_along
from ...runtime.mesh import MeshAxis, backend_of
from ...torch_internals import on_real_tensors
from ...torch_internals.checks import compiled_backward_behind, dynamic_argument, next_autograd_number
from ...torch_internals.rehearsal import shard_of
from ..dynamo_graph import all_nodes, example_of
from .inputs import Input, Ranks, input_facts, inputs_of, placements_of, size_reader, whole_inputs
from .operations import operation_facts

Run = Callable[..., Any]

_CALL = call_fact("a call of a compiled graph")
_TURN = sympy.Symbol("turn")
_BACKWARD = Claim([call_fact(f"the backward of call {HOLE}", (_TURN,))], [_TURN])


def annotated_lines(module: fx.GraphModule) -> tuple[list[MeshAxis], list[MeshAxis]]:
    """The axes that split a tensor of Dynamo's graph, and those of the meshes that its marks name."""
    splitting, marked = list[MeshAxis](), list[MeshAxis]()
    for node in all_nodes(module):
        if node.target in (FROM_SHARDS, TO_SHARDS, MARK) and not is_refusal(text := str(node.args[1])):
            annotation = annotation_of(text)
            splitting += (annotation.mesh[cut.axis] for cut in annotation.cuts)
            marked += annotation.mesh if node.target is MARK and node.args[2:] != (False,) else ()
    return splitting, marked


class CallChecks:
    """Made before the backend changes Dynamo's graph, and told the result of each compile by `expect`."""

    def __init__(self, module: fx.GraphModule, options: Options, mode: str | None) -> None:
        self._module, self._level, self._inputs = module, options.checks, inputs_of(module)
        self._traced = [example_of(node) for node in module.graph.find_nodes(op="placeholder")]
        arguments = options.shared | {"mode": mode or "default", "dynamic": dynamic_argument()}
        self._options = [Fact("the options", name, repr(value)) for name, value in arguments.items()]
        self._autocasts = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        }
        self._claims: dict[str, Claim] = {}
        self._replicas: dict[str, list[tuple[int, str]]] = {}  # the positions and names of equal inputs

    def expect(self, pipeline: Pipeline, is_captured: bool) -> None:
        """A graph with no collective and no mark is not checked, so one rank may run it alone."""
        splitting, marked = annotated_lines(self._module)
        lines = [turn.line for turn in pipeline.outline.turns] + (marked if self._level else [])
        facts = {
            name: [_CALL, *self._options, *(self._facts(pipeline, name, ranks) if self._level else ())]
            for name, ranks in groups_along(lines and lines + splitting).items()
        }
        sizes = (size for own in facts.values() for fact in own for size in fact.sizes)
        variables = list(dict.fromkeys(size for size in sizes if not isinstance(size, int)))
        self._claims = {name: Claim(own, variables) for name, own in facts.items()}
        self._undated = {name for name in facts if is_captured and self._level and _uses_nccl(name)}
        self._read_sizes = size_reader(self._traced, variables)
        self._has_backward = pipeline.has_backward
        self._has_whole_gradients = not pipeline.outline.has_own_collectives

    def _facts(self, pipeline: Pipeline, group: str, ranks: Ranks) -> list[Fact]:
        outline = pipeline.outline
        whole = whole_inputs(self._module, outline, ranks)

        def is_alike(x: Input) -> bool:
            return ranks in placements_of(x.value) if isinstance(x.value, DTensor) else x.node in whole

        def is_equal(x: Input) -> bool:
            return not isinstance(x.value, DTensor) or placements_of(x.value)[ranks].is_replicate()

        alike = list(filter(is_alike, self._inputs))
        self._replicas[group] = [(x.position, x.name) for x in alike if is_equal(x)]
        inputs = input_facts(alike, pipeline.has_backward)
        return [
            Fact("the modes", "the recording of gradients", "on" if pipeline.has_backward else "off"),
            Fact("the modes", "autocast", str(self._autocasts or "off")),
            *inputs.values(),
            *outline.facts(group),
            *_protocol_facts(pipeline, group),
            *operation_facts(self._module, outline.origins, {x: fact.subject for x, fact in inputs.items()}),
        ]

    def before(self, run: Run) -> Run:
        if not self._claims:
            return run

        def unchecked(*args: Any) -> Any:
            # The ranks still agree to stop checking, or one that did not would wait for ever.
            boards = {name: board for name in self._claims if (board := board_of(name)) and not board.is_off}
            if boards:
                agree((name, self._claims[name], ()) for name in boards)
                for board in boards.values():
                    board.is_off = True
            return run(*args)

        def checked(*args: Any) -> Any:
            turns = self._check(args)
            if not self._has_backward or not turns:
                return run(*args)
            first_number = next_autograd_number()
            results = run(*args)
            behind = compiled_backward_behind  # a graph may only write to its inputs
            if node := behind(results, first_number) or behind(args, first_number):
                compares = self._level == "values" and self._has_whole_gradients
                node.register_prehook(functools.partial(_check_backward, turns, compares))
            return results

        return checked if self._level else unchecked

    def _check(self, args: Sequence[Any]) -> dict[str, int]:
        """Returns this call's number in each group that has peers."""
        sizes, turns = self._read_sizes(args), {}
        while self._undated:
            self._date(self._undated.pop())
        agree([(name, claim, sizes) for name, claim in self._claims.items()])
        for name in self._claims:
            if board := board_of(name):
                board.is_off, turns[name] = False, board.turn
        if self._level == "values":
            _compare_values({name: [(label, args[i]) for i, label in self._replicas[name]] for name in turns})
        return turns

    def _date(self, group: str) -> None:
        """NCCL has all ranks capture a collective together, so none may change graphs alone."""
        if board := board_of(group):
            fact = Fact("the CUDA graphs", "the graph", f"one that first ran in call {board.turn + 1}")
            self._claims[group] = self._claims[group].with_fact(fact)


def _protocol_facts(pipeline: Pipeline, group: str) -> list[Fact]:
    """Ranks that carry one collective in different ways would wait for each other for ever."""
    ways = pipeline.protocols.get(group, {}).items()
    return [Fact("the transports", f"collective {number + 1}", way) for number, way in sorted(ways)]


def _uses_nccl(group: str) -> bool:
    return (backend_of(group, "cuda") or "").startswith("nccl")  # also "nccl2" and "nccl-lazy"


@torch.compiler.disable
def _check_backward(turns: dict[str, int], compares_values: bool, gradients: Sequence[Any]) -> None:
    agree([(name, _BACKWARD, (turn,)) for name, turn in turns.items()])
    if compares_values:
        plain = [
            (f"the gradient of output {i}", x) for i, x in enumerate(gradients) if type(x) is torch.Tensor
        ]
        _compare_values(dict.fromkeys(turns, plain))


def _compare_values(tensors: dict[str, list[tuple[str, torch.Tensor]]]) -> None:
    def claim(named: list[tuple[str, torch.Tensor]]) -> Claim:
        facts = (
            Fact("the values", str(i), f"a tensor with the checksum {_checksum(x):08x}", name=name)
            for i, (name, x) in enumerate(named)
        )
        return Claim(itertools.chain([_CALL], facts))

    agree((group, claim(named), ()) for group, named in tensors.items())


def _checksum(x: torch.Tensor) -> int:
    """Of the bits, with all NaNs as one."""
    with on_real_tensors():
        x = shard_of(x).detach().to_dense().cpu().resolve_conj().resolve_neg()
        if x.is_floating_point() and x.element_size() > 1:
            x = x.masked_fill(x.isnan(), torch.nan)
        return zlib.crc32(
            x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
        )
