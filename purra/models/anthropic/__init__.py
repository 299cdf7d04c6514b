"""The gateway to Anthropic's Messages API, and to compatible servers."""

from purra.models.anthropic.gateway import Anthropic

__all__ = ["Anthropic"]
