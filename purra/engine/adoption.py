"""Whether an Agent can drive a stored Run, and the event with which it takes one over."""

import asyncio
from collections.abc import Iterator
from copy import deepcopy
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from purra.core.journal.errors import UNREADABLE, reporting_faults
from purra.core.journal.private_events import RunReconfigured, Write
from purra.core.machine import views
from purra.core.machine.adoption import why_not_adopt
from purra.core.machine.state import Call, RunState, Tree
from purra.core.machine.undo import rules as undo_rules
from purra.core.machine.workflow.state import WorkflowState
from purra.core.values import config, defaults, differences, jsontext
from purra.core.values.config import AgentSpec, Grant, ToolEntry
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import Stranded
from purra.engine import journals, pricing, replays
from purra.engine.listings import list_all
from purra.engine.runtime import AgentRuntime, AgentTool
from purra.repositories.protocol import RunRepository
from purra.tools.base import Tool

_OPT_IN = 'Pass on_change="adopt" to take it over, or resume it with the Agent that it had.'
_AT_ONCE = 32
# The errors which mean that a Run needs other code than ours.
MISMATCHES = frozenset({"config_mismatch", "workflow_changed"})
# The errors that keep one Run from being driven, and say nothing about the others.
_OF_ONE_RUN = UNREADABLE | MISMATCHES


def check_can_drive(runtime: AgentRuntime, tree: Tree) -> None:
    """Raise `config_mismatch`, unless the Agent fits the Run or may adopt it."""
    with reporting_faults(tree.id):
        if runtime.spec.is_workflow or tree.agents[0].is_workflow:
            _check_workflow_may_adopt(runtime, tree)
        _check_has_each_undo(runtime, tree)
        if runtime.spec.is_workflow:
            return
        agents = _comparable(runtime, tree)
        difference = differences.first_difference(tree.agents, agents)
        is_older = runtime.spec.version < tree.agents[0].version
        if is_older and not difference and _brought_up_to_date(runtime, tree) != tree.agents:
            difference = "another default for a parameter of a tool, or fewer hooks"
        if difference is None:
            return
        if remedy := _why_not(runtime, tree) or (None if runtime.adopts else _OPT_IN):
            difference = (
                differences.bar_to_adoption(tree.agents, agents)
                or differences.missing_guard(tree.agents, agents)
                or difference
            )
            raise PurraError("config_mismatch", f"Run {tree.id} has {difference}. {remedy}")


async def check_would_drive(runtime: AgentRuntime, tree: Tree) -> None:
    """As `check_can_drive`, but it also replays a workflow, and may raise `workflow_changed`."""
    check_can_drive(runtime, tree)
    if runtime.spec.is_workflow:
        with reporting_faults(tree.id):
            await replays.check(runtime, tree)
            outdated = set(_outdated_calls(runtime, tree, tree.root, None))
        # A model would be told that its call has failed. A function might take that for a refusal.
        if call := next((it for it in _wanted_calls(tree.root) if it.id in outdated), None):
            has = f"has an open call to {call.tool_name!r}, but that tool is gone or has changed"
            raise replays.changed(tree, has)


def _wanted_calls(root: RunState) -> list[Call]:
    state = root.program
    canceled = state.canceled if isinstance(state, WorkflowState) else {}
    return [call for call in root.calls if call.id not in canceled]


def _check_workflow_may_adopt(runtime: AgentRuntime, tree: Tree) -> None:
    """A Workflow adopts any Run of its name, but each agent decides for its own children."""
    stored, offered = tree.agents, runtime.agents
    remedy = "Put that back until the Run has ended, or cancel it."
    difference = differences.bar_to_adoption(stored, offered)
    difference = difference or differences.missing_guard(stored, offered)
    for call in () if difference or tree.undoing else tree.root.calls:
        tool, child = runtime.tools.get(call.tool_name), call.child
        if call.tool and child and not child.ending and isinstance(tool, AgentTool):
            agent = tool._runtime
            if not agent.adopts or agent.spec.version < child.agent.version:
                only_this = replace(stored[0], tools=(call.tool,)), *stored[1:]
                difference = difference or differences.first_difference(only_this, offered)
                remedy = 'Give that Agent on_change="adopt", or put it back until it has answered.'
    if difference:
        raise PurraError("config_mismatch", f"Run {tree.id} has {difference}. {remedy}")


