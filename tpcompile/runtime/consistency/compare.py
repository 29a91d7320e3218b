"""The consistency check. Ranks exchange one digest, and only after a mismatch find out what differs.

The digest has the same size whatever a rank is doing, so ranks that do different things do not hang.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from tpcompile.compat import process_group_named
from tpcompile.errors import ShardingError

from ..context import group_context, writes_among
from ..mesh import MeshAxis
from ..peer.agreement import CHECK_SECONDS
from .digest_exchange import Deadlock, DigestExchange, MissingRanks, open_digest_exchange
from .facts import DIGEST_BITS, FAILURE, CallSignature, Fact, RankMismatch, difference, shown
from .fingerprints import Fingerprints, generator_digest, generator_states, is_capturing, set_generator_states

_RELAYED = "a relayed error"  # a topic, whose fact has the topic and the message of another group's mismatch
_DIGEST_MASK = (1 << DIGEST_BITS) - 1
_THREADS = (
    "Two threads called a sharded model at once, and the ranks might have paired different calls. "
    "Make all calls from one thread, in the same order on every rank."
)


@dataclass(slots=True)
class GroupCheck:
    """What a rank compares with the other ranks of one group."""

    exchange: DigestExchange
    signature: CallSignature
    sizes: Sequence[int] = ()  # of the signature's variables
    values: Sequence[Fingerprints] = ()
    generators: str | None = None  # the ranks take the first one's random state, for this type of device
    earlier_values: Sequence[Fingerprints] = ()  # compared now, since the device has had time to make them
    advice: str | None = None  # for a rank that waits in vain, outside compiled code
    patience: float | None = None  # seconds, if less than the process group's timeout


def digest_exchange_of(name: str) -> DigestExchange:
    """All ranks make the first call for a group together."""
    context = group_context(name)
    if context.digest_exchange is None:
        context.digest_exchange = open_digest_exchange(process_group_named(name))
    return context.digest_exchange


def in_order(groups: Iterable[tuple[str, Iterable[int]]]) -> dict[str, frozenset[int]]:
    """Takes names with their ranks, keeps the groups that have real peers, and sorts them by stride.

    All ranks must check their groups in one order, or they could wait for each other in a circle. On a 2 x 2
    mesh, every rank checks {0, 1} or {2, 3} first, and then {0, 2} or {1, 3}.
    """
    names: dict[tuple[int, ...], str] = {}
    for name, members in sorted(dict(groups).items()):
        ranks = tuple(sorted(members))
        if len(ranks) > 1 and dist.get_backend(process_group_named(name)) != "fake":
            names.setdefault(ranks, name)
    return {names[x]: frozenset(x) for x in sorted(names, key=lambda ranks: (ranks[1] - ranks[0], ranks))}


def groups_along(axes: Iterable[MeshAxis]) -> dict[str, frozenset[int]]:
    return in_order((axis.group.name, axis.ranks) for axis in axes)


def digest_exchanges_along(axes: Iterable[MeshAxis]) -> list[DigestExchange]:
    return list(map(digest_exchange_of, groups_along(axes)))


class RankCheck:
    """Raises `RankMismatch` on every rank unless all agree. Other threads stay out of its `with` block.

    The groups must be `in_order`. A rank that finds a mismatch relays it to its later groups, so that the
    whole mesh raises.
    """

    __slots__ = ("_checks", "_is_failing", "_locked")

    def __init__(self, checks: list[GroupCheck], is_failing: bool = False) -> None:
        self._checks, self._is_failing = checks, is_failing
        self._locked: list[DigestExchange] = []

    def __enter__(self) -> None:
        mismatch: RankMismatch | None = None
        try:
            for check in self._checks:
                exchange = check.exchange
                if not exchange.lock.acquire(False):
                    exchange.is_contended = True
                    exchange.lock.acquire()
                self._locked.append(exchange)
                if exchange.is_contended:
                    exchange.is_contended, mismatch = False, mismatch or RankMismatch(_THREADS, "the threads")
                mismatch = _relay(check, mismatch) if mismatch or self._is_failing else _compare(check)
            if mismatch:
                raise mismatch
        except BaseException as error:
            self.__exit__()
            mismatch = None  # its traceback holds this frame, and the cycle would keep the call's tensors
            if isinstance(error, MissingRanks):
                raise _waited_in_vain(check, error) from error.__cause__
            raise

    def __exit__(self, *_: Any) -> None:
        while self._locked:
            self._locked.pop().lock.release()


def agree(checks: list[GroupCheck], is_failing: bool = False) -> None:
    with RankCheck(checks, is_failing):
        pass


def announce_failure(groups: Iterable[str], action: str, error: BaseException) -> None:
    """Stands in for the check of a call that this rank cannot make. It returns if all ranks failed alike."""
    reason = f"{type(error).__name__}: {error}".strip()
    signature = CallSignature([Fact(FAILURE, "", action, note=reason[:1000])])
    try:
        agree([GroupCheck(digest_exchange_of(name), signature) for name in groups], is_failing=True)
    except ShardingError as mismatch:
        raise mismatch from error


def _relay(check: GroupCheck, mismatch: RankMismatch | None) -> RankMismatch | None:
    """A rank that has an error to raise anyway waits only a short time for its peers."""
    if mismatch:
        check = GroupCheck(check.exchange, CallSignature([Fact(_RELAYED, mismatch.topic, str(mismatch))]))
    try:
        return _compare(replace(check, patience=CHECK_SECONDS)) or mismatch
    except MissingRanks:
        return mismatch


def _compare(check: GroupCheck) -> RankMismatch | None:
    """One digest covers the signature, the writes, the random state and the values.

    If it differs, they are compared one by one. A different random state is no error: it is overwritten.
    """
    exchange, later = check.exchange, list[Fingerprints]()
    if (exchange.deferred or check.generators == "cuda") and is_capturing():
        return None
    due = [*exchange.deferred, *check.earlier_values]
    for each in check.values:
        (later if each.is_deferred else due).append(each)
    writes, values = writes_among(exchange.members), 0
    for each in due:
        values = hash((values, each.digest()))
    random = generator_digest(check.generators) if check.generators else 0
    digest = hash((check.signature.digest(check.sizes), writes - exchange.writes, random, values))
    is_different = exchange.compare(digest & _DIGEST_MASK, check.patience)
    if is_different and (mismatch := _compare_facts(exchange, check.signature, check.sizes)):
        return mismatch
    exchange.deferred, new_writes, exchange.writes = later, writes - exchange.writes, writes
    if not is_different:
        return None
    if check.generators and exchange.compare(random & _DIGEST_MASK):
        set_generator_states(check.generators, _from_first_rank(exchange, generator_states(check.generators)))
    written = Fact("the writes to weights", "the number of writes since the last call", str(new_writes))
    if mismatch := _compare_facts(exchange, CallSignature([written])):
        return mismatch
    return _compare_values(exchange, due) if exchange.compare(values & _DIGEST_MASK) else None


def _compare_values(exchange: DigestExchange, due: list[Fingerprints]) -> RankMismatch | None:
    """A rank that has recompiled alone has more fingerprints than its peers, so only shared keys count."""
    references = _from_first_rank(exchange, _merged(due, lambda each: each.reference()))
    tables = _merged(due, lambda each: each.compared(references.get(each.occasion, {})))
    facts = []
    for occasion, reference in references.items():
        for key, (first, _) in reference.items():
            name, checksum = tables.get(occasion, {}).get(key, (key, first))
            text = f"a tensor with the checksum {checksum:08x}"
            facts.append(Fact("the values", f"{key} {occasion}", text, name=f"{name} {occasion}".strip()))
    return _compare_facts(exchange, CallSignature(facts))


def _merged(due: list[Fingerprints], table_of: Callable[[Fingerprints], Any]) -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for each in due:
        merged.setdefault(each.occasion, {}).update(table_of(each))
    return merged


def _from_first_rank(exchange: DigestExchange, value: Any) -> Any:
    return _share(exchange, {"first": value} if exchange.index == 0 else {}, ["first"])[0]


def _compare_facts(
    exchange: DigestExchange, signature: CallSignature, sizes: Sequence[int] = ()
) -> RankMismatch | None:
    """If the digests differ, the first rank with each digest publishes its facts."""
    if not (digests := exchange.compare(signature.digest(sizes))):
        return None
    holders: dict[int, list[int]] = {}
    for rank, digest in zip(exchange.ranks, digests, strict=True):
        holders.setdefault(digest, []).append(rank)
    own = digests[exchange.index]
    posted = {str(own): signature.at(sizes)} if digests.index(own) == exchange.index else {}
    tables = zip(holders.values(), _share(exchange, posted, list(map(str, holders))), strict=True)
    facts = {tuple(ranks): [Fact(*x) for x in table] for ranks, table in tables}
    relayed = next((fact for each in facts.values() for fact in each if fact.topic == _RELAYED), None)
    return RankMismatch(relayed.text, relayed.subject) if relayed else difference(facts)


def _share(exchange: DigestExchange, posted: dict[str, Any], keys: list[str]) -> list[Any]:
    """Writes `posted` and reads `keys`, through the store: the group may hold an unmatched collective."""
    store, turn = exchange.store, exchange.turn
    for key, value in posted.items():
        store.set(f"{turn}/{key}", zlib.compress(json.dumps(value).encode()))  # type: ignore[arg-type]
    values = [json.loads(zlib.decompress(store.get(f"{turn}/{key}"))) for key in keys]
    exchange.compare(0)  # as a barrier
    for key in posted:
        store.delete_key(f"{turn}/{key}")
    exchange.compare(0)  # the rank that hosts the store might otherwise raise and exit too soon
    return values


def _waited_in_vain(check: GroupCheck, missing: MissingRanks) -> Exception:
    message = (
        f"Before {shown(check.signature.at(check.sizes)[0])}, which every rank of the mesh must make, "
        f"rank {check.exchange.ranks[check.exchange.index]} waited for {missing}."
    )
    if check.advice or isinstance(missing, Deadlock):
        return ShardingError(f"{message} {check.advice or 'Make the same calls on every rank.'}")
    return dist.DistBackendError(message)
