"""Deploys: which Agents may drive a Run, and what happens when other ones adopt it.

An Agent that meets all of a Run's `requirements` may always drive it. Any other must adopt it, and
that goes one way, so that the old workers of a rolling deploy cannot take Runs back. The engine
says which open calls are outdated, since that takes the tools' code.
"""

from collections.abc import Collection, Sequence
from typing import get_args

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.machine import children, phases, setups
from purra.core.machine.state import Call, Changes, RunState, Tree
from purra.core.values import config
from purra.core.values.config import AgentSpec, Policy, ToolEntry
from purra.core.values.differences import bar_to_adoption, missing_guard

_BLOCKED = "blocked "
_GO_BACK = "Resume it with the Agent that it had, or cancel it."
_CHILD_STOP = private.RunStopping(
    "tool_changed", "The tool that started this sub-agent has changed."
)

# Decisions


def why_not_adopt(
    tree: Tree, agents: Sequence[AgentSpec], fingerprints: Collection[str]
) -> str | None:
    """The remedy, if these Agents may not adopt the Run. They are known by these `fingerprints`."""
    if bar_to_adoption(tree.agents, agents):
        return f"No Agent can adopt that change. {_GO_BACK}"
    ours, its = agents[0].version, tree.agents[0].version
    was_ours = ours == its and any(it in tree.adopted_from for it in fingerprints)
    if ours < its or was_ours:
        cause = "It was adopted away from this Agent" if was_ours else f"It is at version {its}"
        return (
            f'{cause}. Leave it to a newer worker, or pass on_change="adopt" and version={its + 1}.'
        )
    if ours == its and missing_guard(tree.agents, agents):
        return f'To go on without it, pass on_change="adopt" and version={its + 1}.'
    return None


def stored_config(tree: Tree) -> str:
    """A blocked Run has its own, so that a worker can skip it, yet still find the unmarked ones."""
    own = config.stored_config(tree.agents, tree.adopted_from)
    return _BLOCKED + own if tree.blocked else own


def is_same_config(one: str, other: str) -> bool:
    """Whether two stored configs are the same, but for a mark that a Run is blocked."""
    return one.removeprefix(_BLOCKED) == other.removeprefix(_BLOCKED)


# Changes


def _reconfigured(tree: Tree, run: RunState, event: private.RunReconfigured) -> None:
    # A workflow may go back to its former code, since a replay says whether that still fits.
    if event.agents[0].version > tree.agents[0].version or run.agent.is_workflow:
        tree.adopted_from = ()
    elif (former := config.fingerprint(tree.agents)) != config.fingerprint(event.agents):
        tree.adopted_from += (former,)
    if _reviews(event.agents) - _reviews(tree.agents):  # a new one must see each unstarted call
        for call in tree.calls.values():
            call.review = call.review if call.attempts or call.result else None
    tree.agents = event.agents
    _note_hooks(tree, run, event)
    _note_change(tree)
    _hand_over(tree, run, event.agents[0], frozenset(event.outdated))
    for parent in tree.active.values():
        children.leave_enough_to_finish(parent)


def _reviews(agents: Sequence[AgentSpec]) -> set[tuple[str, str | None]]:
    """Each by its Agent's name, and its tool's if it is not a hook."""
    of_tools = {(it.name, tool.name) for it in agents for tool in it.tools if tool.has_review}
    return {*of_tools, *((it.name, None) for it in agents if "review" in it.hooks)}


def _hand_over(tree: Tree, run: RunState, agent: AgentSpec, outdated: Collection[str]) -> None:
    tools = {tool.name: tool for tool in agent.tools}
    for call in run.calls:
        if call.result is not None or call.tool is None or call.is_outdated:
            continue
        if call.id in outdated:
            _outdate(tree, call)
            continue
        if call.tool_name not in tools:
            raise ValueError("a call goes on, though its tool is gone")
        was_write, call.tool = call.is_write, _stricter(call.tool, tools[call.tool_name])
        if call.is_write and not was_write:
            call.attempts = 0  # so that its claim adds it to the Run's writes
        if (child := call.child) and (grant := call.tool.child) and not child.ending:
            allowed = grant.narrow(child.request.allowed_tools)
            child.request = replace(child.request, allowed_tools=allowed)
            _hand_over(tree, child, children.agent_for(tree, grant), outdated)
    setups.set_agent(tree, run, agent)


def _outdate(tree: Tree, call: Call) -> None:
    """`tool_calls.advance` then fails it, or leaves it to the host if it may have happened."""
    call.is_outdated = True
    if call.phase == "asking":
        phases.set_phase(tree, call.id, "ready")
    elif call.child and not call.child.ending:
        call.child.stop = call.child.stop or _CHILD_STOP


def _stricter(old: ToolEntry, new: ToolEntry) -> ToolEntry:
    """An open call's entry. Whether it needs a plan was settled when its turn began."""
    policies = get_args(Policy)  # from the laxest to the strictest
    is_laxer = new.policy in policies and policies.index(new.policy) < policies.index(old.policy)
    return replace(
        new,
        policy=old.policy if is_laxer else new.policy,
        idempotent=old.idempotent and new.idempotent,
        requires_planning=old.requires_planning,
    )


def _blocked(tree: Tree, run: RunState, event: private.RunBlocked) -> None:
    if not run.stop:  # a cancel may have landed first, and any worker can end a Run
        tree.blocked = event
        tree.blocked_before += (event,)
    _note_change(tree)


def _unblocked(tree: Tree, run: RunState, event: private.RunUnblocked) -> None:
    tree.blocked, tree.blocked_before = None, ()
    _note_change(tree)


def _note_hooks(tree: Tree, run: RunState, event: object) -> None:
    tree.hooks = frozenset(name for agent in tree.agents for name in agent.hooks)


def _note_change(tree: Tree) -> None:
    tree.has_changed_config = True
    tree.revision += 1


CHANGES: Changes = {
    private.RunGuarded: _note_hooks,
    private.RunReconfigured: _reconfigured,
    private.RunBlocked: _blocked,
    private.RunUnblocked: _unblocked,
}