def _check_has_each_undo(runtime: AgentRuntime, tree: Tree) -> None:
    """Not even an adoption can leave an undo without the means to finish."""
    for write in () if tree.root.ending else _writes_to_undo(tree):
        entry = undo_rules.entry_for(tree.agents, write)
        if entry and (problem := why_not_undo(runtime, tree, entry, write)):
            remedy = "Resume it with the Agent that it had, or cancel it."
            raise PurraError("config_mismatch", f"Run {tree.id} has {problem}. {remedy}")


def _writes_to_undo(tree: Tree) -> Iterator[Write]:
    """Those that an undo has begun on, and that it has yet to give a result."""
    if tree.undoing:
        for write in tree.undoing.writes:
            if (call := tree.calls.get(write.call_id)) is None or call.result is None:
                yield write
    elif isinstance(state := tree.root.program, WorkflowState) and state.undoing:
        yield from (it for it in state.undoing.writes if not tree.calls[it.call_id].is_undone)


def why_not_undo(runtime: AgentRuntime, tree: Tree, old: ToolEntry, write: Write) -> str | None:
    """Why the Agent cannot undo a write that this entry made, worded to follow "The Run has"."""
    tool = runtime.find_tool(write.path, write.tool)
    if tool is None or tool._undo_function is None:
        return f"a write to undo, but this Agent has no tool {write.tool!r} with an undo"
    if not _means_the_same(tree, jsontext.decode(write.arguments), old, tool):
        return f"a write to undo whose arguments no longer mean the same to {write.tool!r}"
    return None


async def take_over(
    runtime: AgentRuntime, tree: Tree, *, is_retry: bool = False
) -> RunReconfigured | None:
    """The event to commit before driving the Run, if it needs one. Raises one of `MISMATCHES`."""
    # A driver replays a workflow in any case. This is so that one which fails changes nothing.
    with reporting_faults(tree.id):
        is_new_code = runtime.spec.is_workflow and _has_changed(runtime, tree)
    if is_new_code or is_retry or tree.blocked:
        await check_would_drive(runtime, tree)
    else:
        check_can_drive(runtime, tree)
    with reporting_faults(tree.id):
        if runtime.spec.is_workflow or _adopts(runtime, tree, is_retry):
            agents = runtime.agents
        else:  # a price is a fact about the provider, so any Agent that fits brings it up to date
            agents = differences.with_prices_of(_brought_up_to_date(runtime, tree), runtime.agents)
    if (
        agents == tree.agents
        or (agents := await pricing.repriced(agents, tree.agents)) == tree.agents
    ):
        return None
    with reporting_faults(tree.id):
        return RunReconfigured(agents, tuple(_outdated_calls(runtime, tree, tree.root, None)))


def _adopts(runtime: AgentRuntime, tree: Tree, is_retry: bool) -> bool:
    """A retry is a new Run, so it takes the Agent's settings even if that has not opted in."""
    wants_to = is_retry or (runtime.adopts and _has_changed(runtime, tree))
    return wants_to and _why_not(runtime, tree) is None


def _brought_up_to_date(runtime: AgentRuntime, tree: Tree) -> tuple[AgentSpec, ...]:
    """The Run's own Agents, with the three things that even an Agent which fits it may change.

    A higher version keeps lower ones from adopting it. A default that no schema shows is no reason
    to refuse the Run, but an open call that relied on its old value must not go on. A new hook or
    review guards the Runs that have already begun, too.
    """
    agents = differences.with_defaults_of(tree.agents, runtime.agents)
    root, *others = differences.with_guards_of(agents, runtime.agents)
    return replace(root, version=max(root.version, runtime.spec.version)), *others


