"""Finds the Runs that may hold copies of a deleted Run's text, and erases those copies.

`core/machine/erasure.py` knows what a copy is. A journal that it cannot read is logged and left.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from purra.core.journal.errors import reporting_faults
from purra.core.journal.segments import Segment
from purra.core.machine import erasure
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import ENDED

_log = logging.getLogger("purra")


class Stored(NamedTuple):
    """The columns of a Run that the search for followers needs."""

    number: int
    agent: str
    session: str | None
    status: str
    seq: int


class Journals(Protocol):
    """A store, as the search for followers reads it."""

    async def find(self, run_id: str) -> Stored | None: ...
    async def read(self, run_id: str, after: int) -> list[Segment]: ...

    async def marked_after(self, run: Stored) -> list[str]:
        """The later Runs of its agent that have no session, and follow a deleted Run."""
        ...


class Followers(NamedTuple):
    """The retries, forks and undos that come after a Run, and are not in another session.

    They are found before the transaction, which must check that no other has been linked since.
    `read_to` has the `ended_seq` of each Run that was searched.
    """

    run_ids: list[str]
    read_to: dict[str, int]


def ended_seq(status: str, seq: int) -> int:
    """Only an ended Run can be followed, so the commits of an active one are of no account."""
    return seq if status in ENDED else 0


async def delete(
    journals: Journals, run_id: str, attempt: Callable[[Followers], Awaitable[bool]]
) -> None:
    """`attempt` is the store's transaction. It returns False if the followers are out of date."""
    while not await attempt(await _find_followers(journals, run_id)):
        pass


def sources(run_id: str, journal: Sequence[Segment]) -> set[str]:
    with _logging_unreadable(run_id):
        return erasure.sources(run_id, journal)
    return set()


def erase(
    run_id: str,
    journal: Sequence[Segment],
    gone: Collection[str],
    transcript: bytes | None,
    whole: bool,
) -> erasure.Erased:
    """What must change in a marked Run. A `whole` transcript has other Runs' turns, and goes."""
    erased = erasure.Erased([])
    with _logging_unreadable(run_id):
        erased = erasure.without_copies(run_id, journal, gone)
    wanted = b"" if whole else erased.transcript
    return erasure.Erased(erased.segments, None if transcript in (None, wanted) else wanted)


async def _find_followers(journals: Journals, run_id: str) -> Followers:
    if (deleted := await journals.find(run_id)) is None:
        return Followers([], {run_id: 0})
    found, has_gap = {run_id: deleted}, False

    async def add(candidate: str, source: str) -> bool:
        """False if there is no such follower. Another Run may have taken its id."""
        if candidate not in found:
            run = await journals.find(candidate)
            if not run or source not in sources(candidate, await journals.read(candidate, 0)):
                return False
            found[candidate] = run
            unsearched.append(candidate)
        return True

    unsearched = [run_id]
    while unsearched:
        source = unsearched.pop()
        for follower in await _recorded_followers(journals, source, found[source]):
            if not await add(follower, source) and not has_gap:
                has_gap = True  # a follower was deleted, which marked the rest of the lineage
                for marked in await journals.marked_after(deleted):
                    await add(marked, run_id)
    return Followers(
        [id for id, it in found.items() if id != run_id and it.session in (None, deleted.session)],
        {id: ended_seq(it.status, it.seq) for id, it in found.items()},
    )


async def _recorded_followers(journals: Journals, run_id: str, run: Stored) -> list[str]:
    followers, after = list[str](), 0
    while run.status in ENDED and (page := await journals.read(run_id, after)):
        after = page[-1].last
        with _logging_unreadable(run_id):
            followers += [it.run_id for it in erasure.followers(run_id, page)]
    return followers


@contextmanager
def _logging_unreadable(run_id: str) -> Iterator[None]:
    """No error in one journal may fail the transaction, which has other Runs' commits."""
    try:
        with reporting_faults(run_id):
            yield
    except PurraError as error:
        _log.warning("Run %s, or one after it, may keep a deleted Run's text. %s", run_id, error)
