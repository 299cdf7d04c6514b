"""A tool's `undo`, as a tool of its own, with the stored result turned back into its type."""

import inspect
from collections import abc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from types import GenericAlias, NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from purra.core.values import jsontext, prompts
from purra.core.values.errors import ToolError
from purra.core.values.later import Later, Sleep
from purra.core.values.messages import Content, File, Image
from purra.core.values.tool_results import was_cut
from purra.tools.base import Tool
from purra.tools.context import ToolContext
from purra.tools.shapes import Shape

_STREAMS = abc.Iterator, abc.Generator, abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator


class UndoTool(Tool):
    """Undoes one call of `tool`, whose stored result is `content`.

    It has only what a performer uses. The tool's `reconcile` is about the write, and not its undo.
    """

    def __init__(self, tool: Tool, content: Content) -> None:
        assert tool._undo_function is not None
        self._tool, self._content, self._function = tool, content, tool._undo_function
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
        content, types = self._content, [_members(it) for it in self._tool._result_hints()]
        if content == prompts.RESULT_WITHHELD or was_cut(content):
            if types and NoneType in types[-1]:
                return None
            raise ToolError(
                "The write's result was withheld, or cut at tool_result_bytes. If the undo can do "
                "without it, add `| None` to the annotation of its result."
            )
        if not isinstance(content, str):
            if len(content) > 1 or not any(Image in it or File in it for it in types):
                return list(content)
            if not isinstance(part := content[0], str):
                return part
            content = part  # a note that the image or file was left out
        shapes, readings = list(_shapes(types)), _readings(content)
        for shape in shapes:
            for data in readings:
                with suppress(Exception):  # a type's own validator can raise anything
                    value = _load(shape, data)
                    # Had the tool returned that string, it would have been stored without quotes.
                    if data is content or not isinstance(value, str):
                        return value
        if not shapes:
            return readings[0] if isinstance(readings[0], dict | list) else content
        raise ToolError(
            "The write's stored result does not fit the tool's return type. To be given it as "
            "text, add `| str` to the annotation of the undo's result."
        )


def _members(hint: Any) -> list[Any]:
    """The types that a stored result may have. `Later` and `Sleep` are never the result itself."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return [
        GenericAlias(list, get_args(it)[:1] or Any) if (get_origin(it) or it) in _STREAMS else it
        for it in members
        if it not in (Later, Sleep)
    ]


def _shapes(types: list[list[Any]]) -> Iterator[Shape]:
    """Some types have no JSON form."""
    for members in types:
        with suppress(TypeError):
            shape = Shape(reduce(or_, members), "it")
            if shape.schema:
                yield shape


def _readings(text: str) -> list[object]:
    """What a tool may have returned. A string is stored as it is, and anything else as JSON."""
    try:
        return [jsontext.decode(text), text]
    except (ValueError, RecursionError):
        return [text]


def _load(shape: Shape, data: object) -> object:
    """A pydantic model is stored under its fields' names, but by default reads only aliases."""
    if shape.uses_pydantic:
        import pydantic

        with suppress(TypeError, pydantic.PydanticUserError):  # `by_name` is new in 2.11
            adapter = pydantic.TypeAdapter[object](shape.hint)
            return adapter.validate_json(jsontext.encode(data), by_name=True)
    return shape.load(data)
