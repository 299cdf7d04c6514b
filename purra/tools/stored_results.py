"""Turns a stored result back into a value of its type, for an `undo` or for a workflow."""

from collections import abc
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from operator import or_
from types import GenericAlias, NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from purra.core.values import jsontext
from purra.core.values.later import Later, Sleep
from purra.core.values.messages import Content, File, Image
from purra.core.values.tool_results import readings
from purra.tools.shapes import Shape

_STREAMS = abc.Iterator, abc.Generator, abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator


class ResultType:
    """The types that a result may be given in, of which the first that fits is used."""

    def __init__(self, hints: Iterable[Any]) -> None:
        self.members = [_members(hint) for hint in hints]
        self._shapes = list(_shapes(self.members))

    @property
    def schema(self) -> dict[str, Any] | None:
        """None if it takes any result."""
        return self._shapes[0].schema if self._shapes and not self._is_none else None

    @property
    def _is_none(self) -> bool:
        return self.members == [[NoneType]]

    def load(self, content: Content, *, is_from_a_workflow: bool) -> object:
        """Raises ValueError if no type fits.

        A workflow's Run stores in quotes any string that would otherwise read as JSON.
        """
        if self._is_none and is_from_a_workflow:
            return None  # whatever the host wrote when it reconciled a write
        if not isinstance(content, str):
            if len(content) > 1 or not any(Image in it or File in it for it in self.members):
                return list(content)
            if not isinstance(part := content[0], str):
                return part
            content = part  # a note that the image or file was left out
        found = readings(content)
        if not self._shapes:
            return found[0] if is_from_a_workflow or isinstance(found[0], dict | list) else content
        if is_from_a_workflow and isinstance(unquoted := found[0], str):
            # The host may give any result as JSON text, as it does on the command line.
            found, content = readings(unquoted)[::-1], unquoted
        problem = None
        for shape in self._shapes:
            for data in found:
                try:
                    value = _load(shape, data)
                except Exception as error:  # a type's own validator can raise anything
                    problem = problem or error
                    continue
                # Had the tool returned that string, it would have been stored without quotes.
                if data is content or not isinstance(value, str):
                    return value
        raise ValueError(f"{problem!s:.500}")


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


def _load(shape: Shape, data: object) -> object:
    """A pydantic model is stored under its fields' names, but by default reads only aliases."""
    if shape.uses_pydantic:
        import pydantic

        with suppress(TypeError, pydantic.PydanticUserError):  # `by_name` is new in 2.11
            adapter = pydantic.TypeAdapter[object](shape.hint)
            return adapter.validate_json(jsontext.encode(data), by_name=True)
    return shape.load(data)
