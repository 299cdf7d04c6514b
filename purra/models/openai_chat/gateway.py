"""The gateway to OpenAI's Chat Completions API, and to compatible servers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack, get_args

from purra.core.values.checks import check_choice
from purra.core.values.model import Finish, ModelRequest, ReplyPart
from purra.models.common import withheld_tools
from purra.models.common.claude import (
    is_worth_caching,
    may_tie_thinking,
    refuses_thinking,
    without_unchecked_thinking,
)
from purra.models.common.files import PDF, fit_files
from purra.models.common.schemas import is_plain_object
from purra.models.http.lessons import Lessons
from purra.models.http.options import Options
from purra.models.openai_chat.dialects import (
    Dialect,
    TokenLimitField,
    add_cache_breakpoints,
    dialect_for,
    limit_field_wanted,
)
from purra.models.openai_chat.reply import ChatParser
from purra.models.openai_chat.request import Json, Prompt, state_tag
from purra.models.openai_common.gateway import OpenAIGateway
from purra.models.openai_common.request import set_tools


class OpenAIChat(OpenAIGateway):
    """A gateway to the Chat Completions API of OpenAI, or of a server such as vLLM or Ollama.

    It takes the options of `HttpGateway`, and reads OPENAI_API_KEY and OPENAI_BASE_URL.
    `token_limit_field` names the request field for the token limit. By default it is chosen to suit
    the server.
    """

    def __init__(
        self,
        model: str,
        *,
        token_limit_field: TokenLimitField | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self._dialect = dialect_for(self._endpoint.host, model)
        self._limit_field = token_limit_field
        if token_limit_field:
            check_choice("token_limit_field", token_limit_field, get_args(TokenLimitField))

    def _path(self, base_url: str) -> str:
        return "/chat/completions"

    def _body(self, request: ModelRequest, lessons: Lessons) -> Json:
        capabilities, dialect = self.capabilities, self._dialect_after(lessons)
        prompt = Prompt(self._as_sent(request, lessons), capabilities.model)
        messages = prompt.messages
        for edit in dialect.edits:
            edit(messages)
        # If `extra_body` sets `cache_control`, our breakpoints could conflict with its TTL.
        is_ours_to_mark = is_worth_caching(request) and "cache_control" not in self._settings
        if dialect.needs_cache_breakpoints and is_ours_to_mark:
            add_cache_breakpoints(request, messages)
        body: Json = {"model": capabilities.model, "messages": messages, "stream": True}
        if capabilities.reports_usage and dialect.ask_for_usage:
            body["stream_options"] = {"include_usage": True}
        body |= self._settings
        set_tools(body, prompt.tools)
        withheld_tools.set_choice(body, request, lessons, "none")
        if request.max_generation_tokens is not None:
            field = self._limit_field or lessons.limit_field or dialect.limit_field
            body[field] = request.max_generation_tokens
        if capabilities.structured_output and (form := dialect.response_format(request)):
            body["response_format"] = form
        return body

    def _parser(self, request: ModelRequest, lessons: Lessons) -> ChatParser:
        return _PrefixRecorder(self._as_sent(request, lessons), self.capabilities.model)

    def _learn(self, request: ModelRequest, lessons: Lessons, explanation: str) -> Lessons:
        schema, can_forbid = request.output_schema, self._dialect.can_forbid_tools
        is_about_schema = re.search(r"response_format|schema", explanation)
        if field := limit_field_wanted(explanation):
            return replace(lessons, limit_field=field)
        if refuses_thinking(explanation, self.capabilities.model):
            return replace(lessons, checks_thinking=True)
        if schema and is_about_schema and not (request.tools or is_plain_object(schema)):
            return replace(lessons, objects_only=True)
        return withheld_tools.learn(request, lessons, explanation, can_forbid=can_forbid)

    def _dialect_after(self, lessons: Lessons) -> Dialect:
        dialect = self._dialect
        if lessons.limit_field == "max_tokens":  # On Azure, this shows another maker's model.
            dialect = replace(dialect, schema_beside_tools=False)
        return replace(dialect, objects_only=True) if lessons.objects_only else dialect

    def _as_sent(self, request: ModelRequest, lessons: Lessons) -> ModelRequest:
        """The request as the model sees it, which is what Claude's thinking is tied to."""
        messages = fit_files(request.messages, self.capabilities, (PDF,))
        if lessons.checks_thinking:
            messages = without_unchecked_thinking(messages)
        can_forbid = self._dialect.can_forbid_tools
        tools = withheld_tools.tools_to_send(request, lessons, can_forbid=can_forbid)
        return replace(request, messages=messages, tools=tools)


class _PrefixRecorder(ChatParser):
    """Adds a hash of the prompt to a reply's state, if a router relays Claude's thinking in it."""

    def __init__(self, request: ModelRequest, model: str) -> None:
        super().__init__(request, state_tag(model))
        self._sent, self._model = request, model

    def finish(self) -> Sequence[ReplyPart]:
        *parts, finish = super().finish()
        if isinstance(finish, Finish) and isinstance(state := finish.provider_state, dict):
            details = state.get("fields", {}).get("reasoning_details", ())
            is_claudes = any(str(it.get("format")).startswith("anthropic") for it in details)
            if is_claudes and may_tie_thinking(self._model):
                state["prefix"] = Prompt(self._sent, self._model).prefix.digest()
        return [*parts, finish]
