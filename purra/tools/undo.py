"""A tool's `undo`, as a tool of its own, with the stored result turned back into its type."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from types import NoneType
from typing import Any

from purra.core.values import prompts
from purra.core.values.errors import ToolError
from purra.core.values.messages import Content
from purra.core.values.tool_results import was_cut
from purra.tools.base import Tool
from purra.tools.context import ToolContext
from purra.tools.stored_results import ResultType


class UndoTool(Tool):
    """Undoes one call of `tool`, whose stored result is `content`.

    It has only what a performer uses. The tool's `reconcile` is about the write, and not its undo.
    """

    def __init__(self, tool: Tool, content: Content, *, is_from_a_workflow: bool) -> None:
        assert tool._undo_function is not None
        self._tool, self._content, self._function = tool, content, tool._undo_function
        self._is_from_a_workflow = is_from_a_workflow
        self.name, self.policy, self._bind = tool.name, tool.policy, tool._bind
        self._timeout_s, self._idempotent, self._reconcile = tool._timeout_s, tool._idempotent, None
        self._is_plain = not inspect.iscoroutinefunction(tool._undo_function)

    async def _invoke(
        self,
        context: ToolContext[Any],
        keywords: dict[str, Any],
        call: Callable[[Callable[[], Any]], Awaitable[object]],
    ) -> object:
        keywords = self._defaults() | keywords
        # A TypeError from the call itself would leave the undo uncertain, though it never began.
        if problem := self._tool._why_undo_refuses(keywords):
            raise ToolError(f"Its undo cannot be called: {problem}.")
        return await call(partial(self._function, context, self._result(), **keywords))

    def _defaults(self) -> dict[str, Any]:
        """With a schema that was written by hand, only the write's function fills these in."""
        shown = self._tool.parameters.get("properties", ())
        optional = (it for it in self._tool._signature.parameters if it.default is not it.empty)
        return {it.name: it.default for it in optional if it.name in shown}

    def _result(self) -> object:
        """In the tool's return type, or failing that, in the type that its `undo` asks for."""
        content, result_type = self._content, ResultType(self._tool._result_hints())
        if content == prompts.RESULT_WITHHELD or was_cut(content):
            if result_type.members and NoneType in result_type.members[-1]:
                return None
            raise ToolError(
                "The write's result was withheld, or cut at tool_result_bytes. If the undo can do "
                "without it, add `| None` to the annotation of its result."
            )
        try:
            return result_type.load(content, is_from_a_workflow=self._is_from_a_workflow)
        except ValueError:
            raise ToolError(
                "The write's stored result does not fit the tool's return type. To be given it as "
                "text, add `| str` to the annotation of the undo's result."
            ) from None
