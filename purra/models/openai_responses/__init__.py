"""The gateway to OpenAI's Responses API, and to the servers that imitate it."""

from purra.models.openai_responses.gateway import OpenAIResponses

__all__ = ["OpenAIResponses"]
