"""The gateway to OpenAI's Chat Completions API, and to compatible servers."""

from purra.models.openai_chat.gateway import OpenAIChat

__all__ = ["OpenAIChat"]
