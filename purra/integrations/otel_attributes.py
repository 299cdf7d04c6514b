"""The attributes that the GenAI conventions give to a model, its usage and its messages."""

import re
from collections.abc import Iterable
from typing import Any

from purra.core.values import jsontext
from purra.core.values.messages import Message
from purra.core.values.model import ModelCapabilities, Usage

# Each provider's domains. The names are the conventions' well-known ones, except "openrouter".
_PROVIDERS = {
    "openai": r"api\.openai\.com",
    "anthropic": r"api\.anthropic\.com",
    "azure.ai.openai": (
        r"(openai|cognitiveservices)\.azure\.(com|us|cn)"
        r"|api\.cognitive\.(microsoft\.(com|us)|azure\.cn)"
    ),
    "azure.ai.inference": r"ai\.azure\.(com|us|cn)",
    "aws.bedrock": r"bedrock[\w-]*\.[\w-]+\.((vpce\.)?amazonaws\.com|api\.aws)",
    "gcp.gemini": r"generativelanguage\.googleapis\.com",
    "gcp.vertex_ai": r"([\w-]+-)?aiplatform\.([\w-]+\.rep\.)?googleapis\.com",
    "ibm.watsonx.ai": r"ml\.cloud\.ibm\.com",
    "cohere": r"cohere\.(com|ai)",
    "deepseek": r"deepseek\.com",
    "groq": r"groq\.com",
    "mistral_ai": r"mistral\.ai",
    "moonshot_ai": r"moonshot\.(ai|cn)",
    "openrouter": r"openrouter\.ai",
    "perplexity": r"perplexity\.ai",
    "x_ai": r"x\.ai",
}


def of_model(model: ModelCapabilities) -> dict[str, Any]:
    return {"gen_ai.request.model": model.model, "gen_ai.provider.name": _provider(model)}


def _provider(model: ModelCapabilities) -> str | None:
    """Many servers speak OpenAI's API or Anthropic's, so the host says whose it is."""
    if model.server is None or model.provider not in ("openai", "anthropic"):
        return model.provider
    host = model.server[0].rstrip(".")
    known = (name for name, at in _PROVIDERS.items() if re.search(rf"(^|\.)({at})$", host))
    return next(known, f"{model.provider}_compatible")


def of_usage(usage: Usage | None) -> dict[str, Any]:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.generation_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def of_input(messages: Iterable[Message]) -> dict[str, Any]:
    return {"gen_ai.input.messages": _json(list(map(_message, messages)))}


def of_output(message: Message, finish_reason: str) -> dict[str, Any]:
    data = _message(message) | {"finish_reason": finish_reason}
    return {"gen_ai.output.messages": _json([data])}


def of_workflow_output(output: object) -> dict[str, Any]:
    return of_output(Message("assistant", _json(output)), "stop")


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        result = {"type": "tool_call_response", "id": message.tool_call_id}
        return {"role": "tool", "parts": [result | {"response": message.text}]}
    parts = [{"type": "text", "content": message.text}] if message.text else []
    for call in message.tool_calls:
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        )
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str:
    return jsontext.encode(value).decode()
