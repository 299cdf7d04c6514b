"""`Flow`: how a workflow's function asks for each of its steps."""

import inspect
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Protocol, overload

import msgspec

from purra.agent import Agent
from purra.core.journal.workflow_events import StepKind, StepRequest
from purra.core.machine import submission
from purra.core.machine.submission import Input
from purra.core.values import jsontext, prompts
from purra.core.values.checks import check_wait
from purra.core.values.errors import PurraError
from purra.core.values.later import Later, Sleep
from purra.core.values.limits import Limits, exceeded
from purra.core.values.messages import Message
from purra.core.values.snapshot import Undone
from purra.core.values.tool_results import was_cut
from purra.core.values.typevars import Deps, Output, Result
from purra.engine.executions.execution import Execution, StepRefused, Work
from purra.process import callbacks
from purra.tools.base import Tool
from purra.tools.context import ToolContext
from purra.tools.function import FunctionTool
from purra.tools.shapes import Shape
from purra.workflow import values
from purra.workflow.arguments import StepArguments
from purra.workflow.catalog import Catalog, name_of

P = ParamSpec("P")

_UNDONE = msgspec.json.Decoder(Undone)
# What a tool's stored result has in place of a value with no JSON form.
_FORMLESS = re.compile(r'"\[a (\w+), which (has no JSON form|contains itself|is nested too deeply)')


class _UntypedTool(Protocol):
    """A `Tool` that was made from a schema, and so has no signature for a type checker to read."""

    @property
    def _is_typed(self) -> Literal[False]: ...


