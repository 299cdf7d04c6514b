"""Finds the pending items that a filter matches, oldest Run first."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime
from typing import get_args

from purra.core.journal.errors import UNREADABLE
from purra.core.values.checks import check_choice
from purra.core.values.errors import PurraError
from purra.core.values.pending import Pending, PendingKind
from purra.engine import journals
from purra.engine.listings import list_all
from purra.operations.labels import labelled, read_labels
from purra.operations.lookup import find_run, root_id
from purra.operations.times import read_past_time
from purra.repositories.protocol import RunRepository

_PAGE = 200


@dataclass(frozen=True, kw_only=True)
class ItemSelection:
    """A filter for pending items. An item needs one of the `kinds`, and every other set field.

    `since` is the earliest time at which the item may have begun to wait.
    """

    kinds: tuple[str, ...] = ()
    tool: str | None = None
    agent: str | None = None
    session: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    since: datetime | None = None


def read_item_selection(
    *,
    kinds: Sequence[str] = (),
    tool: str | None = None,
    agent: str | None = None,
    session: str | None = None,
    labels: Sequence[str] = (),
    since: str | None = None,
) -> ItemSelection:
    """A selection, from the text of the options. Raises `invalid_argument`."""
    for kind in kinds:
        check_choice("--kind", kind, get_args(PendingKind))
    return ItemSelection(
        kinds=tuple(kinds),
        tool=tool,
        agent=agent,
        session=session,
        labels=read_labels("--label", labels),
        since=None if since is None else read_past_time("--since", since),
    )


async def pending_page(
    repository: RunRepository, selection: ItemSelection, limit: int | None, after: str | None
) -> tuple[list[Pending], bool]:
    """The items of up to `limit` Runs, and whether there are more. `after` may be a prefix.

    A Run's items stay on one page, so its id marks the place even after they have been decided.
    """
    if after is not None:
        after = root_id(await find_run(repository, after))
    page, run_ids = list[Pending](), set[str]()
    async with aclosing(_stored_items(repository, selection.labels, after)) as items:
        async for item in items:
            if not await _matches(repository, selection, item):
                continue
            if item.run_id not in run_ids and len(run_ids) == limit:
                return page, True
            run_ids.add(item.run_id)
            page.append(item)
    return page, False


async def with_details(repository: RunRepository, item: Pending) -> Pending:
    """Release 0.1 stored an item without its time, agent and session. The journal has those."""
    if item.agent is not None:
        return item
    try:
        tree = await journals.load(repository, item.run_id)
    except PurraError as error:
        if error.code not in {*UNREADABLE, "unknown_run"}:
            raise
        return item
    return next((it for it in tree.pending if it == item), item)


async def _matches(repository: RunRepository, selection: ItemSelection, item: Pending) -> bool:
    if selection.kinds and item.kind not in selection.kinds:
        return False
    if selection.tool not in (None, item.tool):
        return False
    agent, session, since = selection.agent, selection.session, selection.since
    if agent is None and session is None and since is None:
        return True
    item = await with_details(repository, item)
    is_recent = since is None or (item.since is not None and item.since >= since)
    return agent in (None, item.agent) and session in (None, item.session) and is_recent


async def _stored_items(
    repository: RunRepository, labels: dict[str, str], after: str | None
) -> AsyncGenerator[Pending, None]:
    """Each item of the Runs that follow the Run `after`, once."""
    if (store := labelled(repository, labels)) is None:
        for item in await _unpaged(repository, after):
            yield item
        return
    # A store takes an item that it does not have for a decided one, and goes on from its Run.
    last = None
    if after is not None:
        last = Pending(run_id=after, kind="approval", call_id="", tool="", arguments={})
    seen = set[tuple[str, str]]()  # a store may give some again, if the last has been decided
    while page := await store.pending(labels=labels, limit=_PAGE, after=last):
        for item in page:
            if item.run_id != after and (item.run_id, item.call_id) not in seen:
                seen.add((item.run_id, item.call_id))
                yield item
        last = page[-1]


async def _unpaged(repository: RunRepository, after: str | None) -> list[Pending]:
    items = await repository.pending()
    if after is None:
        return items
    done = {after, *(info.run_id for info in await list_all(repository, after=after))}
    return [item for item in items if item.run_id not in done]
