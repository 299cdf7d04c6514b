"""Whether an Agent can drive a stored Run, and the event with which it takes one over."""

import asyncio
from collections.abc import Iterator
from datetime import datetime

from msgspec.structs import replace

from purra.core.journal.errors import reporting_faults
from purra.core.journal.private_events import RunReconfigured
from purra.core.machine import views
from purra.core.machine.adoption import why_not_adopt
from purra.core.machine.state import Call, RunState, Tree
from purra.core.values import config, defaults, differences
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import Stranded
from purra.engine import journals
from purra.engine.runtime import AgentRuntime, AgentTool
from purra.repositories.protocol import RunRepository
from purra.tools.base import Tool

_PAGE, _AT_ONCE = 1000, 32
# The errors that keep one Run from being driven, and say nothing about the others.
_OF_ONE_RUN = frozenset({"config_mismatch", "run_too_new", "store_damaged", "internal_error"})


def check_can_drive(runtime: AgentRuntime, tree: Tree) -> None:
    """Raise `config_mismatch`, unless the Agent fits the Run or may adopt it."""
    with reporting_faults(tree.id):
        agents = _comparable(runtime, tree)
        difference = differences.first_difference(tree.agents, agents)
        if difference and (remedy := _why_not(runtime, tree, adopts=runtime.adopts)):
            difference = differences.bar_to_adoption(tree.agents, agents) or difference
            raise PurraError("config_mismatch", f"Run {tree.id} has {difference}. {remedy}")


def take_over(
    runtime: AgentRuntime, tree: Tree, *, is_retry: bool = False
) -> RunReconfigured | None:
    """The event to commit before driving the Run, if it needs one. Raises `config_mismatch`.

    A retry is a new Run, so it always takes the Agent's instructions and limits.
    """
    check_can_drive(runtime, tree)
    agents, stored = runtime.agents, tree.agents
    is_newer = agents[0].version > stored[0].version
    with reporting_faults(tree.id):
        wants_to = is_retry or (runtime.adopts and (is_newer or _has_changed(runtime, tree)))
        if wants_to and agents != stored and not _why_not(runtime, tree, adopts=True):
            return RunReconfigured(agents, tuple(_outdated_calls(runtime, tree, tree.root)))
    if is_newer:  # it changes nothing else, but a lower version can no longer adopt the Run
        return RunReconfigured((replace(stored[0], version=agents[0].version), *stored[1:]))
    return None


async def stranded(runtime: AgentRuntime, repository: RunRepository) -> list[Stranded]:
    """The Agent's Runs that have not ended and that it could not drive, oldest first."""
    run_ids, found = await _unended(repository, runtime.spec.name), list[Stranded]()
    for start in range(0, len(run_ids), _AT_ONCE):
        checks = (_check(runtime, repository, id) for id in run_ids[start : start + _AT_ONCE])
        found += filter(None, await asyncio.gather(*checks))
    return found


async def _check(runtime: AgentRuntime, repository: RunRepository, run_id: str) -> Stranded | None:
    try:
        tree = await journals.load(repository, run_id)
        if not tree.root.stop and not tree.root.ending:  # any Agent can end a Run
            check_can_drive(runtime, tree)
    except PurraError as error:
        if error.code in _OF_ONE_RUN:
            return Stranded(run_id, views.reason(error.code, error.message))
        if error.code != "unknown_run":  # which means that it has just been deleted
            raise
    return None


async def _unended(repository: RunRepository, agent: str) -> list[str]:
    """A Run may change its status meanwhile, so the first status is listed again at the end."""
    infos: dict[str, datetime] = {}
    for status in "waiting", "running", "waiting":
        after = None
        while page := await repository.list_runs(
            status=status, agent=agent, limit=_PAGE, after=after
        ):
            infos |= {info.run_id: info.created_at for info in reversed(page)}
            after = page[-1].run_id
    return sorted(infos, key=infos.__getitem__)


def _comparable(runtime: AgentRuntime, tree: Tree) -> tuple[AgentSpec, ...]:
    """The Agent's description, with schemas made by the same rules as the Run's."""
    agents = runtime.agents  # first, since that fixes the tools
    return runtime.former_agents if tree.agents[0].schema_version == 1 else agents


def _has_changed(runtime: AgentRuntime, tree: Tree) -> bool:
    agents = _comparable(runtime, tree)
    is_same = config.fingerprint(agents) == config.fingerprint(tree.agents)
    return not is_same or differences.has_changed_default(tree.agents, agents)


def _why_not(runtime: AgentRuntime, tree: Tree, *, adopts: bool) -> str | None:
    known_as = (runtime.agents, runtime.former_agents) if tree.former_configs else ()
    return why_not_adopt(tree, runtime.agents, [*map(config.fingerprint, known_as)], adopts=adopts)


def _outdated_calls(runtime: AgentRuntime, tree: Tree, run: RunState) -> Iterator[str]:
    for call in run.calls:
        if call.result is None and call.tool is not None and not call.is_outdated:
            tool = runtime.tools.get(call.tool_name)
            if tool is None or not _may_go_on(tree, call, tool):
                yield call.id
            elif call.child and not call.child.ending and isinstance(tool, AgentTool):
                yield from _outdated_calls(tool._runtime, tree, call.child)


def _may_go_on(tree: Tree, call: Call, tool: Tool) -> bool:
    old = call.tool
    assert old is not None
    new = tool._former_entry() if tree.agents[0].schema_version == 1 else tool._entry()
    was_kind = old.policy == "input", old.policy == "agent"
    if was_kind != (new.policy == "input", isinstance(tool, AgentTool)):
        return False
    try:
        tool._bind(call.arguments)  # with no conversion: these are the ones that were approved
    except Exception:  # a type's own validator can raise anything
        return False
    return defaults.mean_the_same(call.arguments, old, new)
