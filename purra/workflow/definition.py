"""Workflow: a function with its tools and agents, and the ways to run it."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy
from datetime import datetime
from typing import Any, Generic, TypeVar

from purra.agent import Agent
from purra.context.providers import Context
from purra.core.machine import submission
from purra.core.values import jsontext
from purra.core.values.budgets import NO_BUDGETS, Budgets
from purra.core.values.checks import check_name, check_seconds, check_type
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import Limits
from purra.core.values.messages import Message
from purra.core.values.model import ModelCapabilities
from purra.core.values.typevars import Output
from purra.engine.executions.execution import Execution, StepRefused
from purra.engine.runtime import AgentRuntime, AgentTool, WorkflowFunction
from purra.hooks import Hooks
from purra.process import workflow_code
from purra.repositories.protocol import RunRepository
from purra.run import Run
from purra.run.submitter import Submitter
from purra.runner import Runner
from purra.tools.base import Tool
from purra.tools.context import ToolContext
from purra.tools.function import local_names_of
from purra.tools.shapes import Shape
from purra.tools.signature import Signature
from purra.workflow import values
from purra.workflow.catalog import Catalog, name_of
from purra.workflow.flow import Flow

Input = TypeVar("Input")

# It is never called. Its abilities let a tool's images and files reach the function.
_NO_MODEL = ModelCapabilities("workflow", images=True, files=True)


class Workflow(Runner[Output], Generic[Input, Output]):
    """A durable async function: after a crash or a restart it continues from its last step.

    `function(flow, input)` does its work through the methods of `Flow`. To continue a Run, Purra
    calls the function again and gives it the stored result of each finished step, so the code
    between steps must be deterministic. See `docs/workflows.md`.

    `tools` and `agents` list what `flow.call` and `flow.run` may use. `name` defaults to the
    function's name. The other arguments are those of `Agent`. Raises `invalid_schema` if the
    function's input or output type has no JSON Schema.

    One Workflow serves any number of Runs at once. Close it with `aclose` or `async with`, and then
    close the repository yourself.
    """

    # The names around the function, which its annotations may use. `replace` passes them on.
    _local_names: Mapping[str, Any] = {}

    def __init__(
        self,
        function: Callable[[Flow[Any], Input], Awaitable[Output]],
        *,
        name: str | None = None,
        tools: Iterable[Tool] = (),
        agents: Iterable[Agent[Any]] = (),
        repository: RunRepository | None = None,
        budgets: Budgets | None = None,
        deps: Any = None,
        hooks: Hooks | None = None,
        limits: Limits = Limits(),  # noqa: B008 (frozen)
        lease_s: float = 15.0,
    ) -> None:
        check_type("tools", tools, Iterable, "a list of tools")
        check_type("agents", agents, Iterable, "a list of Agents")
        tools, agents = tuple(tools), tuple(agents)
        self._arguments = {
            key: it for key, it in locals().items() if key not in ("self", "__class__")
        }
        self._local_names = dict(local_names_of(function, sys._getframe(1)) or self._local_names)
        signature = _read_signature(function, self._local_names)
        name = name_of(function) if name is None else name
        check_name("A Workflow's name", name)
        check_seconds("lease_s", lease_s)
        check_type("budgets", budgets, Budgets | None, "a Budgets")
        check_type("hooks", hooks, Hooks | None, "a Hooks")
        check_type("limits", limits, Limits, "a Limits")
        hooks = hooks or Hooks()
        self._function, self._catalog = function, Catalog(tools, agents, signature)
        self._input = _shape(name, signature, signature.parameters[1], "its input")
        self._output = _shape(name, signature, signature.result, "its output")
        spec = AgentSpec(
            name, _NO_MODEL, "direct", limits=limits, hooks=hooks._names, is_workflow=True
        )
        runtime = AgentRuntime(spec, None, (), {}, deps, self._output, None, Context(), True, hooks)
        runtime.function = WorkflowFunction(
            self._read_input, self._call, self._catalog.result_schema
        )
        runtime.add_tools(self._catalog.tools)
        super().__init__(runtime, repository, budgets, lease_s)

    def replace(self, **changes: Any) -> "Workflow[Input, Output]":
        """Return a copy of this Workflow, with some of the constructor's arguments changed.

        The copy shares the repository, unless you pass another.
        """
        other = copy(self)
        Workflow.__init__(other, **{**self._arguments, "repository": self.repository, **changes})
        return other

    async def submit(
        self,
        input: Input,
        *,
        budgets: Budgets | None = None,
        run_id: str | None = None,
        scope: Any = None,
        start: bool = True,
        start_at: datetime | None = None,
        priority: int = 0,
        labels: Mapping[str, str] | None = None,
    ) -> Run[Output]:
        """Store a new Run of the function, start it in the background, and return its handle.

        `input` must fit the type of the function's second parameter. The options are those of
        `Agent.submit`, but `budgets` is required only if the Workflow has agents. Cancelling this
        call does not stop the Run.
        """
        if budgets is None:
            has_agents = any(isinstance(it, AgentTool) for it in self._catalog.tools)
            budgets = self._default_budgets() if has_agents else self._budgets or NO_BUDGETS
        request = submission.validate(
            self._runtime.agents,
            self._dump_input(input),
            budgets,
            scope=scope,
            labels=labels,
            priority=priority,
        )
        submitter = Submitter(self._drivers, request, run_id=run_id, start=start, start_at=start_at)
        return Run(await submitter.submit())

    def _load_input(self, text: str) -> Input:
        """The input that this JSON stands for, as the command line gives it."""
        try:
            data = jsontext.parse(
                text, what="the input", max_depth=self._runtime.spec.limits.json_depth
            )
            input: Input = self._input.load(data)
        except PurraError:
            raise
        except Exception as error:  # a type's own validator can raise anything
            raise self._wrong_input(error) from None
        return input

    def _wrong_input(self, error: Exception) -> PurraError:
        return invalid(f"The input of the workflow {self.name!r} is wrong: {error!s:.600}.")

    def _dump_input(self, input: object) -> str:
        try:
            text = values.dump(self._input, input)
        except ValueError as error:
            raise self._wrong_input(error) from None
        jsontext.parse(text, what="the input", max_depth=self._runtime.spec.limits.json_depth)
        return text

    def _read_input(self, stored: tuple[Message, ...]) -> object:
        return values.load(self._input, stored[-1].text)

    async def _call(self, context: ToolContext[Any], input: Any, execution: Execution) -> object:
        flow = Flow(execution, context, self._catalog, self._runtime.spec.limits)
        workflow_code.is_running.set(True)
        output = await self._function(flow, input)
        try:
            text = (
                values.dump(self._output, output) if self._output.schema else values.to_json(output)
            )
            return jsontext.parse(text, what="it", max_depth=self._runtime.spec.limits.json_depth)
        except (ValueError, PurraError) as error:
            raise StepRefused("invalid_output", "output", f"is wrong: {error}") from None


def _read_signature(function: Callable[..., Any], local_names: Mapping[str, Any]) -> Signature:
    problem = "A Workflow needs an async function of (flow, input)"
    is_async = callable(function) and any(
        map(
            inspect.iscoroutinefunction,
            (function, inspect.unwrap(function), type(function).__call__),
        )
    )
    if not is_async:
        raise invalid(f"{problem}, not {function!r:.80}.")
    try:
        inspect.signature(function).bind(None, None)
        signature = Signature(function, local_names, takes_context=False)
        if len(signature.parameters) < 2:
            raise TypeError("name both parameters")
    except TypeError as error:
        raise invalid(f"{problem}, but {name_of(function)} is not: {error}.") from None
    return signature


def _shape(name: str, signature: Signature, parameter: inspect.Parameter, what: str) -> Shape:
    try:
        return values.shape_of(signature.hint(parameter), what)
    except TypeError as error:
        message = f"The workflow {name!r} has no usable schema: {error}."
        raise PurraError("invalid_schema", message) from None
