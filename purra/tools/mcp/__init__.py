"""Tools that an MCP server provides."""

from purra.process.extras import extra

with extra("mcp"):
    from purra.tools.mcp.toolset import McpTools

__all__ = ["McpTools"]
