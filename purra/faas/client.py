"""The client that deploys and invokes functions on openYuanrong."""

import itertools
import json
import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any, TypeVar
from urllib.parse import urlencode

from purra.core.values.checks import check_count, check_seconds
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import Limits
from purra.faas import names
from purra.faas.errors import (
    FaasError,
    advise,
    excerpt,
    invalid_reply,
    network_error,
    not_found,
    refusal,
    reply_cut,
)
from purra.faas.frames import Frames, NotAStream
from purra.faas.masking import mask_text
from purra.faas.names import FUNCTIONS_PATH
from purra.faas.outcomes import parse_payload
from purra.faas.records import Unexpected, read_deletion, read_page, read_record
from purra.faas.spec import WARNINGS_KEY, advice_on_missing, with_session_context
from purra.models.http.client import Client
from purra.models.http.endpoint import Endpoint
from purra.models.http.network import NetworkError
from purra.models.http.response import Response

T = TypeVar("T")

_log = logging.getLogger(__name__)
_warnings = logging.getLogger("purra.faas")  # not `_log`, or `ar -v` would show each one twice

# A cluster's frontend passes what comes to this path on to the meta service.
_FUNCTIONS_AT_FRONTEND = "/admin/v1/functions"
_NAME_TAKEN, _NOT_FOUND = 4101, 4115
_NO_SUCH_ROUTE = 404, 405, 501
_PAGE_SIZE = 1000
# A resolver reads each of these as an IPv4 address: 31180 is 0.0.121.204.
_NUMBER = re.compile(r"[+-]?(\d+|0x[\da-f]+)(\.\d*)?")


