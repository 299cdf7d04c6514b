"""Builds the ASGI app. Each request is authorized, read as its type, handled, and sent as JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from purra.agent import Agent
from purra.core.values.checks import check_count, check_seconds, check_type
from purra.core.values.errors import PurraError
from purra.core.values.limits import MIB
from purra.operations import amounts
from purra.process import callbacks
from purra.process.callbacks import MaybeAsync
from purra.repositories import abilities
from purra.web import bodies, errors, openapi
from purra.web.access import Access
from purra.web.caller import Caller
from purra.web.endpoints import Endpoint, RequestContext
from purra.web.routes import ENDPOINTS

Authorize = Callable[[Request], MaybeAsync[Caller | None]]

# Each reply is for one caller, and has text from users and models, which must not pass for HTML.
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def app(
    agent: Agent[Any],
    *,
    authorize: Authorize,
    max_body_bytes: int = MIB,
    keep_alive_s: float = 15.0,
) -> Starlette:
    """Return an ASGI app that serves the Agent over HTTP. Mount it in Starlette or FastAPI.

    `authorize(request)` returns the `Caller`, or None to reply with 401. `keep_alive_s` is the
    interval between pings on an event stream. Raises `budgets_required` if the Agent has no
    budgets.

    Run `agent.work()` beside the app, so that Runs continue after a restart, and close the Agent
    yourself. See `docs/web.md`.
    """
    check_type("agent", agent, Agent, "an Agent (for a Workflow, write routes with Run.open)")
    check_type("authorize", authorize, Callable, "a function of the request")
    check_count("max_body_bytes", max_body_bytes, least=1)
    check_seconds("keep_alive_s", keep_alive_s)
    agent._default_budgets()  # so that their lack shows now, and not at the first request
    if not abilities.has_labels(agent.repository):
        raise abilities.missing("labels")
    service = _Service(agent, authorize, max_body_bytes, keep_alive_s)
    routes = [Route("/openapi.json", partial(_describe, openapi.describe(agent.name, ENDPOINTS)))]
    for path in dict.fromkeys(it.path for it in ENDPOINTS):
        by_method = {it.method: it for it in ENDPOINTS if it.path == path}
        routes.append(Route(path, partial(service.serve, by_method), methods=list(by_method)))
    handlers = dict.fromkeys([PurraError, HTTPException, Exception], _refuse)
    built = Starlette(routes=routes, exception_handlers=handlers)
    built.router.redirect_slashes = False
    return built


@dataclass(frozen=True)
class _Service:
    agent: Agent[Any]
    authorize: Authorize
    max_body_bytes: int
    keep_alive_s: float

    async def serve(self, by_method: Mapping[Any, Endpoint], request: Request) -> Response:
        endpoint = by_method["GET" if request.method == "HEAD" else request.method]
        access = Access(self.agent, await self._caller(request))
        if endpoint.method == "POST":
            given = await bodies.read_body(request, endpoint.takes, self.max_body_bytes)
        else:
            given = endpoint.takes and bodies.read_query(request, endpoint.takes)
        value = await endpoint.handler(RequestContext(access, request, self.keep_alive_s), given)
        if isinstance(value, Response):
            value.headers.update(_HEADERS)
            return value
        return _reply(value, endpoint.status)

    async def _caller(self, request: Request) -> Caller:
        try:
            caller = await callbacks.call(self.authorize, request)
        except PurraError as error:  # a wrong `Caller` is the host's fault, and not the request's
            raise RuntimeError("authorize failed.") from error
        if caller is None:
            raise PurraError("unauthorized", "The request has no valid credentials.")
        if not isinstance(caller, Caller):
            raise TypeError(f"authorize must return a Caller or None, not {type(caller).__name__}.")
        return caller


async def _describe(description: dict[str, Any], request: Request) -> Response:
    return _reply(description | {"servers": [{"url": request.scope.get("root_path") or "/"}]}, 200)


async def _refuse(request: Request, error: Exception) -> Response:
    """Starlette raises an unexpected exception again after this, so that the server logs it."""
    if isinstance(error, HTTPException):
        return _reply(errors.describe_http(error), error.status_code, error.headers)
    if not isinstance(error, PurraError):
        return _reply(errors.failure(), 500)
    status, problem = errors.describe(error)
    return _reply(problem, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def _reply(value: object, status: int, headers: Mapping[str, str] | None = None) -> Response:
    headers = {**_HEADERS, **(headers or {})}
    if value is None:
        return Response(status_code=status, headers=headers)
    return Response(amounts.to_json(value), status, headers, "application/json")
