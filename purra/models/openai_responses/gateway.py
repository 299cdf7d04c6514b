"""The gateway to OpenAI's Responses API, and to compatible servers."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property

from purra.core.values.errors import ModelError, invalid
from purra.core.values.model import Finish, ModelRequest, ReplyPart, Usage
from purra.models.common import withheld_tools
from purra.models.common.files import PDF, fit_files
from purra.models.common.schemas import is_plain_object, with_schema
from purra.models.http.lessons import Lessons
from purra.models.openai_common.gateway import OpenAIGateway
from purra.models.openai_common.hosts import is_openai_model
from purra.models.openai_common.request import EXTENSIONS, set_tools
from purra.models.openai_responses.reply import ResponsesParser
from purra.models.openai_responses.request import Json, encode_input, state_tag
from purra.models.openai_responses.schema import encode_format, encode_tool

_MIN_LIMIT = 16
# The journal holds the conversation. These fields would add to it or truncate it.
_RESERVED_FIELDS = ("input", "instructions", "previous_response_id", "conversation", "background")
# These models refuse a request for encrypted reasoning. A deployment's name may not show that.
_NO_REASONING = re.compile(r"(ft:|openai/)?(chat)?gpt-[34]")
_UNSUPPORTED = re.compile(r"(not |un)(support|recogni[sz]ed)|unknown|not (allowed|permitted)")


class OpenAIResponses(OpenAIGateway):
    """A gateway to OpenAI's Responses API.

    It takes the options of `HttpGateway`, and reads OPENAI_API_KEY and OPENAI_BASE_URL.
    """

    @cached_property
    def _can_forbid(self) -> bool:
        return is_openai_model(self._endpoint.host, self.capabilities.model)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyPart, None]:
        """Call the model once, and yield the parts of its reply. Raises `ModelError`.

        Closing or cancelling the iterator closes the response.
        """
        try:
            async with aclosing(super().stream(request)) as parts:
                async for part in parts:
                    yield part
        except ModelError as error:
            limit = request.max_generation_tokens
            refused = error.code == "invalid_request" and "max_output_tokens" in error.message
            if not (refused and limit is not None and limit < _MIN_LIMIT):
                raise
            # Raising the limit to the API's minimum would overspend, so report that nothing fit.
            nothing = Usage(input_tokens=0, generation_tokens=0)
            yield Finish("length", usage=nothing, applied_max_generation_tokens=limit)

    def _path(self, base_url: str) -> str:
        return "/responses"

    def _merge_settings(self, sampling: Json, extras: Json) -> Json:
        for name, value in extras.items():
            if name in _RESERVED_FIELDS:
                raise invalid(f"extra_body cannot set {name}: each request has the whole history.")
            if name in ("reasoning", "text") and not isinstance(value, dict):
                raise invalid(f"{name} in extra_body must be a mapping.")
        if effort := sampling.pop("reasoning_effort", None):
            extras["reasoning"] = {"effort": effort} | extras.get("reasoning", {})
        return {"store": False} | sampling | extras

    def _body(self, request: ModelRequest, lessons: Lessons) -> Json:
        capabilities = self.capabilities
        body: Json = {"model": capabilities.model, "stream": True, **self._settings}
        if not (lessons.refuses_encrypted_reasoning or _NO_REASONING.match(capabilities.model)):
            body.setdefault("include", ["reasoning.encrypted_content"])
        document_types = EXTENSIONS.keys() - lessons.refused_document_types
        messages = fit_files(request.messages, capabilities, document_types)
        tools = withheld_tools.tools_to_send(request, lessons, can_forbid=self._can_forbid)
        set_tools(body, [encode_tool(tool) for tool in tools])
        withheld_tools.set_choice(body, request, lessons, "none")
        if request.max_generation_tokens is not None:
            body["max_output_tokens"] = request.max_generation_tokens
        if (schema := request.output_schema) is not None and capabilities.structured_output:
            if is_plain_object(schema):
                body["text"] = body.get("text", {}) | {"format": encode_format(schema)}
            else:  # OpenAI refuses a format of any other type.
                messages = with_schema(messages, schema)
        body["input"] = encode_input(messages, state_tag(capabilities.model))
        return body

    def _parser(self, request: ModelRequest, lessons: Lessons) -> ResponsesParser:
        return ResponsesParser(request, state_tag(self.capabilities.model))

    def _learn(self, request: ModelRequest, lessons: Lessons, explanation: str) -> Lessons:
        if refused := _refused_document_types(explanation):
            return replace(lessons, refused_document_types=lessons.refused_document_types | refused)
        if re.search(r"encrypted|\binclude\b", explanation) and _UNSUPPORTED.search(explanation):
            return replace(lessons, refuses_encrypted_reasoning=True)
        return withheld_tools.learn(request, lessons, explanation, can_forbid=self._can_forbid)


def _refused_document_types(explanation: str) -> set[str]:
    """A server may take fewer types than OpenAI, and say "expected a PDF, but got" another."""
    got = re.findall(r"[\w./-]*\w", explanation.partition("but got")[2])
    named = {kind for kind, extension in EXTENSIONS.items() if kind in got or extension in got}
    return named - {PDF}
