"""The gateway to OpenAI's Responses API, and to the servers that imitate it."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from purra.core.values.errors import ModelError, invalid
from purra.core.values.model import Finish, ModelRequest, ReplyPart, Usage
from purra.models.http.gateway import HttpGateway
from purra.models.openai_common.request import OPENAI, set_tools
from purra.models.openai_responses.reply import ResponsesReply
from purra.models.openai_responses.request import Json, state_tag, wire_input, with_schema
from purra.models.openai_responses.schema import wire_format, wire_tool

_LEAST_LIMIT = 16
# The journal holds the conversation. These would add to it from elsewhere, or cut it.
_OWN_FIELDS = ("input", "instructions", "previous_response_id", "conversation", "background")
# These refuse a request for encrypted reasoning.
_NO_REASONING = re.compile(r"(ft:|openai/)?(chat)?gpt-[34]")


class OpenAIResponses(HttpGateway):
    """A model behind a Responses endpoint. `docs/models.md` describes each option.

    Building one opens nothing. It can be shared by any number of agents, tasks and event loops.
    """

    _service = OPENAI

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

    def _path(self, base_url: str) -> str:
        return "/responses"

    def _merge_settings(self, sampling: Json, extras: Json) -> Json:
        for name, value in extras.items():
            if name in _OWN_FIELDS:
                raise invalid(f"extra_body cannot set {name}: each request has the whole history.")
            if name in ("reasoning", "text") and not isinstance(value, dict):
                raise invalid(f"{name} in extra_body must be a mapping.")
        settings: Json = {"store": False}
        if not _NO_REASONING.match(self.capabilities.model):
            settings["include"] = ["reasoning.encrypted_content"]
        if effort := sampling.pop("reasoning_effort", None):
            extras["reasoning"] = {"effort": effort} | extras.get("reasoning", {})
        return settings | sampling | extras

    def _body(self, request: ModelRequest) -> Json:
        capabilities = self.capabilities
        body: Json = {"model": capabilities.model, "stream": True, **self._settings}
        messages = request.messages
        set_tools(body, [wire_tool(tool) for tool in request.tools])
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
