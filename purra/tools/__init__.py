"""Ready-made tools: asking the user, searching documents, and MCP servers."""

from typing import TYPE_CHECKING

from purra.process.lazy import on_first_use
from purra.tools.asking import ask_user
from purra.tools.retriever import Document, Retriever, RetrieverTool

__all__ = ["Document", "Retriever", "RetrieverTool", "ask_user"]

# Left out of `__all__`, so that a star import needs no extra.
if TYPE_CHECKING:
    from purra.tools.mcp import McpTools as McpTools
else:
    __getattr__ = on_first_use(__name__, {"McpTools": "mcp"})
