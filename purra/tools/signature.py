"""Inspecting the parameters of a function, a method, a `partial` or a callable object."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from purra.tools.context import ToolContext


class Field(NamedTuple):
    """A parameter, with its hint resolved. `default` is `Parameter.empty` if it has none."""

    name: str
    hint: Any
    default: Any

    @property
    def has_plain_default(self) -> bool:
        return type(self.default) in (str, int, float, bool, type(None))


class Signature:
    """The parameters that the model may pass. Raises TypeError if the function cannot be a tool.

    `local_names` holds the local names around the function, which its annotations may refer to.
    Only a function that `takes_context` may have a `ToolContext` as its first parameter.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        local_names: Mapping[str, Any],
        *,
        takes_context: bool = True,
    ) -> None:
        try:
            signature = inspect.signature(function)
        except ValueError:
            raise TypeError("its signature cannot be read. Wrap it in a function") from None
        self.result = Parameter(
            "result", Parameter.KEYWORD_ONLY, annotation=signature.return_annotation
        )
        # The model must not override what a `partial` binds, though Python would allow it.
        self.fixed: set[str] = set()
        while isinstance(function, partial):
            self.fixed.update(function.keywords)
            function = function.func
        is_plain = inspect.isroutine(function) or inspect.isclass(function)
        body = function if is_plain else type(function).__call__
        self.doc = inspect.getdoc(function) or ""
        source = inspect.unwrap(function if hasattr(function, "__wrapped__") else body)
        self._local_names = dict(local_names)
        self._names = {**getattr(source, "__globals__", {}), **local_names}
        self.parameters = [
            item for item in signature.parameters.values() if item.name not in self.fixed
        ]
        self.context: Parameter | None = None
        if not takes_context:
            return
        if self.parameters and self._is_context(self.parameters[0]):
            self.context = self.parameters.pop(0)
            self.fixed.add(self.context.name)
        for parameter in self.parameters:
            if parameter.annotation is not parameter.empty and self._is_context(parameter):
                raise TypeError(f"`{parameter.name}` is a ToolContext, so it must come first")

    def hint(self, parameter: Parameter) -> Any:
        """Resolve one annotation only: the others may use names imported under TYPE_CHECKING."""
        if parameter.annotation is parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return get_type_hints(holder, self._names, include_extras=True)["it"]
        except Exception as error:  # an annotation can be any expression
            raise TypeError(f"the type of `{parameter.name}` cannot be found: {error}") from None

    def for_function(self, function: Callable[..., Any]) -> "Signature":
        """The signature of another function, which may use the same local names."""
        return Signature(function, self._local_names, takes_context=False)

    def check(self, keywords: Mapping[str, Any]) -> None:
        """Raise ValueError unless the function can be called with these."""
        named = {item.name for item in self.parameters if takes_keyword(item)}
        takes_any = any(item.kind is item.VAR_KEYWORD for item in self.parameters)
        for name in keywords:
            if name in self.fixed or not (takes_any or name in named):
                raise ValueError(f"Object contains unknown field `{name}`")
        for item in self.parameters:
            if item.name in named and item.default is item.empty and item.name not in keywords:
                raise ValueError(f"Object missing required field `{item.name}`")

    def _is_context(self, parameter: Parameter) -> bool:
        if parameter.annotation is parameter.empty:
            return parameter.name == "ctx"
        try:
            return _names_context(self.hint(parameter))
        except TypeError:  # it, or the type of its deps, is imported only under TYPE_CHECKING
            return (
                re.match(r"""['"]?(\w+\.)*ToolContext\b""", str(parameter.annotation)) is not None
            )


def takes_keyword(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def _names_context(hint: Any) -> bool:
    origin = get_origin(hint) or hint
    if any(origin is wrapper for wrapper in (Annotated, Union, UnionType)):
        return any(map(_names_context, get_args(hint)))
    if hasattr(origin, "__value__"):  # a `type` statement
        return _names_context(origin.__value__)
    return origin is ToolContext
