"""The list of Runs."""

from functools import partial
from typing import cast, get_args

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from purra.core.values.errors import PurraError
from purra.core.values.snapshot import Status
from purra.inspector.listed_runs import listed_runs
from purra.inspector.rendering import is_update, render
from purra.inspector.site import site_of, url
from purra.inspector.totals import Count, Tallies, Tally
from purra.operations.listing import find_page
from purra.operations.selection import read_selection

_PAGE = 50
_BAD_FILTERS = (
    "invalid_argument",
    "limit_exceeded",
    "capability_missing",
    "ambiguous_id",
    "unknown_run",
)


def _filters(request: Request) -> dict[str, list[str]]:
    """The values of each filter. A form also sends the fields that were left empty."""
    names = "status", "agent", "session", "label", "since"
    return {name: [it for it in request.query_params.getlist(name) if it] for name in names}


async def _runs(request: Request) -> Response:
    filters, after = _filters(request), request.query_params.get("after") or None
    agent, session, since = (next(iter(filters[it]), None) for it in ("agent", "session", "since"))
    show = partial(
        render, request, "runs.html", filters=filters, after=after, statuses=get_args(Status)
    )
    try:
        selection = read_selection(
            statuses=filters["status"],
            agent=agent,
            session=session,
            labels=filters["label"],
            since=since,
            dashes="",
        )
        infos, has_more = await find_page(site_of(request).repository, selection, _PAGE, after)
    except PurraError as error:
        if error.code not in _BAD_FILTERS:
            raise
        return show(status_code=400, problem=error)
    page = [await listed_runs(request).complete(info) for info in infos]
    if has_more or after:
        tallies = cast(Tallies, request.app.state.tallies)
        tally = tallies.get(url("/", **filters))
        if is_update(request):  # so that the list itself is not kept waiting
            await tallies.advance(tally, selection)
    else:
        tally = Tally(Count.of(page))
    return show(problem=None, page=page, has_more=has_more, tally=tally)


ROUTES = [Route("/", _runs)]
