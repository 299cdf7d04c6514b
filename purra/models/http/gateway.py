"""The base class of the HTTP gateways: posts a request, and parses the reply as an event stream."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from purra.core.values.errors import ModelError, PurraError, invalid
from purra.core.values.model import Finish, ModelCapabilities, ModelRequest, ReplyPart, WindowFull
from purra.core.values.prices import Price
from purra.models.http.api_key import KeyFunction, KeySource
from purra.models.http.caps import affordable_limit
from purra.models.http.client import Client, HttpxClient
from purra.models.http.encoding import encode_body
from purra.models.http.endpoint import Endpoint, is_in_domain
from purra.models.http.errors import (
    ErrorInStream,
    Refusal,
    http_refusal,
    network_error,
    stream_refusal,
    truncated_error,
)
from purra.models.http.forbidden_calls import CallScreen
from purra.models.http.lessons import Lessons
from purra.models.http.network import NetworkError
from purra.models.http.options import Json, check_capabilities, extra_fields, sampling_fields
from purra.models.http.parser import ReplyParser
from purra.models.http.response import Response
from purra.models.http.surcharges import check_list_price_holds

# Enough to halve a limit from the largest cap to the smallest, and to learn a few other things.
_MAX_RESENDS = 16


@dataclass(frozen=True, slots=True)
class Service:
    """A provider's defaults. `name` is also the prefix of its environment variables."""

    name: str
    host: str
    root: str = ""
    default_limit: int | None = None

    def variable(self, suffix: str) -> str:
        return f"{self.name.upper()}_{suffix}"

    def base_url(self) -> str:
        return os.environ.get(self.variable("BASE_URL")) or f"https://{self.host}{self.root}"


@dataclass(frozen=True, slots=True)
class _Post:
    """One sending of a call. `request` has the limit that is really sent."""

    request: ModelRequest
    body: bytes
    parser: ReplyParser
    lessons: Lessons
    resends: int


