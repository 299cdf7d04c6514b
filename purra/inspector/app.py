"""The pages, as an ASGI app. It checks no caller: `access.py` does that around it."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount
from starlette.staticfiles import StaticFiles

from purra.inspector import error_pages, run_list, run_page
from purra.inspector.conversations import Sessions
from purra.inspector.listed_runs import ListedRuns
from purra.inspector.open_runs import OpenRuns
from purra.inspector.rendering import compile_templates
from purra.inspector.site import Site
from purra.inspector.totals import Tallies


def create_app(site: Site, routes: Sequence[BaseRoute] = ()) -> Starlette:
    """`routes` are served beside the pages that only read."""
    static = Mount("/static", StaticFiles(packages=[("purra.inspector", "static")]))
    app = Starlette(
        routes=[*run_list.ROUTES, *run_page.ROUTES, *routes, static],
        exception_handlers=error_pages.HANDLERS,
    )
    compile_templates()
    app.state.site = site
    app.state.open_runs = OpenRuns(site.repository)
    app.state.listed_runs = ListedRuns(site.repository, app.state.open_runs)
    app.state.tallies = Tallies(site.repository, app.state.listed_runs)
    app.state.sessions = Sessions(site.repository)
    return app
