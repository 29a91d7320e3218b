"""What costs more than a user would expect, the costliest first, each with its fix."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tpcompile.api.plan import with_stars
from tpcompile.compiler.sharding.infer import SMALL_WEIGHT_BYTES

from ..text import counted, listed, short_source, size
from .explanation import Explanation
from .extrapolation import in_any_layer
from .transfers import Transfer

NOTABLE = 0.1  # the least share of a step's time, or of a rank's memory, that is worth a mention


class Surprise(NamedTuple):
    kind: str
    text: str
    fix: str
    seconds: float | None  # its estimated cost in each step. None if it has no estimate, which sorts first.


def surprises_of(explanation: Explanation) -> list[Surprise]:
    finders = (
        _memory,
        _graph_breaks,
        _transfers,
        _replicated_weights,
        _repeated_work,
        _hosts,
        _uneven_batch,
        _uneven_weights,
        _exposed,
    )
    found = [surprise for find in finders for surprise in find(explanation)]
    return sorted(found, key=lambda each: -math.inf if each.seconds is None else -each.seconds)


def _seconds(e: Explanation, transfers: Counter[Transfer]) -> float:
    links = {axis: e.hardware.link(ranks) for axis, ranks in e.axes.items()}
    return sum(n * links[x.axis].seconds(x.kind, x.bytes)[0] for x, n in transfers.items() if x.axis in links)


def _memory(e: Explanation) -> Iterator[Surprise]:
    memory, capacity, scenario = e.memory, e.hardware.memory, e.scenario
    if capacity is None or memory.peak <= capacity:
        return
    state, fixes = memory.parameters + memory.gradients + memory.optimizer, []
    gathered = {*scenario.fully_shard, *(x.axis for x in e.totals.transfers if x.payload == "weight")}
    whole = [axis for axis in scenario.token_axes if axis not in gathered]
    # The role needs an axis that does not split the sequence, if only one of size 1.
    axes = [axis for axis in scenario.mesh if axis != scenario.tensor_axis]
    if state > capacity / 2 and whole and set(axes) - set(scenario.context_parallel):
        fixes.append(
            f"shard the {size(state)} of weights and their state over {listed(whole)} with fully_shard, "
            f"to {size(state / scenario.size_of(whole))}, as --fully-shard {','.join(axes)} does"
        )
    elif state > capacity / 2:
        fixes.append(f"split the {size(state)} of weights and their state over more ranks")
    if any(x.payload == "output" and x.bytes > NOTABLE * capacity for x in e.totals.transfers):
        fixes.append("keep the output from being gathered")
    if memory.activations > capacity / 2 or not fixes:
        ways = ["take fewer tokens at once"] + ["checkpoint the layers"] * bool(memory.activations)
        can_scatter = not scenario.sequence_parallel and scenario.size_of([scenario.tensor_axis]) > 1
        ways += ["use --sequence-parallel"] * can_scatter
        ways += ["split the sequence with --context-parallel"] * (not e.context_axes)
        fixes.append(listed(ways, "or"))
    text = f"It does not fit: a rank peaks at about {size(memory.peak)}, and has {size(capacity)}."
    yield Surprise("memory", text, " ".join(f"{fix[0].upper()}{fix[1:]}." for fix in fixes), None)


def _graph_breaks(e: Explanation) -> Iterator[Surprise]:
    reasons = [graph.graph_break for graph in e.graphs if graph.graph_break]
    if reasons or sum(e.totals.calls) > 1:
        text = f"Forward breaks into {counted(sum(e.totals.calls), 'graph')}"
        text += f", first at: {reasons[0]}." if reasons else "."
        text += " Values that pass between them are gathered."
        text += " So are weights that uncompiled code reads, which the estimates leave out."
        yield Surprise("graph_break", text, "Remove the breaks, which fullgraph=True names.", None)


def _is_asked_for(e: Explanation, x: Transfer) -> bool:
    """Whether it is what the role of its axis means."""
    if x.payload == "weight":
        return x.axis in e.scenario.fully_shard
    return x.payload == "routed" or (x.payload == "activation" and x.axis in e.context_axes)


def _transfers(e: Explanation) -> Iterator[Surprise]:
    left = Counter({x: n for x, n in e.totals.transfers.items() if x.kind in ("all_gather", "all_to_all")})

    def take(belongs: Callable[[Transfer], bool]) -> Counter[Transfer]:
        return Counter({x: left.pop(x) for x in [x for x in left if belongs(x)]})

    def moved(transfers: Counter[Transfer]) -> str:
        total = size(sum(x.bytes * n for x, n in transfers.items()))
        return f"{total} over {listed(x.axis for x in transfers)}"

    def largest(transfers: Counter[Transfer]) -> Transfer:
        return max(transfers, key=lambda x: x.bytes * transfers[x])

    for note in dict.fromkeys(e.step.fallbacks):
        taken = take(lambda x, note=note: x.reader == (note.name, note.source))  # type: ignore[misc]
        text = f"{note.name} at {short_source(note.source)} falls back: {note.reason}"
        fix = "Write it with other ops, or give the weights before it the style 'replicate'."
        yield Surprise("fallback", text + (f" ({moved(taken)})." if taken else "."), fix, _seconds(e, taken))
    # What crosses a graph break is gathered too, and that has a surprise of its own.
    if (taken := take(lambda x: x.payload == "output")) and sum(e.totals.calls) == 1:
        what = largest(taken).name or short_source(largest(taken).source)
        text = f"The result of {what} is returned, and so gathered: {moved(taken)}."
        fix = "Reduce it inside the compiled function, or return tpcompile.shard(...) of it."
        if e.has_loss:
            fix = "Compile a function that returns the loss without the logits, as --loss-only does."
        yield Surprise("gathered_output", text, fix, _seconds(e, taken))
    take(lambda x: _is_asked_for(e, x))
    if taken := take(lambda x: x.payload == "weight"):
        text = f"Weights are gathered in every step: {moved(taken)}, above all {largest(taken).name}."
        fix = "Split them along another dimension, or not at all."
        if largest(taken).axis in e.scenario.token_axes:
            fix = "If memory allows, replicate them along the axes that split the batch."
        yield Surprise("gathered_weight", text, fix, _seconds(e, taken))
    # Under sequence parallelism an all-gather and a reduce-scatter replace an all-reduce, as expected.
    scatters = {(x.axis, x.bytes) for x in e.totals.transfers if x.kind == "reduce_scatter"}
    taken = take(lambda x: x.payload == "activation" and (x.axis, x.bytes) not in scatters)
    if _seconds(e, taken) > NOTABLE * e.time.compute:
        source = short_source(largest(taken).source)
        text = f"Activations are moved between layouts: {moved(taken)}, above all at {source}."
        fix = "Follow each colwise layer with a rowwise one, on an axis that divides the heads."
        yield Surprise("moved_activations", text, fix, _seconds(e, taken))


def _replicated_weights(e: Explanation) -> Iterator[Surprise]:
    ranks, replicated = e.scenario.size_of([e.scenario.tensor_axis]), Counter[str]()
    large = min(SMALL_WEIGHT_BYTES, NOTABLE * sum(weight.bytes for weight in e.weights) / ranks)
    for weight in e.weights:
        if ranks > 1 and weight.bytes > large and set(weight.axes) <= set(e.scenario.fully_shard):
            replicated[with_stars(weight.name)] += weight.bytes
    if replicated:
        ((largest, _),) = replicated.most_common(1)
        modules = {name.rpartition(".")[0] for name in replicated}
        seconds = sum(e.totals.seconds["compute", module] for module in modules) * (1 - 1 / ranks)
        verb = "gathers" if e.scenario.fully_shard else "holds"
        text = f"Every rank {verb} and computes all {size(replicated.total())} of {largest}"
        text += f" and {len(replicated) - 1} more." if len(replicated) > 1 else "."
        fix = "Give each a style in the plan, or have the plan inferred."
        yield Surprise("replicated_weight", text, fix, seconds)


def _repeated_work(e: Explanation) -> Iterator[Surprise]:
    """Where no large replicated weight is the cause, which has a surprise of its own."""
    notes = {note.name: note for note in in_any_layer(e.step.repeated_work)}
    seconds = {name: e.totals.seconds["compute", name] for name in notes}
    if sum(seconds.values()) > NOTABLE * e.time.compute and not any(_replicated_weights(e)):
        note = notes[max(seconds, key=seconds.__getitem__)]
        text = f"Ranks repeat each other's work, above all in {note.name}: {note.reason}."
        fix = "Split its weights in the plan, or give the axis a role that splits the tokens."
        yield Surprise("repeated_work", text, fix, sum(seconds.values()) / 2)


def _hosts_spanned(e: Explanation) -> int:
    """By the tensor axis."""
    return e.hardware.hosts(e.axes[axis]) if (axis := e.scenario.tensor_axis) else 1


def _hosts(e: Explanation) -> Iterator[Surprise]:
    axis, per_host, hosts = e.scenario.tensor_axis, e.hardware.per_host, _hosts_spanned(e)
    if axis and hosts > 1:
        text = f"The axis {axis} spans {hosts} hosts of {per_host} GPUs, so each layer waits for the network."
        fix = f"Put {axis} last in the mesh, with a size that divides {per_host}."
        yield Surprise("spans_hosts", text, fix, e.totals.seconds["exposed", axis])


def _uneven_batch(e: Explanation) -> Iterator[Surprise]:
    batch = e.scenario.batch or 0
    replicas = e.scenario.size_of(axis for axis in e.scenario.token_axes if axis not in e.context_axes)
    if batch % replicas:
        idle = 1 - batch / replicas / -(-batch // replicas)
        text = f"A batch of {batch} over {replicas} replicas leaves {idle:.0%} of their time idle."
        yield Surprise("uneven_batch", text, f"Make --batch a multiple of {replicas}.", idle * e.time.compute)


def _uneven_weights(e: Explanation) -> Iterator[Surprise]:
    shares = [(w, w.bytes / math.prod(w.axes.values())) for w in e.weights if w.axes]
    held, even = sum(w.shard_bytes for w, _ in shares), sum(share for _, share in shares)
    if held > (1 + NOTABLE) * even:
        axes = [axis for w, share in shares if w.shard_bytes > share for axis in w.axes]
        text = f"The first rank holds {held / even:.2f} times an even share of the split weights."
        fix = f"Give {listed(axes)} a size that divides their dimensions."
        # Gathered weights cost each rank the same compute, however they are stored.
        is_slower = not set(axes) <= set(e.scenario.fully_shard)
        yield Surprise("uneven_weights", text, fix, (1 - even / held) * e.time.compute * is_slower)


def _exposed(e: Explanation) -> Iterator[Surprise]:
    """The collectives that this mesh cannot avoid, if waiting for them takes much of the step."""
    for axis in e.axes:
        along = Counter({x: n for x, n in e.totals.transfers.items() if x.axis == axis})
        needed = Counter({x: n for x, n in along.items() if "reduce" in x.kind or _is_asked_for(e, x)})
        seconds = min(_seconds(e, needed), e.totals.seconds["exposed", axis] - _seconds(e, along - needed))
        if seconds <= max(e.time.compute / 2, NOTABLE * e.time.step):
            continue
        if axis != e.scenario.tensor_axis:
            payloads = {x.payload for x in needed if _is_asked_for(e, x)}
            carried = ["gathered weights"] * ("weight" in payloads)
            carried += ["other ranks' tokens"] * bool({"activation", "routed"} & payloads)
            what = listed(carried + ["the sums of gradients"] * bool(e.memory.gradients or not carried))
            fix = "Give each rank more tokens in a step."
        elif _hosts_spanned(e) > 1:
            continue  # that has a surprise of its own
        else:
            what = "the sums of activations"
            fix = f"Make {axis} smaller if the model still fits, and split the batch over the other ranks."
        text = f"Waiting for {what} over {axis} takes {seconds / e.time.step:.0%} of the step."
        yield Surprise("exposed_communication", text, fix, seconds)
