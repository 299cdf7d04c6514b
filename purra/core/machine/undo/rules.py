"""Which writes an undo may take back, and how each is undone at most once.

A write's *home* is the Run that made it, or that Run's last retry, which inherited it. Before an
undo may begin, the home of each of its writes records it. So whoever plans another undo, or a fork,
finds every undo that may have touched a write, and reads in those what they did. If one has been
deleted, nobody can tell, and that write is never undone again.

An undo is also a link in its lineage's chain, as a fork is, so that no other Run of it is active.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine import forks, lineage
from purra.core.machine.state import Call, Changes, RunState, Tree
from purra.core.values.config import AgentSpec, ToolEntry, digest
from purra.core.values.errors import PurraError, invalid

# What has become of a write that an undo was to take back. It is unknown if that undo is deleted.
Fate = Literal["undone", "unknown"]

# Decisions


def undo_id(target: Tree) -> str:
    """The same each time, but not for a later Run that reuses the target's id."""
    return digest(["undo", target.id, target.created_at])[:24]


def check_may_undo(target: Tree) -> None:
    if target.undoing:
        raise invalid(f"Run {target.id} is an undo, which cannot be undone. Submit a new Run.")
    check_is_over(target)
    lineage.check_took_its_place(target)
    check_was_not_retried(target)


def check_was_not_retried(target: Tree) -> None:
    if retry := target.retried_by:
        message = (
            f"Run {target.id} has gone on as Run {retry.run_id}, which has its writes. Undo that "
            "one. If it has been deleted, check the writes by hand."
        )
        raise PurraError("already_retried", message)


def check_is_over(tree: Tree) -> None:
    lineage.check_has_ended(tree)
    lineage.check_outcomes_are_known(tree)


def describe(home: Tree, call: Call) -> private.Write:
    """A completed write, with all that its undo needs."""
    above = (it.call_id for it in home.path_to_root(home.runs[call.run_id]))
    path = tuple(home.calls[id].tool_name for id in above if id)[::-1]
    content = call.content if call.content_before_sleep is None else call.content_before_sleep
    return private.Write(call.id, call.tool_name, call.request.arguments, content or "", path)


def entry_for(agents: tuple[AgentSpec, ...], write: private.Write) -> ToolEntry | None:
    """The description of the write's tool among these Agents, if they have it."""
    agent: AgentSpec | None = agents[0]
    for name in (*write.path, write.tool):
        entry = next((it for it in agent.tools if it.name == name), None) if agent else None
        agent = agents[entry.child.agent] if entry and entry.child else None
    return entry


def attempted(undo: Tree) -> Iterator[tuple[private.Write, bool]]:
    """Each write that it has undone, with True, or may have, with False."""
    for write in undo.undoing.writes if undo.undoing else ():
        if call := undo.calls.get(write.call_id):
            if call.has_succeeded:
                yield write, True
            elif call.phase == "uncertain":
                yield write, False


def fates(home: Tree, undos: Sequence[Tree | None]) -> dict[str, Fate]:
    """By call id. `undos` has each Run that `home` has recorded, or None if it has been deleted."""
    found: dict[str, Fate] = {it.id: "undone" for it in home.root.writes if it.is_undone}
    for record, undo in zip(home.undone_by, undos, strict=True):
        if undo is None:
            found |= {id: "unknown" for id in record.call_ids if id not in found}
        else:
            check_is_over(undo)
            found |= {write.call_id: "undone" for write, _ in attempted(undo)}
    return found


def recorders(plan: private.RunUndoing) -> list[str]:
    """The Runs that must record the undo. The last of the lineage is first, to settle any race."""
    return list(dict.fromkeys([plan.lineage_last, *plan.homes]))


def record(tree: Tree, *, undo: Tree) -> list[Payload]:
    """The command by which one of the `recorders` lets `undo` begin, unless it has moved on."""
    plan = undo.undoing
    assert plan is not None
    home, is_next = plan.homes.get(tree.id), tree.id == plan.lineage_last
    event = private.RunUndone(undo.id, undo.created_at, home.call_ids if home else (), is_next)
    if event in tree.undone_by or event in tree.followed_by:
        return []
    is_overtaken = is_next and len(forks.followers(tree)) != plan.follower_count
    if home and not is_overtaken:
        is_same_run = all(id in tree.calls for id in home.call_ids)
        is_overtaken = len(tree.undone_by) != home.undo_count or not is_same_run
    if is_overtaken:
        raise refusal(undo)
    return [event]


def refusal(undo: Tree) -> PurraError:
    return PurraError(
        "undo_overtaken",
        f"Its lineage changed at the same moment as the undo {undo.id} was made, so that has done "
        "nothing. Retry it, to plan again.",
    )


# Changes


def undoing(tree: Tree, event: private.RunUndoing) -> None:
    tree.undoing, tree.first_id = event, event.lineage_first
    tree.first_created_at = event.lineage_first_created_at


def _undone(tree: Tree, run: RunState, event: private.RunUndone) -> None:
    tree.undone_by += (event,) if event.call_ids else ()
    tree.followed_by += (event,) if event.is_next else ()


CHANGES: Changes = {private.RunUndone: _undone}
