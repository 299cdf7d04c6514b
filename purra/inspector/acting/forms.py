"""Takes a form that `static/acting.js` has sent as JSON, and answers it.

The page stays as it is, so a refusal loses nothing that was typed.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from purra.core.values import jsontext
from purra.core.values.errors import invalid
from purra.inspector.site import Site, site_of

Form = TypeVar("Form", bound=msgspec.Struct)


class Done(msgspec.Struct, omit_defaults=True):
    """What the page does next: it says `message`, or goes to the address `go`."""

    message: str = ""
    go: str = ""


class Corrected(Exception):
    """The form is refused, and its text replaced by `text`, for the person to check."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.message, self.text = message, text


def form_route(path: str, kind: type[Form], act: Callable[[Site, Form], Awaitable[Done]]) -> Route:
    decoder = msgspec.json.Decoder(kind, strict=False)  # a form's numbers come as text

    async def endpoint(request: Request) -> Response:
        try:
            return _json(200, await act(site_of(request), _decode(await request.body(), decoder)))
        except Corrected as error:
            return _json(400, {"message": error.message, "text": error.text})

    return Route(path, endpoint, methods=["POST"])


def refusal(status: int, message: str, code: str | None = None) -> Response:
    return _json(status, {"message": message, "code": code})


def _decode(body: bytes, decoder: msgspec.json.Decoder[Form]) -> Form:
    try:
        return jsontext.decode(body, decoder)
    except ValueError as error:
        raise invalid(f"The form is malformed: {error}. Reload the page.") from None


def _json(status: int, value: object) -> Response:
    return Response(jsontext.encode(value), status, media_type="application/json")
