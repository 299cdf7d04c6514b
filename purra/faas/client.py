"""The client that deploys and invokes functions on openYuanrong."""

import json
import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any
from urllib.parse import quote

from purra.core.values import jsontext
from purra.core.values.checks import check_count, check_seconds
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import Limits
from purra.faas.errors import FaasError, excerpt, invalid_reply, network_error, refusal, reply_cut
from purra.faas.frames import Frames, NotAStream
from purra.faas.spec import WARNINGS_KEY, advice_on_missing, with_session_context
from purra.models.http.client import Client
from purra.models.http.endpoint import Endpoint
from purra.models.http.network import NetworkError
from purra.models.http.response import Response

_log = logging.getLogger(__name__)
_warnings = logging.getLogger("purra.faas")  # not `_log`, or `ar -v` would show each one twice

_FUNCTIONS = "/serverless/v1/functions"
_NAME_TAKEN, _NOT_FOUND = 4101, 4115
# Masked in the debug log: a spec's `environment` may hold a model's key or a database's password.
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
        self._public_url = repr(self._endpoint(""))

    def __repr__(self) -> str:
        return f"<FaasClient at {self._public_url}>"

    async def deploy(self, spec: Mapping[str, object], *, update: bool = False) -> str:
        """Register a function and return its URN. `update` replaces one of the same name."""
        spec = with_session_context(spec)
        try:
            if update and (current := await self._find(spec.get("name"))):
                revised = {**spec, "revisionId": current.get("revisionId")}
                function = await self._call_registry("PUT", _path(spec["name"]), _encode(revised))
            else:
                function = await self._call_registry("POST", "", _encode(spec))
        except FaasError as error:
            if error.platform_code == _NAME_TAKEN:
                error.message += " To redeploy it, use --update, or update=True."
            elif error.code == "platform_error":
                error.message += advice_on_missing(spec)
            error.args = (error.message,)
            raise
        if isinstance(warnings := function.get(WARNINGS_KEY), list):
            for warning in warnings:
                _warnings.warning("%s", excerpt(self._endpoint(""), str(warning)))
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

        A `str` or `bytes` body is sent as it is. A payload with a blank line in it comes in pieces:
        join them with newlines. Closing or cancelling disconnects, but the function may run on.
        """
        endpoint = self._endpoint(f"{_path(urn)}/invocations")
        endpoint.headers |= _session_headers(session_ctx, session_id, session_ttl, concurrency)
        async with (
            self._request("POST", endpoint, _encode(body)) as response,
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
            body = await response.read_error_body()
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
            raise response.error or reply_cut(endpoint, "it has no end marker")
        if frames.held is not None:
            raise refusal(endpoint, status, frames.held)
        if inner_code and re.fullmatch(r"-?[1-9]\d{0,17}", inner_code):
            report = {"code": int(inner_code), "message": "see the last payload"}
            raise refusal(endpoint, status, _encode(report))

    async def _find(self, name: object) -> dict[str, Any] | None:
        if not (name and isinstance(name, str)):
            return None  # The server will say what is wrong with the spec.
        try:
            return await self._call_registry("GET", f"{_path(name)}?kind=faas", b"")
        except FaasError as error:
            if error.platform_code == _NOT_FOUND:
                return None
            raise

    async def _call_registry(self, method: str, path: str, body: bytes) -> dict[str, Any]:
        """Send one request to the function registry, and return the function's record."""
        endpoint = self._endpoint(path)
        endpoint.headers["accept"] = "application/json"
        data = bytearray()
        async with self._request(method, endpoint, body) as response:
            while len(data) <= self._max_bytes and (chunk := await response.read()):
                data += chunk
            if response.error:
                raise response.error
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
    async def _request(
        self, method: str, endpoint: Endpoint, body: bytes
    ) -> AsyncIterator[Response]:
        """Send one request and yield its 2xx response. Any failure is raised as a FaasError."""
        client = Client()
        await client.load(endpoint)
        _log_request(method, endpoint, body)
        try:
            async with (
                aclosing(client),
                aclosing(await client.send(method, endpoint, body)) as response,
            ):
                if not 200 <= response.status < 300:
                    raise refusal(endpoint, response.status, await response.read_error_body())
                yield response
        except NetworkError as error:
            raise network_error(endpoint, error) from None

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
    return text.encode(errors="backslashreplace")  # escapes a lone surrogate as JSON does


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