async def stranded(runtime: AgentRuntime, repository: RunRepository) -> list[Stranded]:
    """The Agent's Runs that have not ended and that it could not drive, oldest first."""
    run_ids, found = await unended(repository, runtime.spec.name), list[Stranded]()
    for start in range(0, len(run_ids), _AT_ONCE):
        checks = (_check(runtime, repository, id) for id in run_ids[start : start + _AT_ONCE])
        found += filter(None, await asyncio.gather(*checks))
    return found


async def _check(runtime: AgentRuntime, repository: RunRepository, run_id: str) -> Stranded | None:
    try:
        tree = await journals.load(repository, run_id)
        if not tree.root.stop and not tree.root.ending:  # any Agent can end a Run
            await check_would_drive(runtime, tree)
    except PurraError as error:
        if error.code in _OF_ONE_RUN:
            return Stranded(run_id, views.reason(error.code, error.message))
        if error.code != "unknown_run":  # which means that it has just been deleted
            raise
    return None


async def unended(repository: RunRepository, agent: str) -> list[str]:
    """Their ids. A Run may change its status meanwhile, so the first status is listed twice."""
    infos: dict[str, datetime] = {}
    for status in "waiting", "running", "waiting":
        listed = await list_all(repository, status=status, agent=agent)
        infos |= {info.run_id: info.created_at for info in reversed(listed)}
    return sorted(infos, key=infos.__getitem__)


def _comparable(runtime: AgentRuntime, tree: Tree) -> tuple[AgentSpec, ...]:
    """The Agent's description, with schemas made by the same rules as the Run's."""
    agents = runtime.agents  # first, since that fixes the tools
    return runtime.former_agents if tree.agents[0].schema_version == 1 else agents


def _has_changed(runtime: AgentRuntime, tree: Tree) -> bool:
    is_same = config.fingerprint(_comparable(runtime, tree)) == config.fingerprint(tree.agents)
    return not is_same or _brought_up_to_date(runtime, tree) != tree.agents


def _why_not(runtime: AgentRuntime, tree: Tree) -> str | None:
    known_as = (runtime.agents, runtime.former_agents) if tree.adopted_from else ()
    return why_not_adopt(tree, runtime.agents, [*map(config.fingerprint, known_as)])


def _outdated_calls(
    runtime: AgentRuntime, tree: Tree, run: RunState, granted: tuple[str, ...] | None
) -> Iterator[str]:
    """`granted` has the only tools that a child's new grant allows it, or is None for all."""
    for call in run.calls:
        if call.result is None and call.tool is not None and not call.is_outdated:
            tool = runtime.tools.get(call.tool_name)
            is_granted = granted is None or call.tool_name in granted
            if tool is None or not is_granted or not _may_go_on(tree, call, tool):
                yield call.id
            elif call.child and not call.child.ending and isinstance(tool, AgentTool):
                narrowed = Grant(0, tool._allowed_tools).narrow(granted)
                yield from _outdated_calls(tool._runtime, tree, call.child, narrowed)


def _may_go_on(tree: Tree, call: Call, tool: Tool) -> bool:
    old = call.tool
    assert old is not None
    was_kind = old.policy == "input", old.policy == "agent"
    if was_kind != (tool._entry().policy == "input", isinstance(tool, AgentTool)):
        return False
    if (
        call.child
        and isinstance(tool, AgentTool)
        and tool._runtime.spec.name != call.child.agent.name
    ):
        return False
    if call.is_undo:  # `check_can_drive` has checked their writes
        return True
    if isinstance(tool, AgentTool) and tree.runs[call.run_id].agent.is_workflow:
        return True  # its task may be a list of messages, which the tool's schema does not allow
    return _means_the_same(tree, call.arguments, old, tool)


def _means_the_same(tree: Tree, arguments: dict[str, Any], old: ToolEntry, tool: Tool) -> bool:
    new = tool._entry()
    if tree.agents[0].schema_version == 1:  # release 0.1 recorded no defaults beside the schema
        new = replace(tool._former_entry(), defaults=None)
    try:
        tool._bind(deepcopy(arguments))  # with no conversion: these are the ones that were approved
    except Exception:  # a type's own validator can raise anything
        return False
    return defaults.mean_the_same(arguments, old, new)
