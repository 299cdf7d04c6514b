"""An Agent's live objects (its gateway, tools and deps), and the description that Runs store."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from purra.context.providers import Context
from purra.core.machine.state import Call, RunState, Tree
from purra.core.values import config, prompts
from purra.core.values.budgets import Budgets
from purra.core.values.config import AgentSpec, Grant, ToolEntry
from purra.core.values.errors import PurraError, invalid
from purra.core.values.messages import Message
from purra.engine import pricing
from purra.engine.executions.execution import Execution
from purra.hooks import Hooks, Setup
from purra.models.fallback import gateways_of
from purra.models.gateway import ModelGateway
from purra.planning.protocol import PlannerFactory
from purra.tools.base import Tool
from purra.tools.context import ToolContext
from purra.tools.function import FunctionTool
from purra.tools.shapes import Shape
from purra.tools.undo import UndoTool


class WorkflowFunction(NamedTuple):
    """What the engine needs of a Workflow's own code."""

    # Raises ValueError if a Run's stored input does not fit.
    load_input: Callable[[tuple[Message, ...]], object]
    # It is given that input, and gives the output as JSON data.
    call: Callable[[ToolContext[Any], object, Execution], Coroutine[Any, Any, object]]
    result_schema: Callable[[Tool], dict[str, Any] | None]


