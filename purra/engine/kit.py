"""An Agent's live objects, beside the description of them that its Runs store."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from msgspec import structs

from purra.context.providers import Context
from purra.core.journal.segments import reporting_faults
from purra.core.machine.state import RunState, Tree
from purra.core.values import config, prompts
from purra.core.values.budgets import Budgets
from purra.core.values.config import AgentSpec, Grant, ToolEntry
from purra.core.values.errors import PurraError, invalid
from purra.models.gateway import ModelGateway
from purra.planning.protocol import PlannerFactory
from purra.tools.base import Tool
from purra.tools.function import FunctionTool
from purra.tools.shapes import Shape


@dataclass(eq=False)
class Kit:
    """`outline` lacks the tools, which may be added to until the Kit is first `used`."""

    outline: AgentSpec
    model: ModelGateway
    tools: dict[str, Tool]
    deps: Any
    output: Shape | None
    planner_factory: PlannerFactory | None
    context: Context
    used: bool = False

    def add(self, tools: Iterable[Tool]) -> None:
        if self.used:
            raise invalid("Tools can be added only before an Agent's first Run. Use replace.")
        added = dict(self.tools)
        for tool in tools:
            if not isinstance(tool, Tool):
                name = getattr(tool, "__name__", tool)
                raise invalid(f"{name!r} is not a tool: it has no policy. Use @tool(policy=...).")
            if tool.name in added or (tool.name == prompts.PLAN_TOOL and self.planner_factory):
                raise invalid(f"Two tools are named {tool.name!r}. Rename one: name= or prefix=.")
            added[tool.name] = tool
        if added and not (model := self.outline.model).tools:
            message = f"The model {model.model} cannot call tools. Use another."
            raise PurraError("capability_missing", message)
        self.tools = added

    def family(self) -> list["Kit"]:
        """This Kit, and each that it can reach through its tools."""
        kits = [self]
        for kit in kits:
            for tool in kit.tools.values():
                if isinstance(tool, AgentTool) and tool._kit not in kits:
                    kits.append(tool._kit)
        return kits

    @cached_property
    def agents(self) -> tuple[AgentSpec, ...]:
        kits = self.family()
        for kit in kits:
            kit.used = True
        return tuple(
            structs.replace(kit.outline, tools=tuple(_entries(kit.tools.values(), kits)))
            for kit in kits
        )

    @cached_property
    def digest(self) -> str:
        return config.fingerprint(self.agents)

    def check_can_drive(self, tree: Tree) -> None:
        agents = self.agents
        with reporting_faults(tree.id):
            config.check_resumable(tree.id, tree.agents, agents)

    def of(self, tree: Tree, run: RunState) -> "Kit":
        """The Kit for a Run of a tree whose root has this one. A child may borrow its `deps`."""
        if run.call_id is None:
            return self
        call = tree.calls[run.call_id]
        parent = self.of(tree, tree.runs[call.run_id])
        tool = parent.tools[call.request.tool]
        assert isinstance(tool, AgentTool)
        return replace(tool._kit, deps=parent.deps) if tool._kit.deps is None else tool._kit


def _task(task: str) -> None:
    """Only its signature is used: a call to an `AgentTool` starts a child Run."""


class AgentTool(FunctionTool[[str], None]):
    def __init__(
        self,
        kit: Kit,
        name: str,
        description: str,
        allowed_tools: tuple[str, ...] | None,
        budgets: Budgets | None,
    ) -> None:
        super().__init__(_task, name=name, policy="read")
        self.description = description
        self._kit, self._allowed_tools, self._budgets = kit, allowed_tools, budgets
        self._bind = self._bind_task

    def _bind_task(self, arguments: dict[str, Any]) -> dict[str, Any]:
        keywords = self._keywords.bind(arguments)
        if not keywords["task"].strip():
            raise ValueError("the task is empty")
        return keywords


def _entries(tools: Iterable[Tool], kits: list[Kit]) -> Iterable[ToolEntry]:
    for tool in tools:
        if isinstance(tool, AgentTool):
            grant = Grant(kits.index(tool._kit), tool._allowed_tools, tool._budgets)
            yield structs.replace(tool._entry(), policy="agent", child=grant)
        else:
            yield tool._entry()
