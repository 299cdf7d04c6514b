"""Access control for every route, since anyone who can deploy can run code."""

import hmac
import os
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from purra.faas.server.replies import go_json, json_reply
from purra.serving.origins import has_foreign_origin, names_this_machine


class AccessControl:
    """ASGI middleware that checks the Host and Origin headers, and the token if there is one."""

    def __init__(self, app: ASGIApp, *, loopback: bool, token: str | None) -> None:
        self._app = app
        self._loopback = loopback
        self._token = os.fsencode(token or "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._rejection(Headers(scope=scope)) or self._app
        with suppress(ClientDisconnect):
            await answer(scope, receive, send)

    def _rejection(self, headers: Headers) -> Response | None:
        # On other addresses any name may be valid, and the token keeps web pages out.
        if self._loopback and not names_this_machine(headers):
            return _error(403, "Forbidden: the Host header does not name this machine")
        if has_foreign_origin(headers):
            return _error(403, "Forbidden: requests from web pages are refused")
        given = headers.get("x-auth", "").encode("latin-1")
        if self._token and not hmac.compare_digest(given, self._token):
            return _error(401, "Authentication failed: X-Auth is missing or wrong")
        return None


def _error(status: int, message: str) -> Response:
    return json_reply(go_json({"error": message}), status)
