"""Ranks compare a digest, whose form is the same whatever they are doing. Only a mismatch costs more."""

import json
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from tpcompile.compat import process_group_named
from tpcompile.errors import ShardingError
from tpcompile.runtime.context import writes_among
from tpcompile.runtime.mesh import MeshAxis
from tpcompile.runtime.peer.agreement import CHECK_SECONDS

from .digest_exchange import Absence, Deadlock, DigestExchange, open_board
from .facts import DIGEST_BITS, FAILURE, CallSignature, Fact, difference, shown
from .fingerprints import Fingerprints, is_capturing
from .generators import generator_digest, generator_states, set_generator_states

_VERDICT = "verdict"
_DIGEST_MASK = (1 << DIGEST_BITS) - 1
_BOARDS: weakref.WeakKeyDictionary[dist.ProcessGroup, DigestExchange] = weakref.WeakKeyDictionary()
_THREADS = (
    "Two threads called a sharded model at once, and the ranks might have paired different calls. "
    "Make all calls from one thread, in the same order on every rank."
)


@dataclass(slots=True)
class Visit:
    """What a rank brings to the other ranks of one group."""

    board: DigestExchange
    claim: CallSignature
    sizes: Sequence[int] = ()
    values: Sequence[Fingerprints] = ()
    generators: str | None = None  # the ranks take the first one's random state, for this type of device
    earlier_values: Sequence[Fingerprints] = ()  # which a device has had time to make
    advice: str | None = None  # for a rank that comes alone, outside compiled code
    patience: float | None = None  # seconds, if less than the process group's timeout


def board_of(name: str) -> DigestExchange:
    """All ranks make the first call for a group together."""
    group = process_group_named(name)
    try:
        return _BOARDS[group]
    except KeyError:
        return _BOARDS.setdefault(group, open_board(group))


def in_order(lines: Iterable[tuple[str, Iterable[int]]]) -> dict[str, frozenset[int]]:
    """Of groups with their ranks, those that have real peers.

    All ranks take them in one order, or they could wait for each other in a circle. Parallel lines of a
    mesh come at the same place in it.
    """
    names: dict[tuple[int, ...], str] = {}
    for name, members in sorted(dict(lines).items()):
        ranks = tuple(sorted(members))
        if len(ranks) > 1 and dist.get_backend(process_group_named(name)) != "fake":
            names.setdefault(ranks, name)
    return {names[x]: frozenset(x) for x in sorted(names, key=lambda ranks: (ranks[1] - ranks[0], ranks))}


def groups_along(lines: Iterable[MeshAxis]) -> dict[str, frozenset[int]]:
    return in_order((line.group.name, line.ranks) for line in lines)


def boards_along(lines: Iterable[MeshAxis]) -> list[DigestExchange]:
    return list(map(board_of, groups_along(lines)))


class Meeting:
    """Raises `ShardingError` on every rank unless all agree. No other thread gets into the block.

    The groups are `in_order`. A rank that learns of a difference tells its later groups, so the whole mesh
    hears of it.
    """

    __slots__ = ("_held", "_is_failing", "_visits")

    def __init__(self, visits: list[Visit], is_failing: bool = False) -> None:
        self._visits, self._is_failing = visits, is_failing
        self._held: list[DigestExchange] = []

    def __enter__(self) -> None:
        verdict = None
        try:
            for visit in self._visits:
                board = visit.board
                if not board.lock.acquire(False):
                    board.is_crowded = True
                    board.lock.acquire()
                self._held.append(board)
                if board.is_crowded:
                    board.is_crowded, verdict = False, verdict or _THREADS
                verdict = _tell(visit, verdict) if verdict or self._is_failing else _compare(visit)
            if verdict:
                raise ShardingError(verdict)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, Absence):
                raise _absence_error(visit, error) from error.__cause__
            raise

    def __exit__(self, *_: Any) -> None:
        while self._held:
            self._held.pop().lock.release()


def agree(visits: list[Visit]) -> None:
    with Meeting(visits):
        pass


def announce_failure(groups: Iterable[str], action: str, error: BaseException) -> None:
    """Takes the place of a call that this rank cannot make. It returns if the others cannot either."""
    reason = f"{type(error).__name__}: {error}".strip()
    claim = CallSignature([Fact(FAILURE, "", action, note=reason[:1000])])
    try:
        with Meeting([Visit(board_of(name), claim) for name in groups], is_failing=True):
            pass
    except ShardingError as verdict:
        raise verdict from error


