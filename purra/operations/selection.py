"""Finds the Runs that a filter matches, newest first, a page at a time."""

import heapq
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import cast, get_args

from purra.core.values.checks import check_choice
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo, Status
from purra.operations.labels import labelled, read_labels
from purra.operations.times import read_past_time
from purra.repositories.protocol import RunRepository

_PAGE = 500


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A filter for Runs. A Run needs one of the `statuses`, and every other field that is set.

    `since` is the earliest time at which the Run may have been created.
    """

    statuses: tuple[Status, ...] = ()
    agent: str | None = None
    session: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    since: datetime | None = None


def read_selection(
    *,
    statuses: Sequence[str] = (),
    agent: str | None = None,
    session: str | None = None,
    labels: Sequence[str] = (),
    since: str | None = None,
    dashes: str = "--",
) -> Selection:
    """A selection, from the text of the options. Raises `invalid_argument`.

    An error puts `dashes` before the name of an option.
    """
    for status in statuses:
        check_choice(f"{dashes}status", status, get_args(Status))
    return Selection(
        statuses=cast(tuple[Status, ...], tuple(dict.fromkeys(statuses))),
        agent=agent,
        session=session,
        labels=read_labels(f"{dashes}label", labels),
        since=None if since is None else read_past_time(f"{dashes}since", since),
    )


async def page_of_runs(
    repository: RunRepository, selection: Selection, limit: int, after: str | None
) -> list[RunInfo]:
    """Up to `limit` Runs. For the next page, pass the last one's id as `after`."""
    if len(selection.statuses) < 2:
        return (await _by_status(repository, selection, limit, after))[0]
    page: dict[str, RunInfo] = {}
    while (room := limit - len(page)) and (
        part := await _merged(repository, selection, room, after)
    ):
        page |= {info.run_id: info for info in part}
        after = part[-1].run_id
    return list(page.values())


async def each_run(repository: RunRepository, selection: Selection) -> AsyncIterator[RunInfo]:
    """Every Run that matches, even if some are deleted meanwhile."""
    # Candidate cursors for the next page, best last. A deleted Run cannot serve as one.
    places: list[str | None] = [None]
    while True:
        try:
            page = await page_of_runs(repository, selection, _PAGE, places.pop())
        except PurraError as error:
            if error.code == "unknown_run" and places:
                continue
            raise
        if not page:
            return
        for info in page:
            yield info
        places = [info.run_id for info in page]


async def _merged(
    repository: RunRepository, selection: Selection, limit: int, after: str | None
) -> list[RunInfo]:
    """The next Runs of several statuses: at most `limit`, and none only if there are no more.

    A store lists one status at a time, in an order that `created_at` only approximates: Runs can
    share a time, and clocks differ. So the time only suggests a last Run, and the store is asked
    which of the others come after it. Otherwise the next page could skip or repeat some.
    """
    found = _by_time(await _by_status(repository, selection, limit, after))
    while found:
        last = found.pop(min(limit, len(found)) - 1)
        try:
            later = await _by_status(repository, selection, limit, last.run_id)
        except PurraError as error:
            if error.code != "unknown_run":  # which means that it has just been deleted
                raise
            return await _merged(repository, selection, limit, after)
        later_ids = {info.run_id for page in later for info in page}
        found = [info for info in found if info.run_id not in later_ids]
        if len(found) < limit:  # so no status can have more Runs ahead of it than were listed
            return [*found, last]
    return []


def _by_time(pages: Iterable[list[RunInfo]]) -> list[RunInfo]:
    """A Run whose status changed between two listings is in both, and is given once."""
    merged = heapq.merge(*pages, key=lambda info: info.created_at, reverse=True)
    return list({info.run_id: info for info in merged}.values())


async def _by_status(
    repository: RunRepository, selection: Selection, limit: int, after: str | None
) -> list[list[RunInfo]]:
    statuses: Sequence[Status | None] = selection.statuses or [None]
    return [await _list(repository, selection, status, limit, after) for status in statuses]


async def _list(
    repository: RunRepository,
    selection: Selection,
    status: Status | None,
    limit: int,
    after: str | None,
) -> list[RunInfo]:
    agent, session, since = selection.agent, selection.session, selection.since
    if store := labelled(repository, selection.labels):
        return await store.list_runs(
            status=status,
            agent=agent,
            session=session,
            limit=limit,
            after=after,
            labels=selection.labels,
            since=since,
        )
    page = await repository.list_runs(
        status=status, agent=agent, session=session, limit=limit, after=after
    )
    return [info for info in page if since is None or info.created_at >= since]
