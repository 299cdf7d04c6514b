"""The gateway to Anthropic's Messages API, and to the servers that imitate it."""

import os
import re
from collections.abc import Mapping
from typing import Any

from purra.core.checks import check_count
from purra.core.errors import ModelError, invalid
from purra.core.model import ModelCapabilities, ModelRequest
from purra.models.anthropic_reply import MessagesReply
from purra.models.anthropic_request import Prompt
from purra.models.anthropic_schema import output_schema
from purra.models.endpoint import Endpoint
from purra.models.http_gateway import HttpGateway
from purra.models.openai_chat import _check_capabilities, _extras, _sampling

_HOST = "api.anthropic.com"
_VERSION = "2023-06-01"
# The API has no default for the limit. Every model since Claude 4 allows this many.
_DEFAULT_LIMIT = 32_000
_LEAST_THINKING = 1024
_ROOM_TO_ANSWER = 1024


class Anthropic(HttpGateway):
    """A model behind a Messages endpoint. `docs/models.md` describes each option.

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
        prompt_caching: bool = True,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, object] | None = None,
        connect_timeout_s: float = 10.0,
        idle_timeout_s: float = 600.0,
    ) -> None:
        if max_generation_tokens is None:
            max_generation_tokens = _DEFAULT_LIMIT
        capabilities = ModelCapabilities(
            model,
            context_window=context_window,
            max_generation_tokens=max_generation_tokens,
            tools=tools,
            reports_usage=reports_usage,
            structured_output=structured_output,
            images=images,
            provider="anthropic",
        )
        _check_capabilities(capabilities)
        if not isinstance(prompt_caching, bool):
            raise invalid(f"prompt_caching must be True or False, not {prompt_caching!r:.80}.")
        if base_url is None:
            base_url = os.environ.get("ANTHROPIC_BASE_URL") or f"https://{_HOST}"
        # Anthropic's own clients take a URL without /v1, and other servers show theirs with it.
        has_version = re.match(r"[^?#]*/v1/*([?#]|$)", str(base_url).strip())
        endpoint = Endpoint(
            base_url,
            "/messages" if has_version else "/v1/messages",
            connect_timeout_s=connect_timeout_s,
            idle_timeout_s=idle_timeout_s,
        )
        endpoint.headers["anthropic-version"] = _VERSION
        _authorize(endpoint, api_key)
        endpoint.add_headers("extra_headers", extra_headers or {})
        super().__init__(capabilities, endpoint)
        sampling = _sampling(temperature, reasoning_effort)
        self._settings = _settings(sampling, _extras(extra_body or {}))
        # With the host's own `cache_control`, our marks could clash with its lifetime.
        self._marks_cache = prompt_caching and "cache_control" not in self._settings

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        endpoint, capabilities = self._endpoint, self.capabilities
        if endpoint.host == _HOST and not endpoint.headers.keys() & {"x-api-key", "authorization"}:
            raise ModelError(
                "authentication_failed",
                "Anthropic needs an API key. Set ANTHROPIC_API_KEY or pass api_key; for another "
                "server, set ANTHROPIC_BASE_URL or pass base_url.",
            )
        prompt = Prompt(request, capabilities.model)
        # Writing to the cache costs extra, and only work calls are followed by their like.
        if self._marks_cache and request.purpose == "work":
            prompt.mark_for_caching()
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
        asked = request.output_schema if capabilities.structured_output else None
        if asked is not None and (schema := output_schema(asked)):
            shape = {"type": "json_schema", "schema": schema}
            body["output_config"] = body.get("output_config", {}) | {"format": shape}
        _fit_thinking(body, prompt)
        return body

    def _reply(self, request: ModelRequest) -> MessagesReply:
        return MessagesReply(request, self.capabilities.model)


def _authorize(endpoint: Endpoint, api_key: str | None) -> None:
    option = "api_key"
    if api_key is None:
        option, api_key = "ANTHROPIC_API_KEY", os.environ.get("ANTHROPIC_API_KEY", "")
        token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        if token and not api_key.strip() and "authorization" not in endpoint.headers:
            endpoint.add_headers("ANTHROPIC_AUTH_TOKEN", {"authorization": f"Bearer {token}"})
    if not isinstance(api_key, str):
        raise invalid(f"api_key must be a string, not {type(api_key).__name__}.")
    if api_key.strip():
        endpoint.add_headers(option, {"x-api-key": api_key})


def _settings(sampling: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    if "system" in extras:
        raise invalid("extra_body cannot set system. Give the agent instructions instead.")
    for name in ("thinking", "output_config"):
        if not isinstance(extras.get(name, {}), dict):
            raise invalid(f"{name} in extra_body must be a mapping.")
    if extras.get("thinking", {}).get("type") == "enabled":
        budget = extras["thinking"].get("budget_tokens")
        check_count("budget_tokens in extra_body", budget, least=_LEAST_THINKING)
    if effort := sampling.pop("reasoning_effort", None):
        extras["output_config"] = {"effort": effort} | extras.get("output_config", {})
    return sampling | extras


def _fit_thinking(body: dict[str, Any], prompt: Prompt) -> None:
    """A thinking budget must be under the call's limit, and cannot start in the midst of a turn."""
    thinking = body.get("thinking", {})
    if thinking.get("type") != "enabled":
        return
    budget = min(thinking["budget_tokens"], body["max_tokens"] - _ROOM_TO_ANSWER)
    if budget < _LEAST_THINKING or prompt.began_without_thinking():
        del body["thinking"]
    else:
        body["thinking"] = thinking | {"budget_tokens": budget}