def _tell(visit: Visit, verdict: str | None) -> str | None:
    """With an error of its own to raise, a rank waits only so long."""
    visit = Visit(visit.board, CallSignature([Fact(_VERDICT, "", verdict)])) if verdict else visit
    try:
        return _compare(replace(visit, patience=CHECK_SECONDS)) or verdict
    except Absence:
        return verdict


def _compare(visit: Visit) -> str | None:
    """The message, if the ranks differ. One exchange settles everything while they agree."""
    board, later = visit.board, list[Fingerprints]()
    if (board.deferred or visit.generators == "cuda") and is_capturing():
        return None
    due = [*board.deferred, *visit.earlier_values]
    for each in visit.values:
        (later if each.is_deferred else due).append(each)
    writes, values = writes_among(board.members), 0
    for each in due:
        values = hash((values, each.digest()))
    random = generator_digest(visit.generators) if visit.generators else 0
    digest = hash((visit.claim.digest(visit.sizes), writes - board.writes, random, values))
    is_different = board.exchange(digest & _DIGEST_MASK, visit.patience)
    if is_different and (verdict := _judge(board, visit.claim, visit.sizes)):
        return verdict
    board.deferred, new_writes, board.writes = later, writes - board.writes, writes
    if not is_different:
        return None
    if visit.generators and board.exchange(random & _DIGEST_MASK):
        set_generator_states(visit.generators, _from_first_rank(board, generator_states(visit.generators)))
    written = Fact("the writes to weights", "the number of writes since the last call", str(new_writes))
    if verdict := _judge(board, CallSignature([written])):
        return verdict
    return _judge_values(board, due) if board.exchange(values & _DIGEST_MASK) else None


def _judge_values(board: DigestExchange, due: list[Fingerprints]) -> str | None:
    """A rank that has recompiled alone has more fingerprints than its peers, so only shared keys count."""
    references = _from_first_rank(board, _merged(due, lambda each: each.reference()))
    tables = _merged(due, lambda each: each.compared(references.get(each.occasion, {})))
    facts = []
    for occasion, reference in references.items():
        for key, (first, _) in reference.items():
            name, checksum = tables.get(occasion, {}).get(key, (key, first))
            text = f"a tensor with the checksum {checksum:08x}"
            facts.append(Fact("the values", f"{key} {occasion}", text, name=f"{name} {occasion}".strip()))
    return _judge(board, CallSignature(facts))


def _merged(due: list[Fingerprints], table_of: Callable[[Fingerprints], Any]) -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for each in due:
        merged.setdefault(each.occasion, {}).update(table_of(each))
    return merged


def _from_first_rank(board: DigestExchange, value: Any) -> Any:
    return _read_all(board, {"first": value} if board.place == 0 else {}, ["first"])[0]


def _judge(board: DigestExchange, claim: CallSignature, sizes: Sequence[int] = ()) -> str | None:
    if not (digests := board.exchange(claim.digest(sizes))):
        return None
    holders: dict[int, list[int]] = {}
    for rank, digest in zip(board.ranks, digests, strict=True):
        holders.setdefault(digest, []).append(rank)
    own = digests[board.place]
    posted = {str(own): claim.at(sizes)} if digests.index(own) == board.place else {}
    tables = zip(holders.values(), _read_all(board, posted, list(map(str, holders))), strict=True)
    facts = {tuple(ranks): [Fact(*x) for x in table] for ranks, table in tables}
    heard = (fact.text for own_facts in facts.values() for fact in own_facts if fact.topic == _VERDICT)
    return next(heard, None) or difference(facts)


def _read_all(board: DigestExchange, posted: dict[str, Any], keys: list[str]) -> list[Any]:
    """Through the store, since the group itself may have an unmatched collective in it."""
    turn = board.turn
    for key, value in posted.items():
        board.store.set(f"{turn}/{key}", zlib.compress(json.dumps(value).encode()))  # type: ignore[arg-type]
    values = [json.loads(zlib.decompress(board.store.get(f"{turn}/{key}"))) for key in keys]
    board.exchange(0)
    for key in posted:
        board.store.delete_key(f"{turn}/{key}")
    board.exchange(0)  # a rank that raised sooner might take the store with it
    return values


def _absence_error(visit: Visit, absence: Absence) -> Exception:
    message = (
        f"Before {shown(visit.claim.at(visit.sizes)[0])}, which every rank of the mesh must make, "
        f"rank {visit.board.ranks[visit.board.place]} waited for {absence}."
    )
    if visit.advice or isinstance(absence, Deadlock):
        return ShardingError(f"{message} {visit.advice or 'Make the same calls on every rank.'}")
    return dist.DistBackendError(message)
