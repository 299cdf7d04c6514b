"""Tools: what an agent can do."""

from purra.tools.asking import ask_user
from purra.tools.retriever import Document, Retriever, RetrieverTool

__all__ = ["Document", "Retriever", "RetrieverTool", "ask_user"]
