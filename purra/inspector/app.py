"""The pages, as an ASGI app. It checks no caller: `access.py` does that around it."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from purra.inspector import error_pages, run_list, run_page
from purra.inspector.acting.routes import ROUTES as ACTING_ROUTES
from purra.inspector.conversations import Sessions
from purra.inspector.listed_runs import ListedRuns
from purra.inspector.open_runs import OpenRuns
from purra.inspector.rendering import compile_templates
from purra.inspector.site import Site
from purra.inspector.store_check import StoreCheck
from purra.inspector.totals import Tallies


def create_app(site: Site) -> Starlette:
    static = Mount("/static", StaticFiles(packages=[("purra.inspector", "static")]))
    routes = [*run_list.ROUTES, *run_page.ROUTES, *ACTING_ROUTES]
    pages = Mount("", routes=routes, middleware=[Middleware(StoreCheck)])
    app = Starlette(routes=[static, pages], exception_handlers=error_pages.HANDLERS)
    compile_templates()
    app.state.site = site
    app.state.open_runs = OpenRuns(site.repository)
    app.state.listed_runs = ListedRuns(site.repository, app.state.open_runs)
    app.state.tallies = Tallies(site.repository, app.state.listed_runs)
    app.state.sessions = Sessions(site.repository)
    return app