class Flow(Generic[Deps]):
    """The first argument of a workflow's function, through which it takes durable steps.

    Each method call is one step. Its outcome is stored, so a finished step does not run again after
    a restart. A step that fails raises `ToolError`.
    """

    def __init__(
        self,
        _execution: Execution,
        _context: ToolContext[Deps],
        _catalog: Catalog,
        _limits: Limits,
        /,
    ) -> None:
        self._execution, self._context = _execution, _context
        self._catalog, self._limits = _catalog, _limits

    @property
    def run_id(self) -> str:
        """The Run's id. In a retry, it is still the id of the Run that was first submitted."""
        return self._context.run_id

    @property
    def scope(self) -> Any:
        """A copy of the `scope` that was given to `submit`. Changes to it are not stored."""
        return self._context.scope

    @property
    def deps(self) -> Deps:
        """The Workflow's `deps`, or those from the `setup` hook."""
        return self._context.deps

    @overload
    async def call(
        self,
        tool: FunctionTool[Concatenate[ToolContext[Any], P], Awaitable[Result | Later | Sleep]],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> Result: ...
    @overload
    async def call(
        self,
        tool: FunctionTool[P, Awaitable[Result | Later | Sleep]],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> Result: ...
    @overload
    async def call(
        self,
        tool: FunctionTool[Concatenate[ToolContext[Any], P], Result | Later | Sleep],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> Result: ...
    @overload
    async def call(
        self,
        tool: FunctionTool[P, Result | Later | Sleep],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> Result: ...
    @overload
    async def call(self, tool: _UntypedTool, /, **arguments: Any) -> Any: ...
    async def call(self, tool: Any, /, *args: Any, **arguments: Any) -> Any:
        """Call one of the Workflow's `tools`, and return its result. Use this for side effects.

        The tool's policy, reviews and approval apply, as they do when a model calls it. A type
        checker checks the arguments against the tool's, and knows the type of the result.
        """
        name = tool.name if isinstance(tool, Tool) else name_of(tool)
        step = await self._enter("call", name)
        if not any(tool is it for it in self._catalog.tools):
            remedy = "List it in Workflow(tools=...)."
            if not isinstance(tool, Tool):
                remedy = "Make it one with @tool(policy=...), or call it with flow.step."
            raise _refused(step, f"calls no tool of this workflow. {remedy}")
        try:
            arguments = _by_name(tool, args, arguments)
            text = values.to_json(arguments)
            self._check_size(step, text, "arguments_bytes")
            tool._bind(jsontext.decode(text))
        except StepRefused:
            raise
        except Exception as error:  # a type's own validator can raise anything
            raise _refused(step, f"has invalid arguments: {error!s:.2000}") from None
        request = StepRequest("call", name, values.digest(arguments), arguments=text)
        return await self._result_of(step, tool, request)

    @overload
    async def step(
        self, function: Callable[P, Awaitable[Result]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result: ...
    @overload
    async def step(
        self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result: ...
    async def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that has no side effects, and store and return its result.

        Use it for anything that is not deterministic, such as reading the clock or an API. The
        function runs again if a crash interrupts it. A plain function runs in a thread. The result
        has the function's return type.
        """
        step = await self._enter("step", name := name_of(function))
        if isinstance(function, Tool):
            raise _refused(step, "is given a tool, whose policy it would skip. Use flow.call.")
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()  # or Python would also warn that it was never awaited
            raise _refused(step, "needs a function. Write flow.step(function, *arguments).")
        try:
            shape = self._catalog.step_shape(function)
        except TypeError as error:
            raise _refused(step, f"cannot be journalled: {error}.") from None
        perform = partial(self._perform, step, shape, partial(function, *args, **kwargs))
        arguments = StepArguments(function, args, kwargs)
        from_deps = arguments.taken_from(self.deps)
        request = StepRequest("step", name, arguments.digest(from_deps), from_deps=from_deps)
        content = await self._execution.ask(request, Work(perform, arguments.digest))
        try:
            return values.load(shape, Message("tool", content).text)
        except ValueError as error:
            raise _unusable(step, f"no longer fits its annotation: {error!s:.500}") from None

    async def run(self, agent: Agent[Output], input: Input, /) -> Output:
        """Run one of the Workflow's `agents` as a child Run, and return its answer.

        The child spends from this Run's budgets.
        """
        step = await self._enter("run", agent.name if isinstance(agent, Agent) else name_of(agent))
        if not isinstance(agent, Agent) or (tool := self._catalog.agent_tools.get(agent)) is None:
            raise _refused(step, "runs no agent of this workflow. List it in Workflow(agents=...).")
        try:
            messages = submission.to_messages(agent._runtime.spec, input)
        except PurraError as error:
            raise StepRefused(error.code, step, f"has invalid input. {error.message}") from None
        text = jsontext.encode({"task": input if isinstance(input, str) else messages}).decode()
        request = StepRequest("run", tool.name, values.digest(text), arguments=text)
        output: Output = await self._result_of(step, tool, request)
        return output

    async def sleep(self, seconds: float, /) -> None:
        """Sleep for `seconds`. Use this instead of `asyncio.sleep`: the timer survives restarts."""
        step = await self._enter("sleep", "")
        try:
            is_past = isinstance(seconds, int | float) and seconds < 0
            seconds = 0 if is_past else seconds
            check_wait("It", seconds, zero=True)
        except PurraError as error:
            raise _refused(step, f"has an invalid time. {error.message}") from None
        await self._execution.ask(StepRequest("sleep", seconds=float(seconds)))

    async def undo(self) -> Undone:
        """Roll back the writes that this Run and its agents have made so far, latest first.

        It first waits for the writes and agents that were started before it.
        """
        await self._enter("undo", "")
        content = await self._execution.ask(StepRequest("undo"))
        return jsontext.decode(Message("tool", content).text, _UNDONE)

    async def _enter(self, method: StepKind, name: str) -> str:
        """The words by which an error names this step."""
        return f"step {await self._execution.enter()} (flow.{method}{name and ' of '}{name})"

    async def _result_of(self, step: str, tool: Tool, request: StepRequest) -> Any:
        try:
            result_type = self._catalog.result_type(tool)
        except TypeError as error:
            raise _refused(step, f"cannot be journalled: {error}.") from None
        content = await self._execution.ask(request)
        if content == prompts.RESULT_WITHHELD:
            raise _unusable(step, "was withheld, since the hook on_result raised")
        if was_cut(content):
            raise _unusable(step, "was cut at the limit tool_result_bytes")
        may_be_formless = isinstance(content, str) and result_type.members != [[str]]
        if may_be_formless and (formless := _FORMLESS.search(str(content))):
            raise _unusable(step, f"has a {formless[1]}, which {formless[2]}")
        try:
            return result_type.load(content, is_from_a_workflow=True)
        except ValueError as error:
            raise _unusable(step, f"does not fit its annotation: {error}") from None

    async def _perform(self, step: str, shape: Shape, function: Callable[[], Any]) -> str:
        value = await callbacks.call(function)
        try:
            text = values.dump(shape, value)
        except ValueError as error:
            raise _unusable(step, f"cannot be journalled: {error}") from None
        self._check_size(step, text, "tool_result_bytes")
        return text

    def _check_size(self, step: str, text: str, limit: str) -> None:
        most, depth = getattr(self._limits, limit), self._limits.json_depth
        try:
            if jsontext.utf8_size(text) > most:
                raise exceeded("Its size", limit, most)
            if len(text) > 2 * depth:
                jsontext.parse(text, what="its value", max_depth=depth)
        except PurraError as error:
            raise StepRefused(error.code, step, f"has too large a value. {error.message}") from None


def _by_name(tool: Tool, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    names = [it.name for it in tool._signature.parameters[: len(args)]]
    if len(names) < len(args) or not keywords.keys().isdisjoint(names):
        raise ValueError("there are too many of them")
    return dict(zip(names, args, strict=True)) | keywords


def _refused(step: str, problem: str) -> StepRefused:
    return StepRefused("invalid_argument", step, problem)


def _unusable(step: str, problem: str) -> StepRefused:
    """It is no ToolError, which would say that nothing had happened."""
    return StepRefused("invalid_output", step, f"has a result that {problem}.")
