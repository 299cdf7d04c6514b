"""The list of Runs."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from purra.inspector.rendering import render
from purra.inspector.site import site_of
from purra.operations.listing import list_page
from purra.operations.selection import Selection


async def _runs(request: Request) -> Response:
    page, _ = await list_page(site_of(request).repository, Selection(), 50, None)
    return render(request, "runs.html", page=page)


ROUTES = [Route("/", _runs)]
