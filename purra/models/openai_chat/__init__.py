"""The gateway to OpenAI's Chat Completions API, and to the servers that imitate it."""

from purra.models.openai_chat.gateway import OpenAIChat

__all__ = ["OpenAIChat"]
