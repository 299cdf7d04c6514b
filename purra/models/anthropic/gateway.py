"""The gateway to Anthropic's Messages API, and to compatible servers."""

import os
import re
from dataclasses import replace
from typing import Any, Unpack

from purra.core.values.checks import check_count
from purra.core.values.errors import invalid
from purra.core.values.model import ModelRequest
from purra.models.anthropic.content import DOCUMENT_TYPES
from purra.models.anthropic.reply import MessagesParser
from purra.models.anthropic.request import Prompt, shows_claude
from purra.models.anthropic.schema import output_schema
from purra.models.common import withheld_tools
from purra.models.common.claude import (
    is_worth_caching,
    refuses_thinking,
    without_unchecked_thinking,
)
from purra.models.common.files import fit_files
from purra.models.common.schemas import with_schema
from purra.models.http.endpoint import is_in_domain
from purra.models.http.gateway import HttpGateway, Service
from purra.models.http.lessons import Lessons
from purra.models.http.options import Options

_VERSION = "2023-06-01"
_MIN_THINKING_TOKENS = 1024
_MIN_ANSWER_TOKENS = 1024
_CLAUDE_NAME = re.compile(r"claude|^(anthropic/)?(opus|sonnet|haiku)\b", re.IGNORECASE)
_CLAUDE_DOMAINS = ("api.anthropic.com", "services.ai.azure.com")


class Anthropic(HttpGateway):
    """A gateway to Anthropic's Messages API, for Claude and for compatible servers.

    It takes the options of `HttpGateway`, and reads ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL.
    `max_generation_tokens` defaults to 32,000. `prompt_caching` marks the instructions and recent
    messages for the provider's cache.
    """

    # The API has no default for the limit. Every model since Claude 4 allows this many.
    _service = Service("Anthropic", "api.anthropic.com", default_limit=32_000)

    def __init__(
        self, model: str, *, prompt_caching: bool = True, **options: Unpack[Options]
    ) -> None:
        super().__init__(model, **options)
        if not isinstance(prompt_caching, bool):
            raise invalid(f"prompt_caching must be True or False, not {prompt_caching!r:.80}.")
        # If `extra_body` sets `cache_control`, our breakpoints could conflict with its TTL.
        self._adds_cache_breakpoints = prompt_caching and "cache_control" not in self._settings
        is_claudes_host = any(is_in_domain(self._endpoint.host, it) for it in _CLAUDE_DOMAINS)
        self._is_claude = is_claudes_host or _CLAUDE_NAME.search(model) is not None

    def _path(self, base_url: str) -> str:
        # Anthropic's own clients take a URL without /v1, and other servers show theirs with it.
        has_version = re.match(r"[^?#]*/v1/*([?#]|$)", str(base_url).strip())
        return "/messages" if has_version else "/v1/messages"

    def _key_header(self, key: str) -> dict[str, str]:
        return {"x-api-key": key}

    def _add_provider_headers(self, api_key: str | None) -> None:
        endpoint = self._endpoint
        endpoint.headers["anthropic-version"] = _VERSION
        has_key = self._add_fixed_key(api_key) or "authorization" in endpoint.headers
        token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        if token and api_key is None and not has_key:
            endpoint.add_headers("ANTHROPIC_AUTH_TOKEN", {"authorization": f"Bearer {token}"})

    def _merge_settings(self, sampling: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
        if "system" in extras:
            raise invalid("extra_body cannot set system. Give the agent instructions instead.")
        for name in ("thinking", "output_config"):
            if not isinstance(extras.get(name, {}), dict):
                raise invalid(f"{name} in extra_body must be a mapping.")
        if extras.get("thinking", {}).get("type") == "enabled":
            budget = extras["thinking"].get("budget_tokens")
            check_count("budget_tokens in extra_body", budget, least=_MIN_THINKING_TOKENS)
        if effort := sampling.pop("reasoning_effort", None):
            extras["output_config"] = {"effort": effort} | extras.get("output_config", {})
        return sampling | extras

    def _body(self, request: ModelRequest, lessons: Lessons) -> dict[str, Any]:
        capabilities = self.capabilities
        prompt = Prompt(self._as_sent(request, lessons), capabilities.model)
        if self._adds_cache_breakpoints and is_worth_caching(request):
            prompt.add_cache_breakpoints(request)
        limit = request.max_generation_tokens
        body: dict[str, Any] = {
            "model": capabilities.model,
            "max_tokens": capabilities.max_generation_tokens if limit is None else limit,
            "messages": prompt.messages,
            "stream": True,
            **self._settings,
        }
        if prompt.system:
            body["system"] = prompt.system
        if prompt.tools:
            body["tools"] = prompt.tools
        withheld_tools.set_choice(body, request, lessons, {"type": "none"})
        wanted = request.output_schema if capabilities.structured_output else None
        if wanted is not None and (schema := output_schema(wanted)):
            output_format = {"type": "json_schema", "schema": schema}
            body["output_config"] = body.get("output_config", {}) | {"format": output_format}
        _fit_thinking(body, prompt, capabilities.max_generation_tokens or body["max_tokens"])
        return body

    def _parser(self, request: ModelRequest, lessons: Lessons) -> MessagesParser:
        return MessagesParser(self._as_sent(request, lessons), self.capabilities.model)

    def _learn(self, request: ModelRequest, lessons: Lessons, explanation: str) -> Lessons:
        if refuses_thinking(explanation, self.capabilities.model):
            return replace(lessons, checks_thinking=True)
        can_forbid = self._can_forbid(request)
        return withheld_tools.learn(request, lessons, explanation, can_forbid=can_forbid)

    def _as_sent(self, request: ModelRequest, lessons: Lessons) -> ModelRequest:
        """The request as the model sees it, which is what its thinking is tied to."""
        messages = fit_files(request.messages, self.capabilities, DOCUMENT_TYPES)
        if lessons.checks_thinking:
            messages = without_unchecked_thinking(messages)
        schema = request.output_schema if self.capabilities.structured_output else None
        if schema is not None and output_schema(schema) is None:
            messages = with_schema(messages, schema)
        tools = withheld_tools.tools_to_send(request, lessons, can_forbid=self._can_forbid(request))
        return replace(request, messages=messages, tools=tools)

    def _can_forbid(self, request: ModelRequest) -> bool:
        """Claude honours a `tool_choice` of none. Under an alias, its replies show what it is."""
        if self._is_claude or not request.withheld_tools:
            return self._is_claude
        return shows_claude(request.messages, self.capabilities.model)


def _fit_thinking(body: dict[str, Any], prompt: Prompt, model_limit: int) -> None:
    """Lower the thinking budget to fit the call's limit, or turn thinking off.

    The limit shrinks from call to call, and each new budget loses the cached messages. So the
    budget is halved when it no longer fits, and then stays the same for many calls.

    The API also refuses thinking in the middle of a turn that began without it.
    """
    thinking = body.get("thinking", {})
    if thinking.get("type") != "enabled":
        return
    room = body["max_tokens"] - _MIN_ANSWER_TOKENS
    if room < _MIN_THINKING_TOKENS or prompt.began_without_thinking():
        del body["thinking"]
        return
    budget = min(thinking["budget_tokens"], model_limit - _MIN_ANSWER_TOKENS)
    while budget > room:
        budget //= 2
    body["thinking"] = thinking | {"budget_tokens": max(budget, _MIN_THINKING_TOKENS)}
