"""A Run's page."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from purra.engine import journals
from purra.inspector.rendering import render
from purra.inspector.site import site_of
from purra.operations.lookup import find_run, root_id


async def _conversation(request: Request) -> Response:
    repository = site_of(request).repository
    run = await find_run(repository, request.query_params.get("id", ""))
    tree = await journals.load(repository, root_id(run))
    return render(request, "run.html", snapshot=await run.snapshot(), tree=tree)


ROUTES = [Route("/run", _conversation)]
