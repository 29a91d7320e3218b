"""Before each call of a graph and of its backward, the ranks make sure that all are making that call."""

import functools
import sys
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import torch.distributed as dist
from torch import fx, nn
from torch.distributed.tensor import DTensor

from tpcompile.api.options import Options
from tpcompile.compat import tags_of, write_count
from tpcompile.compat.checks import compiled_backward_behind, dynamic_argument, next_autograd_number
from tpcompile.compat.pipelining import is_probing_shapes
from tpcompile.compat.provenance import graph_break_of
from tpcompile.errors import ShardingError
from tpcompile.model.consistency.saved_weights import SavedWeights
from tpcompile.model.consistency.tensors import fingerprints_of_all, placements_of
from tpcompile.model.consistency.uncompiled import passes_own_rows
from tpcompile.runtime.annotation import annotation_of, is_refusal
from tpcompile.runtime.boundary import ENTER, FROM_SHARDS, MARK, TO_SHARDS
from tpcompile.runtime.consistency.compare import (
    GroupCheck,
    RankCheck,
    agree,
    digest_exchange_of,
    groups_along,
)
from tpcompile.runtime.consistency.digest_exchange import DigestExchange
from tpcompile.runtime.consistency.facts import HOLE, CallSignature, Fact, call_fact
from tpcompile.runtime.consistency.fingerprints import Fingerprints
from tpcompile.runtime.context import writes_among
from tpcompile.runtime.mesh import MeshAxis, backend_of

from ...ir.dynamo_graph import all_nodes, example_of, outputs_of, parts_of
from ...ir.plan import CollectiveSchedule
from ...ir.result import CompileResult
from .inputs import (
    GraphInput,
    Ranks,
    input_facts,
    inputs_of,
    rank_local_nodes,
    replicated_inputs,
    size_reader,
)
from .operations import operation_facts
from .values import Compared, ValueReader

Run = Callable[..., Any]

_CALL = call_fact("a call of a compiled graph")
_TURN = sympy.Symbol("turn")
_BACKWARD = CallSignature([call_fact(f"the backward of call {HOLE}", (_TURN,))], [_TURN])
_REPLICAS_BACKWARD = CallSignature([call_fact("a backward that trains replicated weights")])


def annotated_axes(module: fx.GraphModule) -> tuple[list[MeshAxis], list[MeshAxis]]:
    """The axes that split a tensor of Dynamo's graph, and those of the meshes that its marks name."""
    splitting, marked = list[MeshAxis](), list[MeshAxis]()
    for node in all_nodes(module):
        if node.target in (FROM_SHARDS, TO_SHARDS, MARK) and not is_refusal(text := str(node.args[1])):
            annotation = annotation_of(text)
            splitting += (annotation.mesh[shard.axis] for shard in annotation.shards)
            marked += annotation.mesh if node.target is MARK and node.args[2:] != (False,) else ()
    return splitting, marked


def _take_entries(module: fx.GraphModule) -> list[MeshAxis]:
    """Removes the ops that say which models the graph enters. Returns their axes if more code follows it."""
    axes = list[MeshAxis]()
    for part in parts_of(module):
        if entries := part.graph.find_nodes(op="call_function", target=ENTER):
            for node in entries:
                axes += annotation_of(node.args[0]).mesh
                part.graph.erase_node(node)
            part.recompile()
    return axes if graph_break_of(module) else []


def _training_axes(module: fx.GraphModule) -> list[MeshAxis]:
    """All axes of the meshes of the weights that the graph trains."""
    reads = (node for node in all_nodes(module) if node.target in (FROM_SHARDS, MARK))
    trained = (node.args[1] for node in reads if getattr(example_of(node.args[0]), "requires_grad", False))
    annotations = (annotation_of(text) for text in dict.fromkeys(map(str, trained)) if not is_refusal(text))
    return [axis for annotation in annotations if annotation.kind == "weight" for axis in annotation.mesh]


class _Peers(NamedTuple):
    """The other ranks of one group. A graph must not keep their exchange open once the group is destroyed."""

    exchange: weakref.ref[DigestExchange]
    signature: CallSignature | None  # None for replicas, which meet only in backward
    reader: ValueReader
    shares_generators: bool


class _Call(NamedTuple):
    """What backward needs to know of its forward, in one group."""

    exchange: DigestExchange
    turn: int | None
    inputs: list[Fingerprints]


