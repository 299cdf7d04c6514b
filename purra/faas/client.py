"""The client of openYuanrong: it deploys functions and invokes them."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from purra.core.values import jsontext
from purra.core.values.checks import check_count, check_seconds
from purra.core.values.errors import ModelError, PurraError, invalid
from purra.core.values.limits import Limits
from purra.faas.errors import FaasError, cut, invalid_reply, network_failure, quoted, refusal
from purra.faas.frames import Frames, NotAStream
from purra.faas.spec import WARNINGS_KEY, advice_on_missing, with_session_context
from purra.models.http.endpoint import Endpoint
from purra.models.http.errors import MAX_ERROR_BYTES
from purra.process import fork

if TYPE_CHECKING:
    from purra.models.http.pool import Response

_log = logging.getLogger(__name__)
_warnings = logging.getLogger("purra.faas")  # apart from the requests, or `ar -v` shows each twice

_FUNCTIONS = "/serverless/v1/functions"
_NAME_TAKEN, _NOT_FOUND = 4101, 4115
_ERROR_BODY_S = 5.0
# A spec's `environment` is where a model's key or a database's password goes.
_SECRET_NAME = r"(?:key|token|secret|passw|auth|credential)[\w.-]{0,64}"
_SECRET_IN_BODY = re.compile(
    rf'("[\w.-]{{0,64}}{_SECRET_NAME}"\s*:\s*")(?:[^"\\]|\\.)*'
    r'|(://[^\s"/:@]*:)(?:[^\s"\\]|\\.){1,1024}(?=@)'
    # In a URL's query, or a connection string such as `host=db password='a b'`.
    rf"""|({_SECRET_NAME}\s?=\s?)(?:'[^'"]*'|(?:[^\s"&\\]|\\.)+)""",
    re.IGNORECASE,
)


class FaasClient:
    """Talks to one server, given as HOST:PORT or a URL. `token` defaults to YR_JWT_TOKEN.

    Each request has a connection of its own and is sent once. So there is nothing to close, and
    no stale connection that would leave it unclear whether a function has started.
    """

    def __init__(
        self,
        server: str,
        *,
        token: str | None = None,
        connect_timeout_s: float = 10.0,
        idle_timeout_s: float = 900.0,
        limits: Limits | None = None,
    ) -> None:
        check_seconds("connect_timeout_s", connect_timeout_s)
        check_seconds("idle_timeout_s", idle_timeout_s)
        self._timeouts = {"connect_timeout_s": connect_timeout_s, "idle_timeout_s": idle_timeout_s}
        self._token = os.environ.get("YR_JWT_TOKEN") if token is None else token
        self._max_bytes = (limits or Limits()).stream_event_bytes
        self._base_url = _base_url(server)
        self._shown = repr(self._endpoint(""))

    def __repr__(self) -> str:
        return f"<FaasClient at {self._shown}>"

    async def deploy(self, spec: Mapping[str, object], *, update: bool = False) -> str:
        """Register a function and return its URN. `update` replaces one of the same name."""
        spec = with_session_context(spec)
        try:
            if update and (current := await self._find(spec.get("name"))):
                revised = {**spec, "revisionId": current.get("revisionId")}
                function = await self._manage("PUT", _path(spec["name"]), _encode(revised))
            else:
                function = await self._manage("POST", "", _encode(spec))
        except FaasError as error:
            if error.platform_code == _NAME_TAKEN:
                error.message += " To redeploy it, use --update, or update=True."
            elif error.code == "platform_error":
                error.message += advice_on_missing(spec)
            error.args = (error.message,)
            raise
        if isinstance(warnings := function.get(WARNINGS_KEY), list):
            for warning in warnings:
                _warnings.warning("%s", quoted(self._endpoint(""), str(warning)))
        return str(function["functionVersionUrn"])

    async def invoke(
        self,
        urn: str,
        body: Mapping[str, object] | str | bytes,
        *,
        session_ctx: str | None = None,
        session_id: str | None = None,
        session_ttl: int = 90,
        concurrency: int = 1,
    ) -> AsyncGenerator[str, None]:
        """Call a function once, and yield each payload as it arrives, the return value last.

        A `str` or `bytes` body is sent as it is. A payload with a blank line in it comes in pieces,
        which a newline joins. Closing or cancelling hangs up; the function may well run on.
        """
        endpoint = self._endpoint(f"{_path(urn)}/invocations")
        endpoint.headers |= _session_headers(session_ctx, session_id, session_ttl, concurrency)
        async with (
            self._exchange("POST", endpoint, _encode(body)) as response,
            aclosing(self._payloads(endpoint, response)) as payloads,
        ):
            async for payload in payloads:
                yield payload.decode(errors="surrogateescape")

    async def _payloads(
        self, endpoint: Endpoint, response: Response
    ) -> AsyncGenerator[bytes, None]:
        status, inner_code = response.status, response.headers.get("x-inner-code")
        media_type = response.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "text/event-stream":
            body = await response.read_up_to(MAX_ERROR_BYTES, _ERROR_BODY_S)
            raise invalid_reply(endpoint, status, "an event stream", body)
        frames = Frames(may_fail=inner_code != "0", max_bytes=self._max_bytes)
        while not frames.done and (chunk := await response.read()):
            try:
                for payload in frames.feed(chunk):
                    yield payload
            except NotAStream:
                raise invalid_reply(endpoint, status, "an event stream", chunk) from None
        if not frames.done:
            if frames.held is not None:
                yield frames.held
            raise response.failure or cut(endpoint, "it has no end marker")
        if frames.held is not None:
            raise refusal(endpoint, status, frames.held)
        if inner_code and re.fullmatch(r"-?[1-9]\d{0,17}", inner_code):
            report = {"code": int(inner_code), "message": "see the last payload"}
            raise refusal(endpoint, status, _encode(report))

    async def _find(self, name: object) -> dict[str, Any] | None:
        if not (name and isinstance(name, str)):
            return None  # The server will say what is wrong with the spec.
        try:
            return await self._manage("GET", f"{_path(name)}?kind=faas", b"")
        except FaasError as error:
            if error.platform_code == _NOT_FOUND:
                return None
            raise

    async def _manage(self, method: str, path: str, body: bytes) -> dict[str, Any]:
        """One request to the function registry, which answers with the function."""
        endpoint = self._endpoint(path)
        endpoint.headers["accept"] = "application/json"
        data = bytearray()
        async with self._exchange(method, endpoint, body) as response:
            while len(data) <= self._max_bytes and (chunk := await response.read()):
                data += chunk
        if response.failure:
            raise response.failure
        try:
            reply = jsontext.decode(bytes(data))
        except ValueError:
            reply = None
        match reply:
            case {"code": code} if code != 0:
                raise refusal(endpoint, response.status, bytes(data))
            case {"function": dict(found)} | {"result": dict(found)} if found.get(
                "functionVersionUrn"
            ):
                return found
        raise invalid_reply(endpoint, response.status, "a function with a URN", bytes(data))

    @asynccontextmanager
    async def _exchange(
        self, method: str, endpoint: Endpoint, body: bytes
    ) -> AsyncIterator[Response]:
        """Send one request, and give its response if the status is 2xx."""
        with fork.postponed:  # The HTTP library loads at the first call.
            from purra.models.http.pool import Pool, warm_up

            warm_up(endpoint)
        _log_request(method, endpoint, body)
        try:
            pool = Pool(endpoint, owner=self, failure=network_failure)
        except ModelError as error:  # a proxy setting that cannot be used
            raise FaasError("server_unreachable", error.message) from None
        try:
            async with aclosing(await pool.request(method, body)) as response:
                if not 200 <= response.status < 300:
                    report = await response.read_up_to(MAX_ERROR_BYTES, _ERROR_BODY_S)
                    raise refusal(endpoint, response.status, report)
                yield response
        finally:
            pool.close()

    def _endpoint(self, path: str) -> Endpoint:
        try:
            endpoint = Endpoint(self._base_url, _FUNCTIONS + path, **self._timeouts)
        except PurraError:
            raise _bad_server() from None
        if self._token:
            endpoint.add_headers("The token", {"x-auth": self._token})
        return endpoint


def _base_url(server: str) -> str:
    if not isinstance(server, str) or "?" in server or "#" in server:
        raise _bad_server()
    url = server.strip() if "://" in server else f"http://{server.strip()}"
    return url.rstrip("/").removesuffix(_FUNCTIONS)


def _bad_server() -> PurraError:
    return invalid("The server must be HOST:PORT, or an http or https URL with no query.")


def _path(function: object) -> str:
    if not (isinstance(function, str) and function.strip(". ")):
        raise invalid("A function must be named by its URN, which deploying it gives.")
    return "/" + quote(function, safe=":@$", errors="backslashreplace")


def _encode(body: Mapping[str, object] | str | bytes) -> bytes:
    try:
        if isinstance(body, str):
            return body.encode(errors="surrogateescape")
        if isinstance(body, bytes):
            return body
        text = json.dumps(dict(body), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"The request cannot be sent as JSON: {error}.") from None
    return text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does


def _session_headers(
    context: str | None, instance: str | None, ttl: int, concurrency: int
) -> dict[str, str]:
    values: dict[str, object] = {}
    if context:
        # The platform renamed this header, and each release reads one name at most.
        values["x-agent-session"] = values["x-session-context"] = {"sessionCtx": context}
    if instance:
        check_count("The session's TTL", ttl)
        values["x-instance-session"] = {
            "sessionID": instance,
            "sessionTTL": ttl,
            "concurrency": concurrency,
        }
    return {name: json.dumps(value, separators=(",", ":")) for name, value in values.items()}


def _log_request(method: str, endpoint: Endpoint, body: bytes) -> None:
    if not _log.isEnabledFor(logging.DEBUG):
        return
    _log.debug("%s %s", method, endpoint)
    for name, value in endpoint.headers.items():
        _log.debug("%s: %s", name.title(), endpoint.redact(value))
    if body:
        text = _SECRET_IN_BODY.sub(r"\1\2\3***", body.decode(errors="replace"))
        _log.debug("%s", endpoint.redact(text))
