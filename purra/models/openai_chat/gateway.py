"""The gateway to OpenAI's Chat Completions API, and to compatible servers."""

from typing import Unpack, get_args

from purra.core.values.checks import check_choice
from purra.core.values.model import ModelRequest
from purra.models.http.gateway import HttpGateway
from purra.models.http.options import Options
from purra.models.openai_chat.dialects import TokenLimitField, dialect_for
from purra.models.openai_chat.reply import ChatParser
from purra.models.openai_chat.request import Json, encode_messages, encode_tool, state_tag
from purra.models.openai_common.request import OPENAI, set_tools


class OpenAIChat(HttpGateway):
    """A model behind a Chat Completions endpoint. `docs/models.md` describes each option.

    It connects at its first call, and can be shared between agents, tasks and event loops.
    """

    _service = OPENAI

    def __init__(
        self,
        model: str,
        *,
        token_limit_field: TokenLimitField | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self._dialect = dialect_for(self._endpoint.host, model)
        self._limit_field = token_limit_field or self._dialect.limit_field
        check_choice("token_limit_field", self._limit_field, get_args(TokenLimitField))

    def _path(self, base_url: str) -> str:
        return "/chat/completions"

    def _body(self, request: ModelRequest) -> Json:
        capabilities = self.capabilities
        messages = encode_messages(request.messages, state_tag(capabilities.model))
        for edit in self._dialect.edits:
            edit(messages)
        body: Json = {"model": capabilities.model, "messages": messages, "stream": True}
        if capabilities.reports_usage and self._dialect.ask_for_usage:
            body["stream_options"] = {"include_usage": True}
        body |= self._settings
        set_tools(body, [encode_tool(tool) for tool in request.tools])
        if request.max_generation_tokens is not None:
            body[self._limit_field] = request.max_generation_tokens
        if capabilities.structured_output and (form := self._dialect.response_format(request)):
            body["response_format"] = form
        return body

    def _parser(self, request: ModelRequest) -> ChatParser:
        return ChatParser(request, state_tag(self.capabilities.model))
