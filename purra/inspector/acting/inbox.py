"""The inbox: every pending item, with the oldest Run first."""

from itertools import groupby
from typing import get_args

from starlette.requests import Request
from starlette.responses import Response

from purra.core.journal.errors import UNREADABLE
from purra.core.values.checks import check_choice
from purra.core.values.errors import PurraError
from purra.core.values.pending import Pending, PendingKind
from purra.inspector.acting.offers import Card, cards_for
from purra.inspector.open_runs import open_runs
from purra.inspector.rendering import render
from purra.inspector.site import site_of
from purra.operations.pending_items import ItemSelection, pending_page, with_details

_RUNS_ON_A_PAGE = 25


async def inbox_page(request: Request) -> Response:
    site, query = site_of(request), request.query_params
    kind, after = query.get("kind") or None, query.get("after") or None
    if kind:
        check_choice("kind", kind, get_args(PendingKind))
    selection = ItemSelection(kinds=(kind,) if kind else ())
    items, has_more = await pending_page(site.repository, selection, _RUNS_ON_A_PAGE, after)
    cards = list[Card]()
    for run_id, its in groupby(items, lambda item: item.run_id):
        detailed = [await with_details(site.repository, it) for it in its]
        cards += await _cards(request, run_id, detailed)
    next_after = items[-1].run_id if has_more else None
    return render(
        request, "acting/inbox.html", cards=cards, kind=kind, after=after, next_after=next_after
    )


async def _cards(request: Request, run_id: str, items: list[Pending]) -> list[Card]:
    if any(it.kind != "approval" for it in items):  # only those need the journal
        try:
            return await cards_for(site_of(request), await open_runs(request).get(run_id), items)
        except PurraError as error:
            if error.code not in {*UNREADABLE, "unknown_run"}:  # one Run must not hide the rest
                raise
    return [Card(it) for it in items]
