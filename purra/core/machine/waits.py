"""Waits: what a Run needs from the host, or from the clock, before it can go on.

A feature calls `begin` when it applies the event that opens its wait, and `end` when it applies the
event that closes it. A wait with a due time and no pending item is a timer.

A tree whose waits are all for the host is `waiting`, and gives up its lease. A tree with a timer
stays `running`. Its driver waits out an ordinary timer, but leaves a tree that has only sleeps to
whoever claims it when one is due. A pending item that expires needs no driver: `expired` is
committed like a command, by whoever first notices.
"""

import math

from purra.core.journal.public_events import Payload, RunWaiting
from purra.core.machine.state import Changes, RunState, Tree, Wait

# Decisions


def end_if_due(tree: Tree, run: RunState) -> list[Payload]:
    """The events that end the first of the Run's waits whose time has come."""
    for wait in tree.waits.values():
        is_due = wait.due_at is not None and wait.due_at <= tree.now
        if wait.run_id == run.id and (is_due or wait.due_driven_s <= tree.driven_s):
            return list(wait.when_due)
    return []


def expired(tree: Tree) -> list[Payload]:
    """The events that end each pending item whose time has come."""
    return [
        tree.wrap(wait.run_id, event)
        for wait in tree.waits.values()
        if wait.pending and wait.due_at is not None and wait.due_at <= tree.now
        if not tree.is_stopping(tree.runs[wait.run_id])
        for event in wait.when_due
    ]


def when_idle(tree: Tree) -> list[Payload]:
    """The events for a tree that cannot move, and has nothing in flight."""
    if has_timer(tree):
        return []
    # If an item of the last `run.waiting` is still open, store an empty list, or many approvals
    # would take quadratic space. `engine/reader.py` rebuilds the list for readers.
    return [RunWaiting([] if tree.listed_waits else tree.pending)]


def has_timer(tree: Tree) -> bool:
    return any(wait.pending is None for wait in tree.waits.values())


def next_due_at(tree: Tree) -> float:
    """The earliest due time that `decide` will act on, or infinity."""
    earliest = math.inf
    for wait in tree.waits.values():
        if wait.due_at is not None and not tree.runs[wait.run_id].stop:
            earliest = min(earliest, wait.due_at)
    return earliest


def rests_until(tree: Tree) -> float | None:
    """When a tree that needs no driver now will next need one, if that is up to the clock."""
    if not tree.waits or (tree.status != "waiting" and wake_at(tree) is None):
        return None
    return due_at if (due_at := next_due_at(tree)) < math.inf else None


def wake_at(tree: Tree, top: RunState | None = None) -> float | None:
    """When the first sleep ends, if the Run and those below it do nothing but sleep until then."""
    runs = {
        run.id: run for run in tree.active.values() if top is None or tree.is_within(run.id, top.id)
    }
    timers = [it for it in tree.waits.values() if it.pending is None and it.run_id in runs]
    if not all(it.is_sleep for it in timers) or any(it.busy or it.stop for it in runs.values()):
        return None
    return min((it.due_at for it in timers if it.due_at is not None), default=None)


# Changes


def begin(tree: Tree, wait: Wait) -> None:
    tree.waits[wait.key] = wait
    tree.revision += 1


def end(tree: Tree, key: str) -> None:
    """End the wait, if there is one. That lets a waiting tree run again."""
    if tree.waits.pop(key, None):
        tree.listed_waits.discard(key)
        tree.set_status("running")


def drop_timers(tree: Tree, run: RunState) -> None:
    """An ended Run has no use for its timers. An uncertain write still waits for the host."""
    for wait in list(tree.waits.values()):
        if wait.run_id == run.id and wait.pending is None:
            end(tree, wait.key)


def _waiting(tree: Tree, run: RunState, event: RunWaiting) -> None:
    if not tree.waits:
        raise ValueError("the Run waits for nothing, so it would wait for ever")
    tree.listed_waits = set(tree.waits)
    tree.set_status("waiting")


CHANGES: Changes = {RunWaiting: _waiting}