class FaasClient:
    """Deploys and invokes functions on an openYuanrong cluster, or on `ar serve`.

    `server` is HOST:PORT or a URL. `token` defaults to the environment variable YR_JWT_TOKEN.
    `idle_timeout_s` is the longest silence to wait through, and `limits.stream_event_bytes` the
    largest payload to accept. A request that fails raises `FaasError`.

    Each request has its own connection and is never retried, so there is nothing to close. See
    `docs/openyuanrong.md`.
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
        endpoint = self._endpoint("")
        _check_is_no_number(endpoint)
        self._public_url = repr(endpoint)

    def __repr__(self) -> str:
        return f"<FaasClient at {self._public_url}>"

    async def deploy(self, spec: Mapping[str, object], *, update: bool = False) -> str:
        """Register the function that `spec` describes, and return its URN.

        If a function of that name exists, this fails unless `update` is True.
        """
        spec = with_session_context(spec)
        try:
            if update and (current := await self._find(spec.get("name"))):
                revised = {**spec, "revisionId": current.get("revisionId")}
                function = await self._get_record(
                    "PUT", names.path_of(spec["name"]), _encode(revised)
                )
            else:
                function = await self._get_record("POST", "", _encode(spec))
        except FaasError as error:
            if error.platform_code == _NAME_TAKEN:
                advise(error, " To redeploy it, use --update, or update=True.")
            elif error.code == "platform_error":
                advise(error, advice_on_missing(spec))
            raise
        if isinstance(warnings := function.get(WARNINGS_KEY), list):
            for warning in warnings:
                _warnings.warning("%s", excerpt(self._endpoint(""), str(warning)))
        return str(function["functionVersionUrn"])

    async def list_functions(self) -> list[dict[str, Any]]:
        """Return the server's record of each version of each function, sorted by name.

        A cluster's records include the values of `environment`, which may be secrets.
        """
        return await self._list(FUNCTIONS_PATH, "")

    async def get_function(self, name: str) -> dict[str, Any]:
        """Return the server's record of one function. Raises `function_not_found`.

        `name` is a URN, a full name such as `0@agents@shop`, or a unique ending such as `shop`.
        """
        name = await self._in_full(name)
        with _reporting_absence(name):
            return await self._get_record("GET", _registry_path(name), b"")

    async def delete_function(self, name: str) -> str:
        """Delete a function with all its versions, and return its full name or its URN.

        `name` is as for `get_function`. Given the URN of a version other than the latest, this
        deletes only that version.
        """
        name = await self._in_full(name)
        # The platform takes a version such as `v1` for an alias, and would then remove them all.
        path = _registry_path(name, versionNumber=names.version_in(name))
        with _reporting_absence(name):
            await self._call_registry("DELETE", self._endpoint(path), b"", read_deletion)
        return name

    async def find_urn(self, name: str) -> str:
        """Return the URN to pass to `invoke`. `name` is as for `get_function`.

        Only a short name is looked up. If the server cannot list functions, as with some proxies,
        the name is returned unchanged.
        """
        if not names.is_short_name(names.check_function(name)):
            return names.latest_urn(name) if names.is_whole_name(name) else name
        try:
            return str((await self._look_up(name, may_be_frontend=True))["functionVersionUrn"])
        except FaasError as error:
            if error.code == "function_not_found" or error.status not in _NO_SUCH_ROUTE:
                raise
            return name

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
        """Call a function once, and yield each payload as it arrives, with the return value last.

        A mapping `body` is sent as JSON, and a `str` or `bytes` as it is. `session_ctx` names the
        conversation. `session_id` names the platform's instance session, and `session_ttl` (in
        seconds) and `concurrency` apply only with it.

        A payload that contains a blank line arrives in pieces: join them with newlines. Closing or
        cancelling the iterator disconnects, but the function may keep running.
        """
        endpoint = self._endpoint(f"{names.path_of(urn)}/invocations")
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
            return await self._get_record("GET", _registry_path(name), b"")
        except FaasError as error:
            if error.platform_code == _NOT_FOUND:
                return None
            raise

    async def _in_full(self, name: str) -> str:
        if names.is_short_name(names.check_function(name)):
            return str((await self._look_up(name))["name"])
        return name

    async def _look_up(self, name: str, *, may_be_frontend: bool = False) -> dict[str, Any]:
        try:
            listed = await self._list(FUNCTIONS_PATH, name)
        except FaasError as error:
            if not (may_be_frontend and error.status == 404):
                raise
            listed = await self._list_at_frontend(name)
        if (found := names.choose(name, listed)) is None:
            raise not_found(name)
        return found

    async def _list_at_frontend(self, name: str) -> list[dict[str, Any]]:
        try:
            return await self._list(_FUNCTIONS_AT_FRONTEND, name)
        except FaasError as error:
            advise(error, " A whole name, 0@SERVICE@NAME, needs no list of functions.")
            raise

    async def _list(self, root: str, part_of_name: str) -> list[dict[str, Any]]:
        # By URN, since the platform lists the latest change first: a deploy shifts the pages.
        found: dict[str, dict[str, Any]] = {}
        for index in itertools.count(1):
            query = _query(kind="faas", name=part_of_name, pageIndex=index, pageSize=_PAGE_SIZE)
            endpoint, known = self._endpoint(query, root), len(found)
            page, total = await self._call_registry("GET", endpoint, b"", read_page)
            found |= {it["functionVersionUrn"]: it for it in page}
            if len(found) >= total or len(found) == known:
                break
        return sorted(found.values(), key=lambda it: (it["name"], it["functionVersionUrn"]))

    async def _get_record(self, method: str, path: str, body: bytes) -> dict[str, Any]:
        return await self._call_registry(method, self._endpoint(path), body, read_record)

    async def _call_registry(
        self, method: str, endpoint: Endpoint, body: bytes, read: Callable[[object], T]
    ) -> T:
        """Send one request to the function registry, and return what `read` finds in its reply."""
        endpoint.headers["accept"] = "application/json"
        data = bytearray()
        try:
            async with self._request(method, endpoint, body) as response:
                while len(data) <= self._max_bytes and (chunk := await response.read()):
                    data += chunk
                if response.error:
                    raise response.error
        except FaasError as error:
            if error.status == 404 and error.platform_code is None:
                advise(error, " On a cluster, functions are managed at the meta service's address.")
            raise
        match reply := parse_payload(bytes(data)):
            case {"code": code} if code != 0:
                raise refusal(endpoint, response.status, bytes(data))
        try:
            return read(reply)
        except Unexpected as expected:
            # What follows that key may be credentials.
            shown = bytes(data).partition(b'"environment"')[0]
            raise invalid_reply(endpoint, response.status, str(expected), shown) from None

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

    def _endpoint(self, path: str, root: str = FUNCTIONS_PATH) -> Endpoint:
        try:
            endpoint = Endpoint(self._base_url, root + path, **self._timeouts)
        except PurraError:
            raise _bad_server() from None
        if self._token:
            endpoint.add_headers("The token", {"x-auth": self._token})
        return endpoint


def _base_url(server: str) -> str:
    if not isinstance(server, str) or "?" in server or "#" in server:
        raise _bad_server()
    url = server.strip() if "://" in server else f"http://{server.strip()}"
    return url.rstrip("/").removesuffix(FUNCTIONS_PATH)


def _bad_server() -> PurraError:
    return invalid("The server must be HOST:PORT, or an http or https URL with no query.")


def _check_is_no_number(endpoint: Endpoint) -> None:
    host = endpoint.host
    has_port = endpoint.headers["host"] != host
    is_this_machine = has_port and (host == "0" or host.startswith("127."))
    if _NUMBER.fullmatch(host) and not is_this_machine:
        raise invalid(
            f"The server must be HOST:PORT, and the number {host[:20]} is no host. "
            "For a port on this machine, write 127.0.0.1:PORT."
        )


def _registry_path(function: str, **fields: str | None) -> str:
    # A spec with no `kind` gets the version `$latest`, and is kept apart from the others.
    kind = None if names.version_in(function) == "$latest" else "faas"
    return names.path_of(function) + _query(kind=kind, **fields)


def _query(**fields: object) -> str:
    given = {name: value for name, value in fields.items() if value}
    return f"?{urlencode(given, errors='backslashreplace')}" if given else ""


@contextmanager
def _reporting_absence(name: str) -> Iterator[None]:
    try:
        yield
    except FaasError as error:
        if error.platform_code == _NOT_FOUND:
            raise not_found(name, error) from None
        raise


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
        _log.debug("%s", endpoint.redact(mask_text(body.decode(errors="replace"))))