@dataclass(eq=False)
class AgentRuntime:
    """What the engine needs of an Agent. A Workflow has one too, with a `function` and no `model`.

    `spec` lacks the tools, since more can be added until the first Run. `agents` has them.
    """

    spec: AgentSpec
    model: ModelGateway | None
    # The gateways that the engine calls: `model` itself, or those of a `Fallback`.
    gateways: tuple[ModelGateway, ...]
    tools: dict[str, Tool]
    deps: Any
    output: Shape | None
    planner_factory: PlannerFactory | None
    context: Context
    adopts: bool
    hooks: Hooks
    is_frozen: bool = False
    function: WorkflowFunction | None = None

    def add_tools(self, tools: Iterable[Tool]) -> None:
        if self.is_frozen:
            raise invalid("Tools can be added only before an Agent's first Run. Use replace.")
        added = dict(self.tools)
        for tool in tools:
            if not isinstance(tool, Tool):
                name = getattr(tool, "__name__", tool)
                raise invalid(f"{name!r} is not a tool: it has no policy. Use @tool(policy=...).")
            if tool.name in added or (tool.name == prompts.PLAN_TOOL and self.planner_factory):
                raise invalid(f"Two tools are named {tool.name!r}. Rename one: name= or prefix=.")
            added[tool.name] = tool
        if added:
            self.require("tools", "cannot call tools")
        self.tools = added

    def require(self, ability: str, lack: str) -> None:
        """Raise `capability_missing` unless each of the models has this ability."""
        for model in (gateway.capabilities for gateway in self.gateways):
            if not getattr(model, ability):
                message = f"The model {model.model} {lack}. Use another."
                raise PurraError("capability_missing", message)

    def with_sub_agents(self) -> list["AgentRuntime"]:
        """This Agent, and each that it can reach through its tools."""
        found = [self]
        for runtime in found:
            for tool in runtime.tools.values():
                if isinstance(tool, AgentTool) and tool._runtime not in found:
                    found.append(tool._runtime)
        return found

    @cached_property
    def agents(self) -> tuple[AgentSpec, ...]:
        """The descriptions that each Run stores. No tool can be added once they have been made."""
        runtimes = self.with_sub_agents()
        for runtime in runtimes:
            runtime.is_frozen = True
        return tuple(
            structs.replace(
                it.spec,
                tools=tuple(_linked(tool, it._entry(tool), runtimes) for tool in it.tools.values()),
                schema_version=config.SCHEMA_VERSION,
            )
            for it in runtimes
        )

    def _entry(self, tool: Tool) -> ToolEntry:
        schema = self.function.result_schema(tool) if self.function else None
        return structs.replace(tool._entry(), result_schema=schema)

    @cached_property
    def former_agents(self) -> tuple[AgentSpec, ...]:
        """The descriptions that release 0.1 stored for this same code."""
        runtimes, specs = self.with_sub_agents(), []
        for it in runtimes:
            tools = [_linked(tool, tool._former_entry(), runtimes) for tool in it.tools.values()]
            output = it.output.former_schema if it.output else None
            specs.append(structs.replace(it.spec, tools=tuple(tools), output_schema=output))
        return tuple(specs)

    @cached_property
    def stored_config(self) -> str:
        return config.stored_config(self.agents)

    @cached_property
    def is_guarded(self) -> bool:
        """Whether release 0.1 would drive its Runs without something that they must have."""
        grants = [tool.child for it in self.agents for tool in it.tools if tool.child]
        has_guard = any(config.guards(it) or it.skips_after_failed_write for it in self.agents)
        return self.spec.is_workflow or has_guard or any(it.has_max_cost for it in grants)

    @cached_property
    def has_prices(self) -> bool:
        return any(model.price for it in self.agents for model in it.models)

    async def priced_agents(self) -> tuple[AgentSpec, ...]:
        """`agents`, as a new Run stores them. Raises `price_unknown`."""
        return await pricing.priced(self.agents) if self.has_prices else self.agents

    def for_run(
        self, tree: Tree, run: RunState, setups: Mapping[str, Setup] | None = None
    ) -> "AgentRuntime":
        """The runtime for one Run of a tree. A sub-agent with no `deps` gets its parent's."""
        runtime = self
        if run.call_id is not None:
            call = tree.calls[run.call_id]
            parent = self.for_run(tree, tree.runs[call.run_id], setups)
            tool = parent.tools[call.tool_name]
            assert isinstance(tool, AgentTool)
            child = tool._runtime
            runtime = replace(child, deps=parent.deps) if child.deps is None else child
        return runtime.with_setup(setups[run.id]) if setups and run.id in setups else runtime

    def tool_for(self, call: Call) -> Tool:
        """What performs a call of this Agent's Run."""
        tool = self.tools[call.tool_name]
        if call.undoes is None:
            return tool
        return UndoTool(tool, call.undoes.content, is_from_a_workflow=self.spec.is_workflow)

    def find_tool(self, path: Sequence[str], name: str) -> Tool | None:
        """A tool of this Agent, or of the sub-agent to which the tools in `path` lead."""
        if not path:
            return self.tools.get(name)
        tool = self.tools.get(path[0])
        return tool._runtime.find_tool(path[1:], name) if isinstance(tool, AgentTool) else None

    def reaches(self, tree: Tree, run: RunState) -> bool:
        """Whether `for_run` can find it. An Agent that does not fit may lack a sub-agent."""
        if (parent := tree.parent(run)) is None:
            return True
        if not self.reaches(tree, parent):
            return False
        name = tree.calls[run.call_id or ""].tool_name
        return isinstance(self.for_run(tree, parent).tools.get(name), AgentTool)

    def with_setup(self, setup: Setup) -> "AgentRuntime":
        deps = self.deps if setup.deps is None else setup.deps
        if setup.model is None:
            return replace(self, deps=deps)
        return replace(self, model=setup.model, gateways=gateways_of(setup.model), deps=deps)


def _task(task: str) -> None:
    """Only its signature is used: a call to an `AgentTool` starts a child Run."""


class AgentTool(FunctionTool[[str], None]):
    """A sub-agent, as `Agent.as_tool` gives it."""

    def __init__(
        self,
        runtime: AgentRuntime,
        name: str,
        description: str,
        allowed_tools: tuple[str, ...] | None,
        budgets: Budgets | None,
    ) -> None:
        super().__init__(_task, name=name, policy="read")
        self.description = description
        self._runtime, self._allowed_tools, self._budgets = runtime, allowed_tools, budgets
        self._bind = self._bind_task

    def _bind_task(self, arguments: dict[str, Any]) -> dict[str, Any]:
        keywords = self._keywords.bind(arguments)
        if not keywords["task"].strip():
            raise ValueError("the task is empty")
        return keywords


def _linked(tool: Tool, entry: ToolEntry, runtimes: list[AgentRuntime]) -> ToolEntry:
    """A tool's entry, with the grant for its sub-agent if it has one."""
    if not isinstance(tool, AgentTool):
        return entry
    grant = Grant(runtimes.index(tool._runtime), tool._allowed_tools, tool._budgets)
    return structs.replace(entry, policy="agent", child=grant)
