"""The gateway to Anthropic's Messages API, and to compatible servers."""

import os
import re
from typing import Any, Unpack

from purra.core.values.checks import check_count
from purra.core.values.errors import invalid
from purra.core.values.model import ModelRequest
from purra.models.anthropic.reply import MessagesParser
from purra.models.anthropic.request import Prompt
from purra.models.anthropic.schema import output_schema
from purra.models.http.gateway import HttpGateway, Service
from purra.models.http.options import Options

_VERSION = "2023-06-01"
_MIN_THINKING_TOKENS = 1024
_MIN_ANSWER_TOKENS = 1024


class Anthropic(HttpGateway):
    """A model behind a Messages endpoint. `docs/models.md` describes each option.

    It connects at its first call, and can be shared between agents, tasks and event loops.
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

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        capabilities = self.capabilities
        prompt = Prompt(request, capabilities.model)
        # Writing to the cache costs extra, and only a work call's prompt is sent again.
        if self._adds_cache_breakpoints and request.purpose == "work":
            prompt.add_cache_breakpoints()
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
        else:
            body.pop("tool_choice", None)
        wanted = request.output_schema if capabilities.structured_output else None
        if wanted is not None and (schema := output_schema(wanted)):
            output_format = {"type": "json_schema", "schema": schema}
            body["output_config"] = body.get("output_config", {}) | {"format": output_format}
        _fit_thinking(body, prompt)
        return body

    def _parser(self, request: ModelRequest) -> MessagesParser:
        return MessagesParser(request, self.capabilities.model)


def _fit_thinking(body: dict[str, Any], prompt: Prompt) -> None:
    """Lower the thinking budget to fit the call's limit, or turn thinking off.

    The API also refuses thinking in the middle of a turn that began without it.
    """
    thinking = body.get("thinking", {})
    if thinking.get("type") != "enabled":
        return
    budget = min(thinking["budget_tokens"], body["max_tokens"] - _MIN_ANSWER_TOKENS)
    if budget < _MIN_THINKING_TOKENS or prompt.began_without_thinking():
        del body["thinking"]
    else:
        body["thinking"] = thinking | {"budget_tokens": budget}
