"""The gateway to OpenAI's Responses API, and to the servers that imitate it."""

import os
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from purra.core.errors import ModelError, invalid
from purra.core.model import Finish, ModelCapabilities, ModelRequest, ReplyPart, Usage
from purra.models.endpoint import Endpoint
from purra.models.http_gateway import HttpGateway
from purra.models.openai_chat import (
    _OPENAI_DOMAINS,
    _OPENAI_URL,
    _TOOL_FIELDS,
    _authorize,
    _check_capabilities,
    _extras,
    _sampling,
    _within,
)
from purra.models.openai_responses_reply import ResponsesReply
from purra.models.openai_responses_request import Json, state_tag, wire_input, with_schema
from purra.models.openai_responses_schema import wire_format, wire_tool

_LEAST_LIMIT = 16
# The journal holds the conversation. These would add to it from elsewhere, or cut it.
_OWN_FIELDS = ("input", "instructions", "previous_response_id", "conversation", "background")
# These refuse a request for encrypted reasoning.
_NO_REASONING = re.compile(r"(ft:|openai/)?(chat)?gpt-[34]")


class OpenAIResponses(HttpGateway):
    """A model behind a Responses endpoint. `docs/models.md` describes each option.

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
            "/responses",
            connect_timeout_s=connect_timeout_s,
            idle_timeout_s=idle_timeout_s,
        )
        _authorize(endpoint, api_key)
        endpoint.add_headers("extra_headers", extra_headers or {})
        super().__init__(capabilities, endpoint)
        sampling = _sampling(temperature, reasoning_effort)
        self._settings = _settings(model, sampling, _extras(extra_body or {}))

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyPart, None]:
        """Make one attempt. Closing or cancelling the iterator closes the response."""
        try:
            async with aclosing(super().stream(request)) as parts:
                async for part in parts:
                    yield part
        except ModelError as error:
            limit = request.max_generation_tokens
            refused = error.code == "invalid_request" and "max_output_tokens" in error.message
            if not (refused and limit is not None and limit < _LEAST_LIMIT):
                raise
            # Raising the limit to the minimum would overspend, so no answer fits within it.
            nothing = Usage(input_tokens=0, generation_tokens=0)
            yield Finish("length", usage=nothing, applied_max_generation_tokens=limit)

    def _body(self, request: ModelRequest) -> Json:
        endpoint, capabilities = self._endpoint, self.capabilities
        if "authorization" not in endpoint.headers and _within(endpoint.host, _OPENAI_DOMAINS):
            raise ModelError(
                "authentication_failed", "OpenAI needs an API key. Set OPENAI_API_KEY or api_key."
            )
        body: Json = {"model": capabilities.model, "stream": True, **self._settings}
        messages = request.messages
        if request.tools:
            body["tools"] = [wire_tool(tool) for tool in request.tools]
        else:
            for name in _TOOL_FIELDS:
                body.pop(name, None)
        if request.max_generation_tokens is not None:
            body["max_output_tokens"] = request.max_generation_tokens
        if (schema := request.output_schema) is not None and capabilities.structured_output:
            if schema.get("type") == "object":
                body["text"] = body.get("text", {}) | {"format": wire_format(schema)}
            else:  # OpenAI refuses a format of any other type.
                messages = with_schema(messages, schema)
        body["input"] = wire_input(messages, state_tag(capabilities.model))
        return body

    def _reply(self, request: ModelRequest) -> ResponsesReply:
        return ResponsesReply(request, state_tag(self.capabilities.model))


def _settings(model: str, sampling: dict[str, Any], extras: dict[str, Any]) -> Json:
    for name, value in extras.items():
        if name in _OWN_FIELDS:
            raise invalid(f"extra_body cannot set {name}: each request holds the whole history.")
        if name in ("reasoning", "text") and not isinstance(value, dict):
            raise invalid(f"{name} in extra_body must be a mapping.")
    settings: Json = {"store": False}
    if not _NO_REASONING.match(model):
        settings["include"] = ["reasoning.encrypted_content"]
    if effort := sampling.pop("reasoning_effort", None):
        extras["reasoning"] = {"effort": effort} | extras.get("reasoning", {})
    return settings | sampling | extras
