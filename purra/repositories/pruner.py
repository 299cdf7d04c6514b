"""Pruning, for our three stores: which Runs go together, and in what batches.

A *group* is a session, or one Run that has none. A *unit* is the groups that lineages connect. It
is deleted in one transaction, so that no kill and no new Run ever finds a part of it.

Lineages are read from the later Run's side. Its first commit names its sources, whereas they may
not have recorded it yet, or may have done so through a Run that has since been deleted.
"""

import logging
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from purra.core.journal.errors import reporting_faults
from purra.core.journal.segments import Segment
from purra.core.machine import erasure
from purra.core.values.checks import check_type, check_wait
from purra.core.values.errors import PurraError, invalid
from purra.core.values.labels import check_labels

PAGE_RUNS = 500
# The SQL for a Run that may be deleted.
DELETABLE = "status IN ('completed', 'failed', 'canceled') AND pending IS NULL"
# The first commit of a retry, a fork or an undo has one of these.
SIGNS_OF_SOURCES = [it.decode() for it in erasure.SIGNS_OF_SOURCES]
# A transaction takes units until they weigh this much. A Run weighs its journal, and this more.
_BATCH_BYTES = 2 << 20
_RUN_BYTES = 16 << 10
# Finds the origin in a first commit that cannot be decoded: printable ASCII with no escapes.
_ORIGIN = re.compile(rb'"origin":"([ !#-\[\]-~]{1,200})"')

_log = logging.getLogger("purra")


class Group(NamedTuple):
    """A session, or else a Run that has none."""

    session: str | None
    run_id: str | None

    @classmethod
    def of(cls, run_id: str, session: str | None) -> "Group":
        return cls(None, run_id) if session is None else cls(session, None)


class Size(NamedTuple):
    runs: int
    bytes: int


Unit = Sequence[Group]
# The next `PAGE_RUNS` Runs: each one's number, id and session, and whether it is sought.
Page = Sequence[tuple[int, str, str | None, bool]]


class Prunable(Protocol):
    """A store as one call of `prune` sees it. It knows which Runs have expired."""

    async def find_expired(self, after: int) -> Page:
        """Seeks the expired Runs that are the first of their groups."""
        ...

    async def find_derived(self, after: int) -> Page:
        """Seeks the Runs whose first commit has one of `SIGNS_OF_SOURCES`."""
        ...

    async def first_commit(self, run_id: str) -> Segment | None: ...

    async def sessions(self, run_ids: Collection[str], before: int) -> dict[str, str | None]:
        """The session of each of these Runs that is stored under a lower number."""
        ...

    async def sizes(self, groups: Collection[Group]) -> dict[Group, Size]:
        """The size of each of these groups that has Runs, all of which have expired."""
        ...

    async def remove(self, units: Sequence[Unit]) -> int:
        """In one transaction, delete each unit that is still wholly expired. Count the Runs."""
        ...


def check_arguments(
    older_than_s: float, labels: Mapping[str, str] | None, dry_run: bool, on_progress: object
) -> dict[str, str]:
    """Check the arguments of `prune`, and return the labels."""
    check_wait("older_than_s", older_than_s, zero=True)
    check_type("dry_run", dry_run, bool, "True or False")
    if on_progress is not None and not callable(on_progress):
        raise invalid(f"on_progress must be a function, not {on_progress!r:.80}.")
    return check_labels(labels)


def split(groups: Collection[Group]) -> tuple[list[str], list[str]]:
    """The sessions, and the ids of the Runs that have none."""
    return [it.session for it in groups if it.session], [it.run_id for it in groups if it.run_id]


async def prune(
    store: Prunable, *, dry_run: bool, on_progress: Callable[[int], object] | None
) -> int:
    lineages, count, after = _Lineages(store), 0, -1
    while page := await store.find_expired(after):
        after = page[-1][0]
        firsts = [Group.of(run_id, session) for _, run_id, session, is_first in page if is_first]
        expired = deque((await store.sizes(firsts)).items() if firsts else ())
        while expired:
            await lineages.catch_up()
            units, runs = await _next_batch(store, lineages, expired)
            if units:
                count += runs if dry_run else await store.remove(units)
                if on_progress:
                    on_progress(count)
    return count


async def _next_batch(
    store: Prunable, lineages: "_Lineages", expired: deque[tuple[Group, Size]]
) -> tuple[list[Unit], int]:
    """Take groups from `expired`. Return those of their units that may go, and how many Runs."""
    units, runs, weight = list[Unit](), 0, 0
    while expired and weight < _BATCH_BYTES:
        group, size = expired.popleft()
        unit = lineages.take_unit(group)
        sizes = [*(await store.sizes(unit)).values()] if len(unit) > 1 else [size]
        if len(sizes) == len(unit):
            units.append(unit)
            runs += sum(it.runs for it in sizes)
            weight += sum(it.bytes + it.runs * _RUN_BYTES for it in sizes)
    return units, runs


class _Lineages:
    """The units of more than one group. Its memory grows only with the Runs that are in those."""

    def __init__(self, store: Prunable) -> None:
        self._store, self._after = store, -1
        # The members of a unit share one list. A deleted Run, which still connects those that come
        # from it, is there as its id.
        self._units: dict[Group | str, list[Group | str]] = {}
        self._unreadable = set[Group]()

    async def catch_up(self) -> None:
        """Add the Runs that have been stored since the last call."""
        while page := await self._store.find_derived(self._after):
            self._after = page[-1][0]
            for number, run_id, session, is_derived in page:
                if is_derived:
                    await self._add(number, run_id, Group.of(run_id, session))

    def take_unit(self, group: Group) -> Unit:
        """The group's unit, or no groups if that has been taken before, or must be kept."""
        members = self._units.get(group, [group])
        unit = [it for it in members if isinstance(it, Group)]
        members.clear()
        return unit if self._unreadable.isdisjoint(unit) else []

    async def _add(self, number: int, run_id: str, group: Group) -> None:
        if (first := await self._store.first_commit(run_id)) is None:
            return
        try:
            with reporting_faults(run_id):
                sources = erasure.sources(run_id, [first])
        except PurraError as error:
            _log.warning("Run %s and its lineage will not be pruned. %s", run_id, error)
            self._unreadable.add(group)
            sources = {it.decode() for it in _ORIGIN.findall(first.data)}
        sessions = await self._store.sessions(sources, number) if sources else {}
        for source in sources:
            self._join(group, Group.of(source, sessions[source]) if source in sessions else source)

    def _join(self, one: Group, other: Group | str) -> None:
        if one == other:
            return
        smaller, larger = sorted((self._units.setdefault(it, [it]) for it in (one, other)), key=len)
        if smaller is not larger:
            larger += smaller
            self._units.update(dict.fromkeys(smaller, larger))