class HttpGateway(ABC):
    """The base class of the built-in gateways, which all take these options.

    Use it in annotations. To add a provider, implement `ModelGateway` instead of subclassing this.
    A gateway connects at its first call, and can be shared between agents, tasks and event loops.
    See `docs/models.md`.

    - `base_url` and `api_key` default to the provider's environment variables. `api_key` may be a
      function, which is called before each attempt.
    - `http_client` is your own client, for example for mutual TLS. You close it yourself.
    - The options from `context_window` to `price` describe the model: see `ModelCapabilities`.
    - `temperature` and `reasoning_effort` are sent only if you set them.
    - `extra_headers` and `extra_body` are added to each request.
    - `idle_timeout_s` is the longest silence from the server to wait through.
    """

    _service: ClassVar[Service]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | KeyFunction | None = None,
        http_client: HttpxClient | None = None,
        context_window: int | None = None,
        max_generation_tokens: int | None = None,
        tools: bool = True,
        reports_usage: bool = True,
        structured_output: bool = False,
        images: bool = False,
        files: bool = False,
        price: Price | Literal["auto"] | None = None,
        temperature: float | None = None,
        reasoning_effort: str | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, object] | None = None,
        connect_timeout_s: float = 10.0,
        idle_timeout_s: float = 600.0,
    ) -> None:
        if max_generation_tokens is None:
            max_generation_tokens = self._service.default_limit
        self.capabilities = ModelCapabilities(
            model,
            context_window=context_window,
            max_generation_tokens=max_generation_tokens,
            tools=tools,
            reports_usage=reports_usage,
            structured_output=structured_output,
            images=images,
            files=files,
            provider=self._service.name.lower(),
            price=price,
        )
        check_capabilities(self.capabilities)
        base_url = self._service.base_url() if base_url is None else base_url
        self._endpoint = Endpoint(
            base_url,
            self._path(base_url),
            connect_timeout_s=connect_timeout_s,
            idle_timeout_s=idle_timeout_s,
        )
        server = self._endpoint.host, self._endpoint.port
        self.capabilities = replace(self.capabilities, server=server)
        self._lessons = Lessons()
        self._client = Client(http_client)
        self._set_up_headers(api_key, extra_headers or {})
        self._settings = self._merge_settings(
            sampling_fields(temperature, reasoning_effort), extra_fields(extra_body or {})
        )
        if price == "auto":
            check_list_price_holds(self._settings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.capabilities.model!r} at {self._endpoint}>"

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyPart, None]:
        """Call the model once, and yield the parts of its reply. Raises `ModelError`.

        Closing or cancelling the iterator closes the response. If the server refuses the request
        and says how to correct it, such as with a lower token limit, it is corrected and resent.
        """
        endpoint = await self._endpoint_for_call()
        await self._client.load(endpoint, "purra.models.http.sse")
        from purra.models.http.sse import EventStream

        known, began = self._lessons, False
        post = self._first_post(request, known)
        while True:
            parser, response = post.parser, None
            try:
                response = await self._send(post.body, endpoint)
                events = EventStream(response, request.limits.stream_event_bytes)
                try:
                    async for event in events:
                        if event.event == "error":
                            raise ErrorInStream(event.data)
                        for part in parser.feed(event.event, event.data):
                            if not began:
                                began = True
                                self._keep(known, post.lessons)
                            yield part
                        if parser.ended:
                            await response.drain()
                            break
                finally:
                    await events.aclose()
                if not parser.complete:
                    raise response.error or truncated_error(endpoint)
                if not began:
                    began = True
                    self._keep(known, post.lessons)
                last_parts = self._finish(post, self._limit_of(request))
                break
            except (ErrorInStream, Refusal, NetworkError, PurraError) as error:
                failure = _read_failure(error, endpoint)
            if isinstance(failure, Refusal):
                has_worked = began or parser.has_output
                if not has_worked and (again := self._next_post(post, failure)):
                    post = again
                    continue
                failure = failure.error
                failure._may_be_billed |= has_worked
            elif response is not None:  # The server accepted the request, and never refused it.
                failure._may_be_billed = True
            # The original exception may quote the server, and so a key. `from None` only hides it.
            failure.__context__ = None
            raise failure
        for part in last_parts:
            yield part

    async def aclose(self) -> None:
        """Close the connections. Calls in progress fail, and a later call opens new ones.

        Your own `http_client` stays open, and its calls continue.
        """
        await self._client.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, body: bytes, endpoint: Endpoint) -> Response:
        """Post the body, and raise `Refusal` unless the status is 2xx."""
        response = await self._client.send("POST", endpoint, body)
        if 200 <= response.status < 300:
            if response.is_from_llama_cpp:  # It answers to any model's name.
                self._note_ignores_none()
            return response
        try:
            report = await response.read_error_body()
        finally:
            await response.aclose()
        raise http_refusal(endpoint, response.status, response.headers, report)

    def _first_post(self, request: ModelRequest, lessons: Lessons) -> _Post:
        limit = self._limit_of(request)
        if limit is not None and (lower := lessons.caps.fit(request, limit)) < limit:
            request = replace(request, max_generation_tokens=lower)
        return self._post(request, lessons, 0)

    def _next_post(self, refused: _Post, refusal: Refusal) -> _Post | None:
        """What to send after a refusal, or None if nothing better is known."""
        request, lessons, resends = refused.request, refused.lessons, refused.resends + 1
        if resends > _MAX_RESENDS:
            return None
        sent = self._limit_of(request)
        if refusal.cause == "quota_exceeded":  # Credit comes and goes, so this is no lesson.
            lower = affordable_limit(sent, refusal.explanation)
            request = replace(request, max_generation_tokens=lower) if lower else request
        elif sent and (
            found := lessons.caps.after_refusal(request, sent, refusal.about_limit, resends)
        ):
            caps, lower = found
            request = replace(request, max_generation_tokens=lower)
            lessons = replace(lessons, caps=caps)
        elif refusal.cause == "invalid_request":
            lessons = self._learn(request, lessons, refusal.explanation)
        if request is refused.request and lessons == refused.lessons:
            return None
        post = self._post(request, lessons, resends)
        return post if post.body != refused.body else None

    def _post(self, request: ModelRequest, lessons: Lessons, resends: int) -> _Post:
        body, parser = self._body(request, lessons), self._parser(request, lessons)
        if "tools" in body and not request.tools:
            names = [tool.get("function", tool)["name"] for tool in body["tools"]]
            parser = CallScreen(
                parser, names, self._note_ignores_none, can_drop_tools=not lessons.needs_tools
            )
        return _Post(request, encode_body(body), parser, lessons, resends)

    def _keep(self, before: Lessons, after: Lessons) -> None:
        if after is not before:
            self._lessons = self._lessons.with_changes(before, after)

    def _note_ignores_none(self) -> None:
        if not self._lessons.ignores_none:
            self._lessons = replace(self._lessons, ignores_none=True)

    def _finish(self, post: _Post, asked: int | None) -> Sequence[ReplyPart]:
        """The last parts of a reply. One that a long input left no room for is an overflow."""
        parts, request, caps = post.parser.finish(), post.request, post.lessons.caps
        if caps.window is None or not isinstance(finish := parts[-1], Finish):
            return parts
        if finish.usage:
            counted = self._lessons.caps.with_count(request, finish.usage.input_tokens)
            self._lessons = replace(self._lessons, caps=counted)
        sent = request.max_generation_tokens
        if finish.reason == "length" and sent and sent != asked and caps.is_crowded(request, sent):
            raise WindowFull(finish)
        return parts

    def _limit_of(self, request: ModelRequest) -> int | None:
        """The limit in the request's body. An API that requires one gets the model's by default."""
        if request.max_generation_tokens is None and self._service.default_limit:
            return self.capabilities.max_generation_tokens
        return request.max_generation_tokens

    @abstractmethod
    def _learn(self, request: ModelRequest, lessons: Lessons, explanation: str) -> Lessons:
        """Add what the server's refusal of `request` says about the bodies that it takes."""

    @abstractmethod
    def _path(self, base_url: str) -> str:
        """The path to post to, under `base_url`."""

    @abstractmethod
    def _body(self, request: ModelRequest, lessons: Lessons) -> Json:
        """The JSON data to post."""

    @abstractmethod
    def _parser(self, request: ModelRequest, lessons: Lessons) -> ReplyParser:
        """A new parser for the reply to `request`."""

    def _merge_settings(self, sampling: Json, extras: Json) -> Json:
        """The fields that go in every request's body."""
        return sampling | extras

    def _key_header(self, key: str) -> dict[str, str]:
        """The header that carries an API key."""
        return {"authorization": f"Bearer {key}"}

    def _add_provider_headers(self, api_key: str | None) -> None:
        """Add the fixed key, or the one from the environment if `api_key` is None."""
        if api_key is None and "authorization" in self._endpoint.headers:
            return  # Credentials in the URL are more specific than those in the environment.
        self._add_fixed_key(api_key)

    def _add_fixed_key(self, api_key: str | None) -> bool:
        """Return False if the key is empty or missing."""
        option = self._service.variable("API_KEY") if api_key is None else "api_key"
        key = (os.environ.get(option, "") if api_key is None else api_key).strip()
        if key:
            self._endpoint.add_headers(option, self._key_header(key))
        return bool(key)

    def _set_up_headers(
        self, api_key: str | KeyFunction | None, extra_headers: Mapping[str, str]
    ) -> None:
        self._key_source = None
        if callable(api_key):
            self._key_source, api_key = KeySource(api_key), ""
        elif not isinstance(api_key, str | None):
            raise invalid(f"api_key must be a string or a function, not {type(api_key).__name__}.")
        self._add_provider_headers(api_key)
        self._endpoint.add_headers("extra_headers", extra_headers)
        self._extra_header_names = {name.lower() for name in extra_headers}

    async def _endpoint_for_call(self) -> Endpoint:
        """A copy of the endpoint with this call's key. Raises if a required key is missing."""
        endpoint, service = self._endpoint.copy(), self._service
        if self._key_source and (key := await self._key_source.fetch()):
            header = self._key_header(key)
            if not header.keys() & self._extra_header_names:  # these replace a fixed key too
                endpoint.add_headers("api_key", header)
        has_key = endpoint.headers.keys() & {"authorization", "x-api-key"}
        # The application's client may authenticate in a way that we cannot see.
        if not (has_key or self._client.http_client) and is_in_domain(endpoint.host, service.host):
            raise ModelError(
                "authentication_failed",
                f"{service.name} needs an API key. Set {service.variable('API_KEY')} or pass "
                f"api_key; for another server, set {service.variable('BASE_URL')} or pass "
                "base_url.",
            )
        return endpoint


def _read_failure(
    error: ErrorInStream | Refusal | NetworkError | PurraError, endpoint: Endpoint
) -> Refusal | ModelError:
    if isinstance(error, ErrorInStream):
        return stream_refusal(endpoint, error.report)
    if isinstance(error, NetworkError):
        return network_error(endpoint, error)
    if isinstance(error, Refusal | ModelError):
        return error
    return ModelError(error.code, error.message)
