"""What a Run does next, as a pure function of its state.

Theory of operation
===================

A Run moves only by adding events to its journal. `apply` adds one event to the state, and `decide`
looks at the state and returns the next events. Neither does any I/O or reads a clock. The driver
calls them in turn until `decide` returns nothing, commits all those events together, and only then
starts the work that they announce.

So `decide` never does anything. To call a tool, it returns `tool.started`. Applying that event adds
an *activity* to the Run, which keeps `decide` from asking again. The outcome comes back later as
another event, which settles the activity. To ask a person, it returns `approval.requested`, which
adds a *wait*. A *command* from the host ends that wait.

Recovery uses the same two functions. A new owner folds the journal, and if activities are still in
flight, it records `run.interrupted`. Then it goes on calling `decide`.

The states
----------

                    nothing is in flight, and each wait is for the host
               ┌─────────────────────────────────────────────────────────┐
               │                                                         ▼
    ───►    running  ◄──────────────── a command ─────────────────    waiting
             │   │
             │   └── run.stopping ──► (stopping) ── its work has stopped ──► failed, canceled
             │
             └────── its program has finished ─────────────────────────────► completed

"Stopping" is not a status of its own: the Run is still `running`, with `stop` set. A cancel is a
command, so it takes a waiting Run back to `running`, and from there to its end. Only the root
waits, and it does so for the whole tree.

"Asleep" is no status either. A tree that can only wait for its sleeps to end is `running`, and its
driver leaves it until the first is due. So is one that is scheduled or queued: see `admission.py`.

The order of the checks
-----------------------

The first check that has events to give wins, so this order is the behaviour that users see.

For the tree:

A. Late reports. A former owner may have reported that its write is still running. That must forbid
   the next write of every Run in the tree, so it comes before any of them moves. So does a result
   that the host has delivered, which must keep its write from running again.
B. Each Run that has not ended, parents first. A parent's stop therefore reaches its children before
   they can start more work.
C. If no Run can move, and nothing is in flight, the tree waits. A blocked one stays `running`.

For one Run, in step B:

1. Interrupted activities. A model call that was cut off is charged before anything else, so that
   the usage in the Run's ending, and every later budget check, includes it.
2. A stop. It comes before a finished answer, since a cancel that was committed first has been
   promised to the host. A stopping Run starts nothing, so it never gets past this check. Nor
   does one that must halt its activities in order to sleep, or the halt could hit newer ones.
3. Finished work. An answer that is already paid for completes the Run, even if the deadline passed
   while it was on its way.
4. The deadline, and then too many crashes in a row. Both come before any new work, so that a Run
   that must stop spends nothing more.
5. Waits that are due. They come before the program, so that it never acts on an expired wait.
6. Notifications of its pending items, and then the program's next work. Each `program.py`
   gives the order of its own checks. If there is any such work, the hook `setup` goes ahead of it.
   A child does none until a workflow above it is known to want it.
"""

from collections.abc import Container

from purra.core.journal.public_events import Payload
from purra.core.machine import deadlines, lifecycle, notifications, setups, uncertain_writes, waits
from purra.core.machine.state import RunState, Tree


def decide(
    tree: Tree, *, may_write: bool = True, set_up: Container[str] | None = None
) -> list[Payload]:
    """The next events. Apply them and ask again, until there are none.

    With `may_write=False`, a write that is ready to start is held back, and the tree does not wait.
    The driver asks for that while it has no thread to run the write on. `set_up` has the ids of
    the Runs whose `setup` has run under this driver. It is None if that has no Agent's code.
    """
    if tree.status != "running" or not (tree.is_admitted or tree.root.stop):
        return []
    for run in tree.active.values():  # A
        if run.calls and (events := uncertain_writes.act_on_reports(run)):
            return _wrapped(tree, run, events)
    busy = not may_write  # a write that is held back counts as work, so the tree must not wait
    for run in tree.active.values():  # B
        if events := _decide_for_run(tree, run, may_write, set_up):
            return events
        busy = busy or run.busy
    return [] if busy or tree.blocked else waits.when_idle(tree)  # C


def _decide_for_run(
    tree: Tree, run: RunState, may_write: bool, set_up: Container[str] | None
) -> list[Payload]:
    if run.activities and (activity := run.interrupted_activity):  # 1
        return _wrapped(tree, run, activity.events_after_interruption(tree, run))
    if run.stop:  # 2
        return _wrapped(tree, run, lifecycle.wind_down(tree, run, run.stop, set_up is not None))
    if run.must_halt:
        return []
    if events := (
        run.program.conclude(tree, run)  # 3
        or deadlines.stop_if_passed(tree, run)  # 4
        or lifecycle.stop_if_crashing(tree, run)
        or waits.end_if_due(tree, run)  # 5
    ):
        return _wrapped(tree, run, events)
    if run.call_id and tree.root.program.holds_back_children:
        return []
    if not tree.hooks:
        return _wrapped(tree, run, run.program.advance(tree, run, may_write))  # 6
    work = notifications.announce(tree, run) or run.program.advance(tree, run, may_write)
    setup_events = setups.before_work(tree, run, set_up or ()) if work else None
    return _wrapped(tree, run, work) if setup_events is None else setup_events


def _wrapped(tree: Tree, run: RunState, events: list[Payload]) -> list[Payload]:
    return events if run.call_id is None else [tree.wrap(run.id, it) for it in events]
