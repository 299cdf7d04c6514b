"""Adapts a Chat Completions request to the quirks of each known server."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Literal

from purra.core.values.model import ModelRequest
from purra.models.http.endpoint import is_in_domain

TokenLimitField = Literal["max_tokens", "max_completion_tokens"]
_Messages = list[dict[str, Any]]

# These rules live in the model's tokenizer and chat template, so they follow it to any server.
_MISTRAL_MODEL = re.compile(r"(mis|mix|codes|devs|magis|minis|pix|vox)tral", re.IGNORECASE)
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """One server's quirks. The defaults are the safe choices for an unknown server."""

    # A server may silently ignore `max_completion_tokens`, and then has no limit. One that does not
    # accept `max_tokens` returns an error.
    limit_field: TokenLimitField = "max_tokens"
    ask_for_usage: bool = True
    # llama.cpp and vLLM constrain the whole reply to the schema, so no tool could be called.
    # Gemini refuses a schema together with tools.
    schema_beside_tools: bool = False
    objects_only: bool = False
    json_mode_only: bool = False
    # Each changes the request's messages in place.
    edits: Sequence[Callable[[_Messages], None]] = ()

    def response_format(self, request: ModelRequest) -> dict[str, object] | None:
        """The strictest format that the server supports. The engine checks the answer anyway."""
        schema = request.output_schema
        if schema is None or (request.tools and not self.schema_beside_tools):
            return None
        if self.objects_only and schema.get("type") != "object":
            return None
        if self.json_mode_only:  # JSON mode is refused unless the prompt contains "json".
            mentions_json = any("json" in message.text.lower() for message in request.messages)
            return {"type": "json_object"} if mentions_json else None
        # Not strict, which takes only a subset of JSON Schema.
        return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


def _shorten_ids(messages: _Messages) -> None:
    """Mistral takes nine letters or digits. A hash keeps them the same from turn to turn."""

    def short(call_id: str) -> str:
        if _MISTRAL_ID.fullmatch(call_id):
            return call_id
        return sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:9]

    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = short(call["id"])
        if message.get("tool_call_id") is not None:
            message["tool_call_id"] = short(message["tool_call_id"])


def _insert_reply_after_results(messages: _Messages) -> None:
    """Mistral refuses a user message straight after a tool's."""
    for at in range(len(messages) - 1, 0, -1):
        if (messages[at - 1]["role"], messages[at]["role"]) == ("tool", "user"):
            messages.insert(at, {"role": "assistant", "content": "I have the results."})


def _fill_reasoning(messages: _Messages) -> None:
    """DeepSeek wants the field on every assistant message, even one that it did not write."""
    for message in messages:
        if message["role"] == "assistant":
            message.setdefault("reasoning_content", "")


def _mark_unsigned_calls(messages: _Messages) -> None:
    """Gemini wants a turn's first call signed, and has a placeholder for another model's calls."""
    for message in messages:
        calls = message.get("tool_calls")
        if calls and not any("extra_content" in call for call in calls):
            placeholder = {"thought_signature": "skip_thought_signature_validator"}
            calls[0]["extra_content"] = {"google": placeholder}


def _add_cache_breakpoints(messages: _Messages) -> None:
    """Claude caches up to a breakpoint: add one for what Runs share, and one for this Run."""
    for message in messages[:1] + messages[1:][-1:]:
        if content := message["content"]:
            if isinstance(content, str):
                content = [{"type": "text", "text": content}]
            if texts := [part for part in content if part["type"] == "text"]:
                texts[-1]["cache_control"] = {"type": "ephemeral"}
                message["content"] = content


_OPENAI = Dialect(limit_field="max_completion_tokens", schema_beside_tools=True, objects_only=True)
_MISTRAL_EDITS = (_shorten_ids, _insert_reply_after_results)
_OPENROUTER = Dialect()
_BY_DOMAIN = {
    "api.openai.com": _OPENAI,
    "openai.azure.com": _OPENAI,
    "cognitiveservices.azure.com": _OPENAI,
    # It always sends usage, and refuses fields that it does not know.
    "mistral.ai": Dialect(ask_for_usage=False, edits=_MISTRAL_EDITS),
    "api.deepseek.com": Dialect(objects_only=True, json_mode_only=True, edits=(_fill_reasoning,)),
    "generativelanguage.googleapis.com": Dialect(edits=(_mark_unsigned_calls,)),
    "openrouter.ai": _OPENROUTER,
}


def dialect_for(host: str, model: str) -> Dialect:
    known = (found for domain, found in _BY_DOMAIN.items() if is_in_domain(host, domain))
    dialect = next(known, Dialect())
    if dialect is _OPENROUTER and "anthropic/" in model:
        return replace(dialect, edits=(_add_cache_breakpoints,))
    if _MISTRAL_MODEL.search(model):
        return replace(dialect, edits=_MISTRAL_EDITS)
    return dialect
