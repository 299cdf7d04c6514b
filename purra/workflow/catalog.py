"""What one Workflow's function may use, and the types in which it is given their results."""

import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import is_dataclass
from functools import partial
from typing import Any, get_args, get_origin

from purra.agent import Agent
from purra.core.values.errors import invalid
from purra.core.values.messages import File, Image
from purra.engine.runtime import AgentTool
from purra.tools.base import LEGAL_NAME, Tool
from purra.tools.function import FunctionTool
from purra.tools.shapes import Shape
from purra.tools.signature import Signature
from purra.tools.stored_results import ResultType
from purra.workflow import values

# Each `lambda` or nested function is new on every Run, so types are kept by code. This many are.
_MOST_FUNCTIONS = 4096


class Catalog:
    """`signature` is the function's, whose local names its steps' annotations may use too."""

    def __init__(
        self, tools: Iterable[Tool], agents: Iterable[Agent[Any]], signature: Signature
    ) -> None:
        self._signature = signature
        self.agent_tools = {agent: _as_tool(agent) for agent in agents}
        names = [it.name for it in self.agent_tools]
        if twice := next((it for it in names if names.count(it) > 1), None):
            raise invalid(f"Two agents are named {twice!r}. Give each Agent a name= of its own.")
        self.tools = [*tools, *self.agent_tools.values()]
        self._result_types: dict[str, ResultType] = {}
        self._step_shapes: dict[object, tuple[object, Shape]] = {}

    def result_type(self, tool: Tool) -> ResultType:
        """Raises TypeError if the tool's return type has no JSON form."""
        if tool.name not in self._result_types:
            result_type = ResultType([_result_hint(tool)])
            for hint in result_type.members[0]:
                if not {Image, File} & {hint, *_parts(hint)}:
                    Shape(hint, "its result")
            values.check_unions(result_type.schema or {}, "its result")
            if isinstance(tool, FunctionTool):
                values.check_unions(tool.parameters, "its arguments")
            self._result_types[tool.name] = result_type
        return self._result_types[tool.name]

    def result_schema(self, tool: Tool) -> dict[str, Any] | None:
        try:
            return self.result_type(tool).schema
        except TypeError:  # so `flow.call` will refuse it
            return None

    def step_shape(self, function: Callable[..., Any]) -> Shape:
        """Raises TypeError if the function's return type has no JSON form."""
        inner = inspect.unwrap(unwrap_partial(function))
        annotation = getattr(inner, "__annotations__", {}).get("return")
        # A built-in method, such as `datetime.now`, is a new object each time too.
        source = inner if isinstance(inner, type) else getattr(inner, "__code__", None)
        source = source or (name_of(inner), type(inner))
        known = self._step_shapes.get(source)
        if known is None or known[0] != annotation:
            if len(self._step_shapes) >= _MOST_FUNCTIONS:
                self._step_shapes.clear()
            shape = values.shape_of(self._return_hint(function), "its result")
            known = self._step_shapes[source] = annotation, shape
        return known[1]

    def _return_hint(self, function: Callable[..., Any]) -> Any:
        if is_dataclass(kind := unwrap_partial(function)) and isinstance(kind, type):
            return kind
        try:
            signature = self._signature.for_function(function)
            hint = signature.hint(signature.result)
        except TypeError:  # it has no signature, or its type was imported under TYPE_CHECKING
            return Any
        return get_args(hint)[-1] if get_origin(hint) in (Awaitable, Coroutine) else hint


def unwrap_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def name_of(function: Callable[..., Any]) -> str:
    function = unwrap_partial(function)
    return str(getattr(function, "__name__", type(function).__name__))


def _as_tool(agent: Agent[Any]) -> Tool:
    if not isinstance(agent, Agent):
        raise invalid(f"Each of agents must be an Agent, not {agent!r:.80}.")
    if LEGAL_NAME.fullmatch(agent.name):
        return agent.as_tool()
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", agent.name)[:57]
    return agent.as_tool(f"{legal}-{values.digest(agent.name)[:6]}")


def _result_hint(tool: Tool) -> Any:
    if isinstance(tool, AgentTool):
        return tool._runtime.output.hint if tool._runtime.output else str
    try:
        return tool._signature.hint(tool._signature.result)
    except TypeError:  # its type was imported under TYPE_CHECKING
        return Any


def _parts(hint: Any) -> list[Any]:
    return [part for it in get_args(hint) for part in (it, *_parts(it)) if isinstance(part, type)]
