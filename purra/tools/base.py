"""A tool: a function, its schema, and what the engine may do when it is interrupted."""

import inspect
import re
from collections.abc import Callable
from typing import Any, get_args, get_origin

from purra.core import jsontext
from purra.core.checks import check_choice, check_seconds
from purra.core.config import Policy, ToolEntry
from purra.core.errors import PurraError, invalid
from purra.core.snapshot import Happened, NotHappened
from purra.tools import callbacks
from purra.tools.callbacks import MaybeAsync
from purra.tools.context import ToolContext

Reconcile = Callable[..., MaybeAsync[Happened | NotHappened | None]]

# What OpenAI and Anthropic both accept.
LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Tool:
    """A tool described by a JSON Schema. `@tool` makes one from a function's signature instead.

    `function` is called with the checked arguments as keywords, after a `ToolContext` if its first
    parameter has that type or is an unannotated `ctx`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str,
        parameters: dict[str, Any],
        policy: Policy,
        description: str = "",
        timeout_s: float | None = None,
        idempotent: bool = False,
        reconcile: Reconcile | None = None,
        dedupe: Callable[..., Any] | None = None,
        requires_planning: bool = False,
    ) -> None:
        if not isinstance(name, str) or not LEGAL_NAME.fullmatch(name):
            raise invalid(
                f"A tool's name must be 1 to 64 ASCII letters, digits, _ or -, not {name!r}. "
                "Pass name=... to give it another."
            )
        check_choice(f"The policy of the tool {name!r}", policy, get_args(Policy))
        if timeout_s is not None:
            check_seconds(f"timeout_s of the tool {name!r}", timeout_s)
        for option, value in ("function", function), ("reconcile", reconcile), ("dedupe", dedupe):
            if value is not None and not callable(value):
                raise invalid(f"{option} of the tool {name!r} must be callable, not {value!r}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise invalid(f"The tool {name!r} must return its result. Report with ctx.progress.")
        self.name = name
        self.description = description
        self.policy = policy
        self.parameters = _as_schema(name, parameters)
        self._function = function
        self._takes_context = takes_context(function)
        self._timeout_s = timeout_s
        self._idempotent = idempotent
        self._reconcile = reconcile
        self._dedupe = dedupe
        self._requires_planning = requires_planning
        self._bind = self._binder()

    def __repr__(self) -> str:
        return f"<tool {self.name} ({self.policy})>"

    def _entry(self) -> ToolEntry:
        flags = bool(self._idempotent), bool(self._requires_planning)
        return ToolEntry(self.name, self.description, self.parameters, self.policy, *flags)

    def _binder(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """A function from the model's JSON to the function's keywords. It raises ValueError."""
        import jsonschema_rs

        try:
            validator = jsonschema_rs.validator_for(self.parameters, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = str(error).partition("\n")[0]
            raise invalid_schema(self.name, cause) from None

        def bind(arguments: dict[str, Any]) -> dict[str, Any]:
            for error in validator.iter_errors(arguments):
                place = "".join(f".{step}" for step in error.instance_path)
                raise ValueError(f"{error.message} - at `${place}`")
            return arguments

        return bind

    async def _invoke(self, context: ToolContext[Any], keywords: dict[str, Any]) -> object:
        first = (context,) if self._takes_context else ()
        return await callbacks.call(self._function, *first, **keywords)


def takes_context(function: Callable[..., Any]) -> bool:
    for first in inspect.signature(function).parameters.values():
        hint = first.annotation
        if isinstance(hint, str):
            return re.match(r"""['"]?(\w+\.)*ToolContext\b""", hint) is not None
        if hint is first.empty:
            return first.name == "ctx"
        return (get_origin(hint) or hint) is ToolContext
    return False


def _as_schema(name: str, parameters: object) -> dict[str, Any]:
    try:
        schema = jsontext.decode(jsontext.encode(parameters))
    except (TypeError, ValueError) as error:
        raise invalid_schema(name, str(error)) from None
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise invalid_schema(name, "it must describe an object")
    return schema


def invalid_schema(name: str, cause: str) -> PurraError:
    return PurraError("invalid_schema", f"The tool {name!r} has no usable schema: {cause}.")
