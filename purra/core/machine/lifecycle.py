"""How any Run is interrupted, stopped and ended."""

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import children, notifications, tool_calls, waits
from purra.core.machine.state import Changes, RunState, Tree
from purra.core.values.snapshot import Status

# Decisions


def wind_down(
    tree: Tree, run: RunState, stop: private.RunStopping, may_notify: bool
) -> list[Payload]:
    """The next step of a stop: stop the children, close the open tool calls, and then end.

    The driver stops the Run's own activities meanwhile, and records `run.interrupted`. A write
    that the stop leaves uncertain is notified before the end, since nothing drives the Run after.
    """
    if run.busy or run.children:
        return children.stop(run)
    if events := tool_calls.abandon(tree, run):
        return events
    may_notify = may_notify and tree.crashes < run.agent.limits.crashes
    if may_notify and (events := notifications.announce(tree, run)):
        return events
    if stop.code == "canceled":
        return [public.RunCanceled(stop.by, run.usage)]
    return [public.RunFailed(stop.code, stop.message, run.usage, stop.pending)]


def stop_if_crashing(tree: Tree, run: RunState) -> list[Payload]:
    """Give up on a tree whose own work may be what kills each process that drives it."""
    if run.call_id is not None or tree.crashes < run.agent.limits.crashes:
        return []
    message = (
        f"The Run lost its process {tree.crashes} times in a row with nothing finished, so its own "
        "work may be the cause. Look at its last step, or raise Limits(crashes=...)."
    )
    return [private.RunStopping("interrupted", message)]


# Changes


def _recovered(tree: Tree, run: RunState, event: private.RunRecovered) -> None:
    tree.crashes += 1


def _interrupted(tree: Tree, run: RunState, event: private.RunInterrupted) -> None:
    run.must_halt = False
    for activity in list(run.activities.values()):
        activity.interrupt(tree, run)


def _stopping(tree: Tree, run: RunState, event: private.RunStopping) -> None:
    if run.ending is None:  # a host can cancel a child just as it ends
        run.stop = run.stop or event
    if run.call_id is None:
        tree.blocked = None  # any worker can end a Run
        tree.stop_codes += (event.code,)
    tree.set_status("running")


_ENDINGS: dict[type[Payload], Status] = {
    public.RunCompleted: "completed",
    public.RunFailed: "failed",
    public.RunCanceled: "canceled",
}


def _ended(tree: Tree, run: RunState, event: public.Ending) -> None:
    run.ending, run.status = event, _ENDINGS[type(event)]
    del tree.active[run.id]
    waits.drop_timers(tree, run)
    if parent := tree.parent(run):
        parent.children = [child for child in parent.children if child is not run]
        tree.revision += 1  # so that a message for it, which is on its way, is refused
    else:
        tree.ended_at = tree.now
        tree.set_status(run.status)


CHANGES: Changes = {
    private.RunRecovered: _recovered,
    private.RunInterrupted: _interrupted,
    private.RunStopping: _stopping,
    **dict.fromkeys(_ENDINGS, _ended),
}
