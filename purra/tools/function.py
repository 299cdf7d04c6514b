"""`@tool`: a tool from a function's signature and docstring."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, get_args

from purra.core.config import Policy
from purra.core.errors import invalid
from purra.tools.base import Reconcile, Tool, invalid_schema, takes_context
from purra.tools.shapes import Field, Keywords

P = ParamSpec("P")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as the function it was made from."""

    def __init__(self, function: Callable[P, R], *, name: str, **options: Any) -> None:
        try:
            self._keywords = Keywords(_fields(function))
        except TypeError as error:
            raise invalid_schema(name, str(error)) from None
        update_wrapper(self, function, updated=())
        description = inspect.getdoc(function) or ""
        schema = self._keywords.schema
        super().__init__(function, name=name, description=description, parameters=schema, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._function(*args, **kwargs)
        return result

    def _binder(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        return self._keywords.bind


def tool(
    _function: None = None,
    /,
    *,
    policy: Policy | None = None,
    name: str | None = None,
    timeout_s: float | None = None,
    idempotent: bool = False,
    reconcile: Reconcile | None = None,
    dedupe: Callable[..., Any] | None = None,
    requires_planning: bool = False,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]:
    """Make a function a tool. `policy` is required; `docs/tools.md` describes each option.

    - "read" has no side effect, so it runs at once and may run again.
    - "write" runs alone, after its claim is committed, and is never repeated blindly.
    - "confirm" is a write that waits for the host's approval.
    """
    if _function is not None or policy is None:
        choices = ", ".join(map(repr, get_args(Policy)))
        raise invalid(f"A tool needs a policy: write @tool(policy=...), with one of {choices}.")

    def decorate(function: Callable[P, R]) -> FunctionTool[P, R]:
        return FunctionTool(
            function,
            name=name or getattr(function, "__name__", repr(function)),
            policy=policy,
            timeout_s=timeout_s,
            idempotent=idempotent,
            reconcile=reconcile,
            dedupe=dedupe,
            requires_planning=requires_planning,
        )

    return decorate


def _fields(function: Callable[..., Any]) -> list[Field]:
    parameters = list(inspect.signature(function).parameters.values())[takes_context(function) :]
    names = getattr(inspect.unwrap(function), "__globals__", {})
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the model can only pass keywords, so it cannot fill `{parameter}`")
    if parameters and parameters[0].name == "self":
        raise TypeError("it is an unbound method. Write tool(policy=...)(instance.method)")
    return [Field.of(parameter, names) for parameter in parameters]
