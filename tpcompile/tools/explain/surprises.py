"""What costs more than a user would expect, the costliest first, each with its mend."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tpcompile.api.plan import with_stars
from tpcompile.compiler.sharding.infer import SMALL_WEIGHT_BYTES

from .explanation import Explanation
from .text import counted, listed, place, size
from .transfers import Transfer

NOTABLE = 0.1  # of a step's time, or of a rank's share


class Surprise(NamedTuple):
    kind: str
    text: str
    mend: str
    seconds: float | None  # its estimated cost in each step. None is worse than any, or unknown.


def surprises_of(explanation: Explanation) -> list[Surprise]:
    finders = (_memory, _graph_breaks, _transfers, _whole_weights, _hosts, _uneven, _exposed)
    found = [surprise for find in finders for surprise in find(explanation)]
    return sorted(found, key=lambda each: -math.inf if each.seconds is None else -each.seconds)


def _seconds(e: Explanation, transfers: Counter[Transfer]) -> float:
    links = {axis: e.hardware.link(ranks) for axis, ranks in e.axes.items()}
    return sum(n * links[x.axis].seconds(x.kind, x.bytes)[0] for x, n in transfers.items() if x.axis in links)


def _memory(e: Explanation) -> Iterator[Surprise]:
    memory, room, setting = e.memory, e.hardware.memory, e.setting
    if room is None or memory.peak <= room:
        return
    state, mends = memory.parameters + memory.gradients + memory.optimizer, []
    if state > room / 2 and setting.replicas > 1 and not _splits_weights_over_replicas(e):
        mends.append(
            f"shard the {size(state)} of weights and their state over {listed(setting.batch_axes)} "
            f"with fully_shard, to {size(state / setting.replicas)}"
        )
    elif state > room / 2:
        mends.append(f"split the {size(state)} of weights and their state over more ranks")
    if any(x.cargo == "output" and x.bytes > NOTABLE * room for x in e.tally.transfers):
        mends.append("keep the output from being gathered")
    if memory.activations > room / 2 or not mends:
        ways = ["take fewer tokens at once"] + ["checkpoint the layers"] * bool(memory.activations)
        mends.append(listed(ways + ["use --sequence-parallel"] * (not setting.sequence_parallel), "or"))
    text = f"It does not fit: a rank peaks at about {size(memory.peak)}, and has {size(room)}."
    yield Surprise("memory", text, " ".join(map(_sentence, mends)), None)


def _splits_weights_over_replicas(e: Explanation) -> bool:
    return any(x.cargo == "weight" and x.axis in e.setting.batch_axes for x in e.tally.transfers)


def _graph_breaks(e: Explanation) -> Iterator[Surprise]:
    reasons = [graph.graph_break for graph in e.graphs if graph.graph_break]
    if reasons or sum(e.tally.calls) > 1:
        text = f"Forward breaks into {counted(sum(e.tally.calls), 'graph')}"
        text += f", first at: {reasons[0]}." if reasons else "."
        text += " What passes between them is gathered. So are weights that uncompiled code reads, uncounted."
        yield Surprise("graph_break", text, "Remove the breaks, which fullgraph=True names.", None)


def _transfers(e: Explanation) -> Iterator[Surprise]:
    left = Counter({x: n for x, n in e.tally.transfers.items() if x.kind in ("all_gather", "all_to_all")})

    def take(belongs: Callable[[Transfer], bool]) -> Counter[Transfer]:
        return Counter({x: left.pop(x) for x in [x for x in left if belongs(x)]})

    def moved(transfers: Counter[Transfer]) -> str:
        total = size(sum(x.bytes * n for x, n in transfers.items()))
        return f"{total} over {listed(x.axis for x in transfers)}"

    def largest(transfers: Counter[Transfer]) -> Transfer:
        return max(transfers, key=lambda x: x.bytes * transfers[x])

    for note in dict.fromkeys(e.step.fallbacks):
        taken = take(lambda x, note=note: x.reader == (note.name, note.source))  # type: ignore[misc]
        text = f"{note.name} at {place(note.source)} falls back: {note.reason}"
        mend = "Write it with other ops, or keep the weights before it whole with 'replicate' in the plan."
        yield Surprise("fallback", text + (f" ({moved(taken)})." if taken else "."), mend, _seconds(e, taken))
    # What crosses a graph break is gathered too, and that has a surprise of its own.
    if (taken := take(lambda x: x.cargo == "output")) and sum(e.tally.calls) == 1:
        what = largest(taken)
        text = (
            f"The result of {what.name or place(what.source)} is returned, and so gathered: {moved(taken)}."
        )
        mend = "Reduce it inside the compiled function, or return tpcompile.shard(...) of it."
        if e.has_loss:
            mend = "Compile a function that returns the loss without the logits, as --loss-only does."
        yield Surprise("gathered_output", text, mend, _seconds(e, taken))
    if taken := take(lambda x: x.cargo == "weight"):
        text = f"Weights are gathered in every step: {moved(taken)}, above all {largest(taken).name}."
        mend = "Split them along another dimension, or not at all."
        if largest(taken).axis in e.setting.batch_axes:
            mend = "If memory allows, keep them whole along the axes that split the batch."
        yield Surprise("gathered_weight", text, mend, _seconds(e, taken))
    # Under sequence parallelism each gather has its scatter, and the two stand for an all-reduce.
    scatters = {(x.axis, x.bytes) for x in e.tally.transfers if x.kind == "reduce_scatter"}
    taken = take(lambda x: x.cargo == "activation" and (x.axis, x.bytes) not in scatters)
    if _seconds(e, taken) > NOTABLE * e.time.compute:
        what = largest(taken)
        text = f"Activations are moved between layouts: {moved(taken)}, above all at {place(what.source)}."
        mend = "Follow each colwise layer with a rowwise one, on an axis that divides the heads."
        yield Surprise("moved_activations", text, mend, _seconds(e, taken))


def _whole_weights(e: Explanation) -> Iterator[Surprise]:
    ranks, whole = e.setting.mesh[e.setting.tensor_axis], Counter[str]()
    large = min(SMALL_WEIGHT_BYTES, NOTABLE * sum(weight.bytes for weight in e.weights) / ranks)
    for weight in e.weights:
        if ranks > 1 and weight.held == weight.bytes > large:
            whole[with_stars(weight.name)] += weight.bytes
    if whole:
        modules = {name.rpartition(".")[0] for name in whole}
        seconds = sum(e.tally.seconds["compute", module] for module in modules) * (1 - 1 / ranks)
        text = f"Every rank holds and computes all {size(whole.total())} of {whole.most_common(1)[0][0]}"
        text += f" and {len(whole) - 1} more." if len(whole) > 1 else "."
        mend = "Give each a style in the plan, or have the plan inferred."
        yield Surprise("replicated_weight", text, mend, seconds)


def _spans_hosts(e: Explanation) -> bool:
    return e.hardware.hosts(e.axes[e.setting.tensor_axis]) > 1


def _hosts(e: Explanation) -> Iterator[Surprise]:
    axis, per_host = e.setting.tensor_axis, e.hardware.per_host
    if _spans_hosts(e):
        hosts = e.hardware.hosts(e.axes[axis])
        text = f"The axis {axis} spans {hosts} hosts of {per_host} GPUs, so each layer waits for the network."
        mend = f"Put {axis} last in the mesh, with a size that divides {per_host}."
        yield Surprise("spans_hosts", text, mend, e.tally.seconds["exposed", axis])


def _uneven(e: Explanation) -> Iterator[Surprise]:
    batch, replicas, axis = e.setting.batch or 0, e.setting.replicas, e.setting.tensor_axis
    if batch % replicas:
        idle = 1 - batch / replicas / -(-batch // replicas)
        text = f"A batch of {batch} over {replicas} replicas leaves {idle:.0%} of their time idle."
        yield Surprise("uneven_batch", text, f"Make --batch a multiple of {replicas}.", idle * e.time.compute)
    split = [weight for weight in e.weights if weight.held < weight.bytes]
    held, even = sum(w.held for w in split), sum(w.bytes for w in split) / e.setting.mesh[axis]
    if held > (1 + NOTABLE) * even:
        text = f"The first rank holds {held / even:.2f} times an even share of the split weights."
        mend = f"Give {axis} a size that divides their dimensions."
        yield Surprise("uneven_weights", text, mend, (1 - even / held) * e.time.compute)


def _exposed(e: Explanation) -> Iterator[Surprise]:
    """The sums that any such mesh needs, where they take much of the step."""
    for axis in e.axes:
        sums = Counter({x: n for x, n in e.tally.transfers.items() if x.axis == axis and "reduce" in x.kind})
        others = Counter({x: n for x, n in e.tally.transfers.items() if x.axis == axis}) - sums
        seconds = min(_seconds(e, sums), e.tally.seconds["exposed", axis] - _seconds(e, others))
        is_tensor_axis = axis == e.setting.tensor_axis
        if seconds > max(e.time.compute / 2, NOTABLE * e.time.step) and not (
            is_tensor_axis and _spans_hosts(e)
        ):
            what = "activations" if is_tensor_axis else "gradients"
            text = (
                f"Waiting for the sums of {what} over {axis} takes {seconds / e.time.step:.0%} of the step."
            )
            mend = "Give each rank more tokens in a step."
            if is_tensor_axis:
                mend = (
                    f"Make {axis} smaller if the model still fits, and split the batch over the other ranks."
                )
            yield Surprise("exposed_communication", text, mend, seconds)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
