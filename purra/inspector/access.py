"""The guard in front of every page: who may read, who may act, and what a browser may do.

The token is given once, in the address, and is exchanged for two secrets that are made from it:

- A cookie lets a browser read. Browsers send a cookie to every port of a host, so any other
  server on this machine that is opened in the same browser gets it too.
- So acting also needs a key. The page keeps that in `localStorage`, which no other port can read.
"""

import asyncio
import hmac
from contextlib import suppress
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from purra.core.values.limits import MIB
from purra.inspector.acting.forms import refusal
from purra.inspector.rendering import templates
from purra.serving.origins import has_foreign_origin, names_this_machine

MAX_BODY_BYTES = 4 * MIB

_READS = "GET", "HEAD"
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # under "no-referrer", a browser may send "Origin: null"
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
_SIGNED_OUT = "You are signed out. Open the link that ar ui printed, and then try again here."


class Guard:
    """ASGI middleware. The app behind it need check nothing about its caller."""

    def __init__(self, app: ASGIApp, *, token: str, port: int, read_only: bool) -> None:
        self._app = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)
        self._token, self._read_only = token, read_only
        self._cookie_name = f"purra-ui-{port}"  # so that two servers do not overwrite each other's
        self._cookie, self._key = _derive(token, f"read {port}"), _derive(token, f"act {port}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "no-cache" if _is_static(scope) else "no-store"
            await send(message)

        answer = self._intercept(Request(scope)) or self._app
        # A server that stops cancels its slow requests, and would log a traceback for each.
        with suppress(ClientDisconnect, asyncio.CancelledError):
            await answer(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        if not names_this_machine(request.headers):
            return refusal(403, "The Host header does not name this machine.")
        if has_foreign_origin(request.headers):
            return refusal(403, "A request from another site is refused.")
        if request.method not in _READS:
            return self._check_action(request)
        if _is_static(request.scope):  # which holds nothing private
            return None
        if _is_same(request.query_params.get("token"), self._token):
            return self._sign_in(request)
        if "token" in request.query_params or not self._has_cookie(request):
            return HTMLResponse(templates.get_template("acting/signed_out.html").render(), 401)
        return None

    def _check_action(self, request: Request) -> Response | None:
        if not (
            self._has_cookie(request) and _is_same(request.headers.get("purra-key"), self._key)
        ):
            return refusal(401, _SIGNED_OUT)
        if self._read_only:
            return refusal(403, "This page is read-only. To act, start ar ui without --read-only.")
        return None

    def _has_cookie(self, request: Request) -> bool:
        return _is_same(request.cookies.get(self._cookie_name), self._cookie)

    def _sign_in(self, request: Request) -> Response:
        """Go to the same page without the token. Its script takes the key out of the address."""
        # To a browser, a path that begins with two slashes names another host.
        path = "/" + quote(request.scope["path"].lstrip("/"))
        query = request.url.remove_query_params("token").query
        response = RedirectResponse(f"{path}{query and '?'}{query}#key={self._key}", 303)
        # Not "strict", under which a link to a Run would not work from mail. A GET only reads.
        response.set_cookie(self._cookie_name, self._cookie, httponly=True, samesite="lax")
        return response


def _is_static(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/static/"))


def _derive(token: str, purpose: str) -> str:
    return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()


def _is_same(given: str | None, secret: str) -> bool:
    return given is not None and given.isascii() and hmac.compare_digest(given, secret)
