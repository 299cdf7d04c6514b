"""`@tool`: a tool from a function's signature and docstring."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, update_wrapper
from types import FrameType
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_args

from msgspec import structs

from purra.core.values.config import Policy, ToolEntry
from purra.core.values.errors import invalid
from purra.process import workflow_code
from purra.tools.base import Reconcile, Review, Tool, invalid_schema, not_a_keyword, read_signature
from purra.tools.shapes import Keywords
from purra.tools.signature import Field, Signature, takes_keyword

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class FunctionTool(Tool, Generic[P, R_co]):
    """A tool that can still be called as the function it was made from."""

    _is_typed: Literal[True] = True  # type: ignore[assignment]

    def __init__(
        self,
        function: Callable[P, R_co],
        *,
        name: str,
        local_names: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._signature = read_signature(name, function, local_names or {})
        try:
            self._keywords = Keywords(_fields(name, self._signature))
        except TypeError as error:
            raise invalid_schema(name, str(error)) from None
        update_wrapper(self, function, updated=())
        description, schema = self._signature.doc, self._keywords.schema
        super().__init__(function, name=name, description=description, parameters=schema, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        if self.policy != "read":
            workflow_code.refuse(f"call the write {self.name}", "flow.call")
        result: R_co = self._function(*args, **kwargs)
        return result

    def _shows_default(self, name: str) -> bool:
        return "default" in self.parameters["properties"][name]

    def _former_entry(self) -> ToolEntry:
        return structs.replace(self._entry(), parameters=self._keywords.former_schema)

    def _accept(
        self, arguments: dict[str, Any], depth: int
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._keywords.is_strict:
            with suppress(ValueError):
                return arguments, self._bind(arguments)
        return super()._accept(arguments, depth)

    def _convert(self, arguments: dict[str, Any], depth: int) -> dict[str, Any]:
        return self._keywords.convert(arguments, depth)

    def _read(self, name: str, function: Callable[..., Any]) -> Signature:
        return self._signature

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
    review: Review | None = None,
    undo: Callable[..., Any] | None = None,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]:
    """Turn a plain or async function into a `Tool`, which can still be called as a function.

    The model sees the function's name, its docstring, and a JSON Schema made from its signature. A
    type that has no schema raises `invalid_schema`. See `docs/tools.md`.

    - `policy` is required. It is "read", "write" or "confirm": see `Policy`.
    - `timeout_s` limits each attempt.
    - `idempotent=True` says that a write is safe to repeat with the same `ctx.idempotency_key`, so
      it is retried if its outcome is unknown.
    - `reconcile(ctx, **arguments)` checks whether an interrupted write took effect. It returns
      `Happened(result)`, `NotHappened()`, or None if it cannot tell.
    - `dedupe(**arguments)` returns a key, such as an order id. A later call in the Run with the
      same key gets the first call's result, and does not run.
    - `requires_planning=True` lets the tool run only as part of a plan.
    - `review(ctx, **arguments)` returns `Allow`, `Ask` or `Deny` for each call, or None to follow
      the policy.
    - `undo(ctx, result, **arguments)` rolls a write back, for `Agent.undo` and `Flow.undo`.
    """
    if _function is not None or policy is None:
        choices = ", ".join(map(repr, get_args(Policy)))
        raise invalid(f"A tool needs a policy: write @tool(policy=...), with one of {choices}.")

    def decorate(function: Callable[P, R]) -> FunctionTool[P, R]:
        return FunctionTool(
            function,
            name=_name_of(function) if name is None else name,
            local_names=local_names_of(function, sys._getframe(1)),
            policy=policy,
            timeout_s=timeout_s,
            idempotent=idempotent,
            reconcile=reconcile,
            dedupe=dedupe,
            requires_planning=requires_planning,
            review=review,
            undo=undo,
        )

    return decorate


def local_names_of(function: object, caller: FrameType) -> Mapping[str, Any]:
    """Annotations may use the caller's local names, but only if the function was defined there."""
    place = f"{caller.f_code.co_qualname}.<locals>."
    return caller.f_locals if getattr(function, "__qualname__", "").startswith(place) else {}


def _name_of(function: object) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", None) or repr(function)


def _fields(name: str, signature: Signature) -> list[Field]:
    parameters = signature.parameters
    for parameter in parameters:
        if not takes_keyword(parameter):
            raise not_a_keyword(name, parameter)
    if parameters and parameters[0].name == "self":
        raise TypeError("it is an unbound method. Write tool(policy=...)(instance.method)")
    return [Field(item.name, signature.hint(item), item.default) for item in parameters]
