"""`Tool`: a function, its schema, and its policy, which says whether it may be run again."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, get_args

from purra.core.values import jsontext
from purra.core.values.checks import check_choice, check_seconds, check_type
from purra.core.values.config import Policy, ToolEntry
from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import Happened, NotHappened
from purra.core.values.verdicts import Verdict
from purra.process.callbacks import MaybeAsync
from purra.tools import hidden_defaults
from purra.tools.context import ToolContext
from purra.tools.conversions import Converter
from purra.tools.signature import Signature

Reconcile = Callable[..., MaybeAsync[Happened | NotHappened | None]]
Review = Callable[..., MaybeAsync[Verdict | None]]

# The tool names that both OpenAI and Anthropic accept.
LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Tool:
    """A function that a model can call. Most tools are made with the `@tool` decorator.

    Use this constructor to give the JSON Schema of the arguments yourself, as `parameters`. An
    unusable schema raises `invalid_schema`. The options are those of `tool`.

    `function` gets the validated arguments as keywords. It is also given a `ToolContext` if its
    first parameter has that type, or is an unannotated `ctx`.
    """

    # By this, a type checker tells whether `flow.call` has a signature to check arguments against.
    _is_typed: Literal[False] = False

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
        review: Review | None = None,
        undo: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not LEGAL_NAME.fullmatch(name):
            raise invalid(
                f"A tool's name must be 1 to 64 ASCII letters, digits, _ or -, not {name!r}. "
                "Pass name=... to give it another."
            )
        check_choice(f"The policy of the tool {name!r}", policy, get_args(Policy))
        if timeout_s is not None:
            check_seconds(f"timeout_s of the tool {name!r}", timeout_s)
        check_type(f"The description of the tool {name!r}", description, str, "a string")
        options = {"reconcile": reconcile, "dedupe": dedupe, "review": review, "undo": undo}
        for option, value in options.items():
            if value is not None and not callable(value):
                raise invalid(f"{option} of the tool {name!r} must be callable, not {value!r}.")
        self._signature = self._read(name, function)
        self.name = name
        self.description = description
        self.policy = policy
        self.parameters = _as_schema(name, parameters)
        self._function = function
        self._is_plain = not inspect.iscoroutinefunction(function)
        self._timeout_s = timeout_s
        self._idempotent = idempotent
        self._reconcile = reconcile
        self._dedupe = dedupe
        self._review = review
        self._requires_planning = requires_planning
        self._bind = self._binder()
        self._undo_function = undo
        if undo is not None:
            self._check_undo()

    def __repr__(self) -> str:
        return f"<tool {self.name} ({self.policy})>"

    def _entry(self) -> ToolEntry:
        flags = bool(self._idempotent), bool(self._requires_planning)
        hidden = [it for it in self._signature.parameters if not self._shows_default(it.name)]
        defaults = hidden_defaults.digests(hidden)
        described = self.name, self.description, self.parameters, self.policy
        return ToolEntry(
            *described,
            *flags,
            defaults=defaults,
            has_review=self._review is not None,
            has_undo=self._undo_function is not None,
        )

    def _check_undo(self) -> None:
        if self.policy == "read":
            raise invalid(
                f"The tool {self.name!r} is a read, which has nothing to undo. Leave undo out, or "
                'give it policy="write".'
            )
        if problem := self._why_undo_refuses(dict.fromkeys(self.parameters.get("properties", ()))):
            raise invalid(
                f"undo of the tool {self.name!r} must take (ctx, result, **arguments), but it is "
                f"given the tool's arguments as keywords, and fails with: {problem}."
            )

    def _why_undo_refuses(self, keywords: dict[str, Any]) -> str | None:
        assert self._undo_function is not None
        try:
            inspect.signature(self._undo_function).bind(None, None, **keywords)
        except (TypeError, ValueError) as error:
            return str(error)
        return None

    def _result_hints(self) -> list[Any]:
        """Its return type, and then the type of its undo's `result`, where those can be found."""
        assert self._undo_function is not None
        asked = list(inspect.signature(self._undo_function).parameters.values())[1:2]
        found = []
        with suppress(TypeError):
            found.append(self._signature.hint(self._signature.result))
        with suppress(TypeError):
            found += map(self._signature.for_function(self._undo_function).hint, asked)
        return found

    def _shows_default(self, name: str) -> bool:
        """A schema that was written by hand may not give the default that the function has."""
        return False

    def _former_entry(self) -> ToolEntry:
        """The entry that release 0.1 stored for this tool."""
        return self._entry()

    def _accept(
        self, arguments: dict[str, Any], depth: int
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Check a model's arguments. Return those that will run, and the keywords that they make.

        The first is `arguments` itself, unless one had to be converted.
        """
        converted = self._convert(arguments, depth)
        try:
            return converted, self._bind(converted)
        except Exception as error:
            if converted is arguments:
                raise
            try:  # a type's own validator may want what its schema does not mention
                return arguments, self._bind(arguments)
            except Exception:
                raise error from None

    def _convert(self, arguments: dict[str, Any], depth: int) -> dict[str, Any]:
        converted: dict[str, Any] = self._converter.convert(arguments, depth)[0]
        return converted

    @cached_property
    def _converter(self) -> Converter:
        return Converter(self.parameters)

    def _read(self, name: str, function: Callable[..., Any]) -> Signature:
        signature = read_signature(name, function, {})
        for parameter in signature.parameters:
            if parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
                raise not_a_keyword(name, parameter)
        return signature

    def _binder(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """Return a function that makes keywords of the model's arguments, or raises ValueError."""
        check = schema_check(self.name, self.parameters)

        def bind(arguments: dict[str, Any]) -> dict[str, Any]:
            check(arguments)
            # The schema may allow arguments that the function does not take. The call's TypeError
            # would then leave a write uncertain, though it never began.
            self._signature.check(arguments)
            return arguments

        return bind

    async def _invoke(
        self,
        context: ToolContext[Any],
        keywords: dict[str, Any],
        call: Callable[[Callable[[], Any]], Awaitable[object]],
    ) -> object:
        """Bind the arguments to the function, and run it through the engine's `call`."""
        parameter = self._signature.context
        if parameter and parameter.kind is parameter.KEYWORD_ONLY:
            return await call(partial(self._function, **{parameter.name: context}, **keywords))
        first = (context,) if parameter else ()
        return await call(partial(self._function, *first, **keywords))


def schema_check(name: str, schema: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
    """A function that raises ValueError for arguments that do not fit this tool's schema."""
    import jsonschema_rs

    try:
        validator = jsonschema_rs.validator_for(schema, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise invalid_schema(name, str(error).partition("\n")[0]) from None

    def check(arguments: dict[str, Any]) -> None:
        for error in validator.iter_errors(arguments):
            place = "".join(f".{step}" for step in error.instance_path)
            raise ValueError(f"{error.message} - at `${place}`")

    return check


def read_signature(
    name: str, function: Callable[..., Any], local_names: Mapping[str, Any]
) -> Signature:
    if not callable(function):
        raise invalid(f"The function of the tool {name!r} must be callable, not {function!r}.")
    try:
        return Signature(function, local_names)
    except TypeError as error:
        raise invalid_schema(name, str(error)) from None


def not_a_keyword(name: str, parameter: object) -> PurraError:
    cause = f"the model can only pass keywords, so it cannot fill `{parameter}`"
    return invalid_schema(name, cause)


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