class CallChecks:
    """It reads Dynamo's graph as the user wrote it, and is told the result of each compile by `expect`."""

    def read_graph(self, module: fx.GraphModule, options: Options, mode: str | None) -> None:
        self._entered = _take_entries(module)
        self._module, self._level, self._inputs = module, options.checks, inputs_of(module)
        self._overwritten = {x.position for x in self._inputs if write_count(x.value)}
        self._weights = {x.position: x.name for x in self._inputs if isinstance(x.value, nn.Parameter)}
        parts, outputs = rank_local_nodes(module), outputs_of(module)
        self._replicated_outputs = [i for i, x in enumerate(outputs) if x not in parts] if parts else None
        self._traced = [example_of(node) for node in module.graph.find_nodes(op="placeholder")]
        arguments = options.shared | {"mode": mode or "default", "dynamic": dynamic_argument()}
        self._options = [Fact("the options", name, repr(value)) for name, value in arguments.items()]
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._autocasts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        self._signatures: dict[str, CallSignature] = {}
        self._readers: dict[str, ValueReader] = {}

    def expect(self, result: CompileResult, is_captured: bool) -> None:
        """A graph with no collective and no mark is not checked, so one rank may run its forward alone."""
        schedule, (splitting, marked) = result.schedule, annotated_axes(self._module)
        axes = [each.axis for each in schedule.records] + (marked + self._entered if self._level else [])
        groups = groups_along(axes and axes + splitting)
        facts = {
            name: [_CALL, *self._options, *(self._facts(result, name, ranks) if self._level else ())]
            for name, ranks in groups.items()
        }
        sizes = (size for own in facts.values() for fact in own for size in fact.sizes)
        variables = list(dict.fromkeys(size for size in sizes if not isinstance(size, int)))
        self._signatures = {name: CallSignature(own, variables) for name, own in facts.items()}
        self._undated = {name for name in facts if is_captured and self._level and _uses_nccl(name)}
        self._read_sizes = size_reader(self._traced, variables)
        self._has_backward = result.has_backward
        # A model that calls collectives itself may give its ranks different values on purpose.
        self._is_one_program = not schedule.has_own_collectives
        self._shares_generators = self._is_one_program or (
            result.is_random and _draws_replicas(self._module, schedule, groups)
        )
        self._device_type = axes[0].device_type if axes else "cpu"
        self._peers: list[_Peers] = []  # known from the first call on
        self._world: Callable[[], object] = lambda: None  # the default process group of that call
        # Replicas may differ while they infer. They meet in backward, where a difference would spoil them.
        compares_replicas = self._level and self._has_backward and self._is_one_program
        trained = _training_axes(self._module) if compares_replicas else []
        self._axes = [*(axes and axes + splitting), *trained]
        groups = groups_along(self._axes)
        self._readers = {name: self._reader(schedule, ranks) for name, ranks in groups.items()}

    def _alike(self, schedule: CollectiveSchedule, ranks: Ranks) -> list[GraphInput]:
        """The inputs that have one shape on these ranks."""
        replicated = replicated_inputs(self._module, schedule, ranks)

        def is_alike(x: GraphInput) -> bool:
            return ranks in placements_of(x.value) if isinstance(x.value, DTensor) else x.node in replicated

        return list(filter(is_alike, self._inputs))

    def _reader(self, schedule: CollectiveSchedule, ranks: Ranks) -> ValueReader:
        def is_equal(x: GraphInput) -> bool:
            return not isinstance(x.value, DTensor) or placements_of(x.value)[ranks].is_replicate()

        alike = self._alike(schedule, ranks)
        keys = {node: fact.subject for node, fact in input_facts(alike, False).items()}
        inputs = (
            Compared(i, keys.get(node, name), name, isinstance(x, nn.Parameter), i in self._overwritten)
            for i, node, x, name, _ in filter(is_equal, alike)
        )
        return ValueReader(inputs, self._has_backward, self._level == "values")

    def _facts(self, result: CompileResult, group: str, ranks: Ranks) -> list[Fact]:
        schedule, ways = result.schedule, sorted(result.plan.protocols(group).items())
        inputs = input_facts(self._alike(schedule, ranks), result.has_backward)
        return [
            Fact("the modes", "the recording of gradients", "on" if result.has_backward else "off"),
            Fact("the modes", "autocast", str(self._autocasts or "off")),
            *inputs.values(),
            *schedule.facts(group),
            # Ranks that carry one collective in different ways would wait for each other for ever.
            *(Fact("the transports", f"collective {number + 1}", way) for number, way in ways),
            *operation_facts(self._module, schedule.origins, {x: fact.subject for x, fact in inputs.items()}),
        ]

    def before(self, run: Run) -> Run:
        if not self._readers:
            return run

        def unchecked(*args: Any) -> Any:
            # The ranks still agree to stop checking, or one that did not would wait for ever.
            checks = [
                GroupCheck(digest_exchange_of(name), signature)
                for name, signature in self._signatures.items()
            ]
            if checks := [check for check in checks if not check.exchange.is_off]:
                agree(checks)
                for check in checks:
                    check.exchange.is_off = True
            return run(*args)

        def checked(*args: Any) -> Any:
            if (world := dist.GroupMember.WORLD) is not self._world() and world is not None:
                self._peers, self._world = list(self._connect(args)), weakref.ref(world)
            sizes, checks, calls = self._read_sizes(args), [], []
            is_probe = is_probing_shapes()  # its values are garbage, and its results are discarded
            for exchange_ref, signature, reader, shares_generators in self._peers:
                if (exchange := exchange_ref()) is None:
                    continue  # its process group has been destroyed
                exchange.is_off = False
                values = [] if is_probe else reader.read(args, writes_among(exchange.members))
                if self._has_backward:
                    calls.append(_Call(exchange, None if signature is None else exchange.turn + 1, values))
                if signature is not None:
                    generators = (
                        self._device_type if shares_generators and not exchange.has_own_rows else None
                    )
                    checks.append(GroupCheck(exchange, signature, sizes, values, generators))
            with RankCheck(checks):
                return self._with_checked_backward(run, args, calls) if self._has_backward else run(*args)

        return checked if self._level else unchecked

    def _connect(self, args: Sequence[Any]) -> Iterator[_Peers]:
        """Runs again after a new `init_process_group`, whose groups take the names of the old ones."""
        if self._peers and not all(axis.is_of_this_rank() for axis in self._axes):
            raise ShardingError(
                "This graph was compiled before destroy_process_group(), for a mesh that no longer exists. "
                "Call torch.compiler.reset(), and parallelize the model on a new mesh."
            )
        for name, reader in self._readers.items():
            exchange, signature = digest_exchange_of(name), self._signatures.get(name)
            if signature is not None and name in self._undated:
                # NCCL has all ranks capture a collective together, so none may change graphs alone.
                first = f"one that first ran in call {exchange.turn + 1}"
                signature = signature.with_fact(Fact("the CUDA graphs", "the graph", first))
            shares = self._shares_generators and not passes_own_rows(exchange, args)
            yield _Peers(weakref.ref(exchange), signature, reader, shares)

    def _with_checked_backward(self, run: Run, args: Sequence[Any], calls: list[_Call]) -> Any:
        first_number = next_autograd_number()
        results = run(*args)
        behind = compiled_backward_behind  # a graph may only write to its inputs
        if node := behind(results, first_number) or behind(args, first_number):
            saved = SavedWeights(node, [args[i] for i in self._weights], list(self._weights.values()))
            node.register_prehook(saved.check)
            compared = () if is_probing_shapes() else self._compared(node, results)
            node.register_prehook(functools.partial(self._check_backward, calls, compared))
        return results

    def _compared(self, node: Any, results: Sequence[Any]) -> Container[int]:
        """The numbers of the gradients that must be equal, among those that `node` will be given."""
        if not self._is_one_program:
            return ()
        if self._replicated_outputs is None:
            return range(sys.maxsize)
        replicated = (results[i] for i in self._replicated_outputs)
        return {x.output_nr for x in replicated if getattr(x, "grad_fn", None) is node}

    @torch.compiler.disable
    def _check_backward(self, calls: list[_Call], compared: Container[int], gradients: Sequence[Any]) -> None:
        named = ((f"the gradient of output {i}", x) for i, x in enumerate(gradients) if i in compared)
        values = fingerprints_of_all(named, self._level == "values")
        checks = [
            GroupCheck(exchange, _BACKWARD, (turn,), values)
            if turn is not None
            else GroupCheck(exchange, _REPLICAS_BACKWARD, (), values, earlier_values=inputs)
            for exchange, turn, inputs in calls
        ]
        agree(checks)


def _draws_replicas(module: fx.GraphModule, schedule: CollectiveSchedule, groups: dict[str, Ranks]) -> bool:
    """Whether one rank's code draws a value that it goes on to call replicated, as a residual's dropout."""
    if not schedule.is_adopted:
        return False
    nodes = set().union(*(replicated_inputs(module, schedule, ranks) for ranks in groups.values()))
    names = (getattr(x.target, "__name__", str(x.target)) for x in nodes if x.op.startswith("call"))
    return any(torch.Tag.nondeterministic_seeded in tags_of(name) for name in names)


def _uses_nccl(group: str) -> bool:
    return (backend_of(group, "cuda") or "").startswith("nccl")  # also "nccl2" and "nccl-lazy"
