"""What a rank is about to do: as a list of facts, as their digest, and as a message if ranks differ."""

import hashlib
import operator
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tpcompile.errors import ShardingError
from tpcompile.layout import Size

DIGEST_BITS = 56
HOLE = "\0"  # stands for a size in a fact's text
_MOST_SHOWN = 3

FAILURE = "a failure"  # a topic, whose fact says in its note what went wrong

_SAME_BRANCHES = (
    "Take the same branches on every rank, with the same marks and the same train() or eval(), "
    "and move code that depends on the rank out of the compiled function."
)
# Each with its fix. An earlier topic is the likelier cause of a later one.
_TOPICS = {
    "what to do next": "Make the same calls on every rank, in the same order.",
    "the model": "Build the same model on every rank.",
    "the order of the model's tensors": "Build the model in one order on every rank, and not from a set.",
    "the plan": "Give parallelize the same arguments on every rank.",
    "the options": "Give torch.compile the same arguments on every rank.",
    "the modes": "Use no_grad, inference_mode, requires_grad and autocast alike on every rank.",
    "the parameters": "Call the same modules on every rank, and shard them alike.",
    "the inputs": "Give every rank of the mesh the same inputs.",
    "the collectives": _SAME_BRANCHES,
    "the operations": _SAME_BRANCHES,
    "the transports": "Run with TORCH_LOGS=recompiles, and remove what makes some ranks compile alone.",
    "the CUDA graphs": "Run with TORCH_LOGS=recompiles, and remove what makes some ranks compile alone.",
    "the writes to weights": "Edit weights and step the optimizer on every rank, and not on some alone.",
    "the values": (
        "Give every rank of the mesh the same data: no DistributedSampler, and one seed for a shuffle. "
        "Pass a rank's own rows as a DTensor, or parallelize on mesh['tp'] and add FSDP2. "
        "After adding a layer, call parallelize again."
    ),
}
_SEQUENCES = ("the collectives", "the operations")  # only their first difference is of use


class RankMismatch(ShardingError):
    """The ranks are not about to do the same. All get the same `topic`, such as "the collectives"."""

    def __init__(self, message: str, topic: str = "") -> None:
        super().__init__(message)
        self.topic = topic


class Fact(NamedTuple):
    """Ranks must agree on the first four fields. The other two are only for the message."""

    topic: str
    subject: str
    text: str
    sizes: tuple[Size, ...] = ()  # they fill the holes in `text`; further ones are compared but not shown
    name: str = ""  # this rank's name for the subject
    note: str = ""


def call_fact(text: str, sizes: tuple[Size, ...] = (), note: str = "") -> Fact:
    return Fact("what to do next", "the next step", text, sizes, note=note)


def tensor_text(dtype: object, ndim: int) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(HOLE * ndim)}]"


class CallSignature:
    """The facts of a call. Their dynamic sizes are among `variables`.

    The digest is `base + sum(weight * size)`, where the base and the weights come from a hash of the facts
    without their sizes. Say that they are 5, and 7 and 3, for the fact "input 1 is float32[_, _]":

        static graph   sizes (6, 4)   5 + 7 * 6 + 3 * 4 = 59
        dynamic graph  sizes (n, 4)   17 + 7 * n, which is 59 when it is called with n = 6

    So a call costs one product for each variable, and a rank that has recompiled alone for a dynamic size
    still agrees with its peers.
    """

    def __init__(self, facts: Iterable[Fact], variables: Sequence[Size] = ()) -> None:
        self.facts, self._variables = list(facts), variables
        sizes = [size for fact in self.facts for size in fact.sizes]
        form = repr([(fact.topic, fact.subject, fact.text, len(fact.sizes)) for fact in self.facts])
        count = len(sizes) + 1
        self._base, *weights = struct.unpack(f"<{count}Q", hashlib.shake_128(form.encode()).digest(8 * count))
        totals = dict.fromkeys(variables, 0)
        for size, weight in zip(sizes, weights, strict=True):
            if isinstance(size, int):
                self._base += weight * size
            else:
                totals[size] += weight
        self._weights = list(totals.values())

    def with_fact(self, fact: Fact) -> "CallSignature":
        return CallSignature([*self.facts, fact], self._variables)

    def digest(self, values: Sequence[int]) -> int:
        return sum(map(operator.mul, self._weights, values), self._base) % (1 << DIGEST_BITS)

    def at(self, values: Sequence[int]) -> list[Fact]:
        known: dict[Size, int] = dict(zip(self._variables, values, strict=True))
        return [fact._replace(sizes=tuple(known.get(n, n) for n in fact.sizes)) for fact in self.facts]


def shown(fact: Fact) -> str:
    text = fact.text
    for size in fact.sizes[: text.count(HOLE)]:
        text = text.replace(HOLE, str(size), 1)
    return text


def named(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    *first, last = ranks if len(ranks) <= 8 else (*ranks[:7], f"{len(ranks) - 7} more")
    return f"ranks {', '.join(map(str, first))} and {last}"


def difference(facts: Mapping[tuple[int, ...], Sequence[Fact]]) -> RankMismatch:
    """The error for sets of ranks that each have their own facts."""
    for ranks, (first, *_) in facts.items():
        if first.topic == FAILURE:
            who = named(ranks).capitalize()
            return RankMismatch(f"{who} could not {first.text}, so no rank goes on. {first.note}", FAILURE)
    tables = {ranks: {(fact.topic, fact.subject): fact for fact in own} for ranks, own in facts.items()}
    lines: dict[str, list[str]] = {topic: [] for topic in _TOPICS}
    for key in dict.fromkeys(key for table in tables.values() for key in table):
        if line := _line({ranks: table.get(key) for ranks, table in tables.items()}):
            lines[key[0]].append(line)
    cause = next(topic for topic in _TOPICS if lines[topic])
    most = 1 if cause in _SEQUENCES else _MOST_SHOWN
    parts = [f"The ranks disagree on {cause}:", *(f"  {line}" for line in lines[cause][:most])]
    if len(lines[cause]) > most and cause not in _SEQUENCES:
        parts.append(f"  and {len(lines[cause]) - most} more")
    later = [topic for topic in _SEQUENCES if topic != cause and lines[topic]]
    if later and cause not in ("what to do next", "the options"):
        parts += [f"The first of {later[0]} that differs:", f"  {lines[later[0]][0]}"]
    return RankMismatch("\n".join([*parts, _TOPICS[cause]]), cause)


def _line(facts: Mapping[tuple[int, ...], Fact | None]) -> str | None:
    """The message's line about one subject, or None if the ranks agree on it."""
    variants: dict[Any, tuple[Fact | None, list[int]]] = {}
    for ranks, fact in facts.items():
        variants.setdefault(fact and (fact.text, tuple(fact.sizes)), (fact, []))[1].extend(ranks)
    if len(variants) == 1:
        return None
    first = next(fact for fact in facts.values() if fact)

    def variant(fact: Fact | None, ranks: list[int]) -> str:
        notes = fact and ", ".join(filter(None, [fact.name * (fact.name != first.name), fact.note]))
        return f"{shown(fact) if fact else 'absent'} on {named(sorted(ranks))}" + f" ({notes})" * bool(notes)

    return f"{first.name or first.subject} is " + ", and ".join(variant(*each) for each in variants.values())
