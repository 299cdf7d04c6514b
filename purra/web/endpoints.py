"""What a route is: one row gives both its handler and its part of the OpenAPI description."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct
from starlette.requests import Request

from purra.web.access import Access


class RequestContext(Struct, frozen=True):
    """A request whose caller is known."""

    access: Access
    request: Request
    keep_alive_s: float


class Endpoint(Struct, frozen=True, kw_only=True):
    """The `handler` is given its context, and the query of a GET or the body of a POST, as `takes`.

    It returns a value of the type `gives`, or a `Response` if it `streams`. Its name and its
    docstring are the operation's id and description. `errors` are the codes particular to it.
    """

    method: Literal["GET", "POST"]
    path: str
    handler: Callable[[RequestContext, Any], Awaitable[object]]
    takes: Any = None
    gives: Any = None
    status: int = 200
    streams: bool = False
    headers: dict[str, str] = {}
    errors: tuple[str, ...] = ()
