"""The gateway to OpenAI's Responses API, and to compatible servers."""

from purra.models.openai_responses.gateway import OpenAIResponses

__all__ = ["OpenAIResponses"]
