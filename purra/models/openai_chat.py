"""The gateway to OpenAI's Chat Completions API, and to the servers that imitate it."""

import math
import os
from collections.abc import Mapping
from typing import get_args

from purra.core import jsontext
from purra.core.checks import check_choice, check_count, check_name
from purra.core.errors import ModelError, invalid
from purra.core.model import ModelCapabilities, ModelRequest
from purra.models.endpoint import Endpoint
from purra.models.http_gateway import HttpGateway
from purra.models.openai_chat_dialects import TokenLimitField, dialect_for
from purra.models.openai_chat_reply import ChatReply
from purra.models.openai_chat_request import Json, state_tag, wire_messages, wire_tool

_OPENAI_URL = "https://api.openai.com/v1"
_OPENAI_DOMAINS = ("api.openai.com",)

_LIMIT_FIELDS = (
    *get_args(TokenLimitField),
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)
_OWN_FIELDS = ("model", "messages", "tools", "stream", "n")
_TOOL_FIELDS = ("tool_choice", "parallel_tool_calls")


class OpenAIChat(HttpGateway):
    """A model behind a Chat Completions endpoint. `docs/models.md` describes each option.

    Building one opens nothing. It can be shared by any number of agents, tasks and event loops.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        context_window: int | None = None,
        max_generation_tokens: int | None = None,
        tools: bool = True,
        reports_usage: bool = True,
        structured_output: bool = False,
        images: bool = False,
        temperature: float | None = None,
        reasoning_effort: str | None = None,
        token_limit_field: TokenLimitField | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, object] | None = None,
        connect_timeout_s: float = 10.0,
        idle_timeout_s: float = 600.0,
    ) -> None:
        capabilities = ModelCapabilities(
            model,
            context_window=context_window,
            max_generation_tokens=max_generation_tokens,
            tools=tools,
            reports_usage=reports_usage,
            structured_output=structured_output,
            images=images,
        )
        _check_capabilities(capabilities)
        endpoint = Endpoint(
            (os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL) if base_url is None else base_url,
            "/chat/completions",
            connect_timeout_s=connect_timeout_s,
            idle_timeout_s=idle_timeout_s,
        )
        _authorize(endpoint, api_key)
        endpoint.add_headers("extra_headers", extra_headers or {})
        super().__init__(capabilities, endpoint)
        self._dialect = dialect_for(endpoint.host, model)
        self._limit_field = token_limit_field or self._dialect.limit_field
        check_choice("token_limit_field", self._limit_field, get_args(TokenLimitField))
        self._settings = _sampling(temperature, reasoning_effort) | _extras(extra_body or {})

    def _body(self, request: ModelRequest) -> Json:
        endpoint, capabilities = self._endpoint, self.capabilities
        if "authorization" not in endpoint.headers and _within(endpoint.host, _OPENAI_DOMAINS):
            raise ModelError(
                "authentication_failed",
                "OpenAI needs an API key. Set OPENAI_API_KEY or pass api_key; for another server, "
                "set OPENAI_BASE_URL or pass base_url.",
            )
        messages = wire_messages(request.messages, state_tag(capabilities.model))
        for edit in self._dialect.edits:
            edit(messages)
        body: Json = {"model": capabilities.model, "messages": messages, "stream": True}
        if capabilities.reports_usage and self._dialect.ask_for_usage:
            body["stream_options"] = {"include_usage": True}
        body |= self._settings
        if request.tools:
            body["tools"] = [wire_tool(tool) for tool in request.tools]
        else:
            for name in _TOOL_FIELDS:  # OpenAI refuses these in a request with no tools.
                body.pop(name, None)
        if request.max_generation_tokens is not None:
            body[self._limit_field] = request.max_generation_tokens
        if capabilities.structured_output and (form := self._dialect.response_format(request)):
            body["response_format"] = form
        return body

    def _reply(self, request: ModelRequest) -> ChatReply:
        return ChatReply(request, state_tag(self.capabilities.model))


def _within(host: str, domains: tuple[str, ...]) -> bool:
    return any(f".{host}".endswith(f".{domain}") for domain in domains)


def _authorize(endpoint: Endpoint, api_key: str | None) -> None:
    option = "api_key"
    if api_key is None:
        if "authorization" in endpoint.headers:  # From the URL, which is the more specific.
            return
        option, api_key = "OPENAI_API_KEY", os.environ.get("OPENAI_API_KEY", "")
    if not isinstance(api_key, str):
        raise invalid(f"api_key must be a string, not {type(api_key).__name__}.")
    if key := api_key.strip():
        endpoint.add_headers(option, {"authorization": f"Bearer {key}"})


def _check_capabilities(capabilities: ModelCapabilities) -> None:
    check_name("model", capabilities.model)
    for name in ("context_window", "max_generation_tokens"):
        if (size := getattr(capabilities, name)) is not None:
            check_count(name, size, least=1)
    for name in ("tools", "reports_usage", "structured_output", "images"):
        if not isinstance(flag := getattr(capabilities, name), bool):
            raise invalid(f"{name} says what the model supports: True or False, not {flag!r:.80}.")


def _sampling(temperature: float | None, reasoning_effort: str | None) -> Json:
    settings: Json = {}
    if temperature is not None:
        if type(temperature) not in (int, float) or not 0 <= temperature < math.inf:
            raise invalid(f"temperature must be a number, 0 or more, not {temperature!r}.")
        settings["temperature"] = temperature
    if reasoning_effort is not None:
        check_name("reasoning_effort", reasoning_effort)
        settings["reasoning_effort"] = reasoning_effort
    return settings


def _extras(extra_body: Mapping[str, object]) -> Json:
    try:
        # A copy through JSON, so that no later change to the caller's mapping escapes the checks.
        extras: Json = jsontext.decode(jsontext.encode({**extra_body}))
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"extra_body must be a mapping of JSON data: {error}.") from None
    for name in extras:
        if name in _LIMIT_FIELDS:
            raise invalid(
                f"extra_body cannot set {name}: the Run's budget decides each call's limit. "
                "Pass max_generation_tokens instead."
            )
        if name in _OWN_FIELDS:
            raise invalid(f"extra_body cannot set {name}, which the gateway sets itself.")
    return extras
