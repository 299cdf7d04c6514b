"""The gateway to Anthropic's Messages API, and to the servers that imitate it."""

from purra.models.anthropic.gateway import Anthropic

__all__ = ["Anthropic"]
