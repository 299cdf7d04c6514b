"""A tool's `undo`, as a tool of its own, with the stored result turned back into its type."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from types import UnionType
from typing import Any, Union, get_args, get_origin

from purra.core.values import jsontext
from purra.core.values.errors import ToolError
from purra.core.values.later import Later, Sleep
from purra.core.values.messages import Content
from purra.tools.base import Tool
from purra.tools.context import ToolContext
from purra.tools.shapes import Shape


class UndoTool(Tool):
    """Undoes one call of `tool`, whose stored result is `content`.

    It has only what a performer uses. The tool's `reconcile` is about the write, and not its undo.
    """

    def __init__(self, tool: Tool, content: Content) -> None:
        assert tool._undo is not None
        self._tool, self._content, self._function = tool, content, tool._undo
        self.name, self.policy, self._bind = tool.name, tool.policy, tool._bind
        self._timeout_s, self._idempotent, self._reconcile = tool._timeout_s, tool._idempotent, None
        self._is_plain = not inspect.iscoroutinefunction(tool._undo)

    async def _invoke(
        self,
        context: ToolContext[Any],
        keywords: dict[str, Any],
        call: Callable[[Callable[[], Any]], Awaitable[object]],
    ) -> object:
        # A TypeError from the call itself would leave the undo uncertain, though it never began.
        if problem := self._tool._why_undo_refuses(keywords):
            raise ToolError(f"Its undo cannot be called: {problem}.")
        return await call(partial(self._function, context, self._result(), **keywords))

    def _result(self) -> object:
        """In the tool's return type, or failing that, in the type that its `undo` asks for."""
        content, hints = self._content, self._tool._result_hints()
        if not isinstance(content, str):
            is_one_part = len(content) == 1 and type(content[0]) in hints
            return content[0] if is_one_part else list(content)
        shapes = list(_shapes(hints))
        for shape in shapes:
            for data in _readings(content):
                with suppress(Exception):  # a type's own validator can raise anything
                    return shape.load(data)
        if not shapes:
            return next((it for it in _readings(content) if isinstance(it, dict | list)), content)
        raise ToolError(
            "The write's stored result does not fit the tool's return type. To be given it as "
            "text, add `| str` to the annotation of the undo's result."
        )


def _shapes(hints: list[Any]) -> Iterator[Shape]:
    """`Later` and `Sleep` are never the result itself, and some types have no JSON form."""
    for hint in hints:
        members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        with suppress(TypeError):
            shape = Shape(reduce(or_, (it for it in members if it not in (Later, Sleep))), "it")
            if shape.schema:
                yield shape


def _readings(text: str) -> list[object]:
    """What a tool may have returned. A string is stored as it is, and anything else as JSON."""
    try:
        data = jsontext.decode(text)
    except (ValueError, RecursionError):
        return [text]
    return [text, data] if isinstance(data, str) else [data, text]
