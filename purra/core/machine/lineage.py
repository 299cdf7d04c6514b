"""Lineages: the rules of a retry, and those that it shares with a fork and an undo.

A retry takes the place of a Run that failed or was canceled. It inherits its origin's events, less
those of the stop, so it needs nothing else from it, and outlives its deletion. The origin records
that it has been retried, so that nothing can repeat its open calls if the retry is deleted instead.
"""

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine import admission, children, phases, waits
from purra.core.machine.state import Changes, RunState, Tree
from purra.core.values.budgets import Allowance, Spend
from purra.core.values.config import digest
from purra.core.values.errors import PurraError

# The codes with which a retry, fork or undo stops, before any work, if it cannot take its place.
REFUSALS = frozenset(
    {"already_retried", "already_forked", "already_undone", "undo_overtaken", "session_moved_on"}
)

# Decisions


def retry_id(origin: Tree) -> str:
    """The same each time, but not for a later Run that reuses the origin's id."""
    return digest(["retry", origin.id, origin.created_at])[:24]


def check_may_retry(origin: Tree) -> None:
    check_was_stopped(origin)
    _check_is_last(origin)
    check_took_its_place(origin)
    check_outcomes_are_known(origin)
    origin.root.program.check_may_retry(origin)


def check_has_ended(tree: Tree, code: str = "run_active") -> None:
    if tree.root.ending is None:
        raise PurraError(code, f"Run {tree.id} is still {tree.status}. Let it end, or cancel it.")


def check_was_stopped(origin: Tree) -> None:
    check_has_ended(origin)
    if origin.status == "completed":
        message = f"Run {origin.id} completed, so there is nothing to retry. Submit a new Run."
        raise PurraError("run_completed", message)


def check_outcomes_are_known(tree: Tree) -> None:
    if tree.pending:
        message = f"Run {tree.id} has a write whose outcome is unknown. Reconcile it first."
        raise PurraError("outcome_uncertain", message)


def check_took_its_place(origin: Tree) -> None:
    """A retry or a fork of a Run that was refused would do the work that it was refused."""
    if code := _refusal(origin):
        message = f"Run {origin.id} could not take the place of another. Go back to that one."
        raise PurraError(code, message)


def must_link(tree: Tree) -> bool:
    return tree.has_predecessor and not (tree.is_linked or _refusal(tree))


def moved_on(session: str | None, origin_id: str, later_id: str) -> PurraError:
    return PurraError(
        "session_moved_on",
        f"The session {session!r} has gone on since Run {origin_id}, with Run {later_id}. "
        "Submit a new message instead.",
    )


def record_retry(origin: Tree, *, retry: Tree) -> list[Payload]:
    """The command that lets `retry` begin. Only one Run ever gets that far, even under one id."""
    event = private.RunRetried(retry.id, retry.created_at)
    if origin.retried_by == event or retry_id(origin) != retry.id:
        return []
    _check_is_last(origin)
    return [event]


def has_no_turn(tree: Tree) -> bool:
    """Whether it adds nothing to its session: it never began, or its retry has its messages."""
    return bool(tree.retried_by or _refusal(tree) or (tree.root.ending and not tree.is_admitted))


def _refusal(tree: Tree) -> str | None:
    """The code, if it is a retry, fork or undo that could not take its place, even if canceled."""
    codes = tree.stop_codes if tree.has_predecessor else ()
    return next((it for it in codes if it in REFUSALS), None)


def _check_is_last(origin: Tree) -> None:
    if origin.retried_by:
        raise PurraError(
            "already_retried",
            f"Run {origin.id} was retried by a Run that has since been deleted, and whose writes "
            "another retry could repeat. Submit a new Run.",
        )
    has_undo = origin.undone_by or any(type(it) is private.RunUndone for it in origin.followed_by)
    if has_undo or any(write.is_undone for write in origin.root.writes):
        raise already_undone(origin)
    if origin.followed_by:
        raise already_forked(origin)


def already_undone(origin: Tree) -> PurraError:
    remedy = "Submit" if origin.root.agent.is_workflow else "Fork it instead, or submit"
    return PurraError(
        "already_undone",
        f"The next steps of Run {origin.id} may rely on writes that have had an undo. {remedy} a "
        "new Run.",
    )


def already_forked(origin: Tree) -> PurraError:
    return PurraError(
        "already_forked",
        f"The lineage of Run {origin.id} has gone on in a fork, whose writes a retry could repeat. "
        "Fork it instead.",
    )


# Changes


def _continued(tree: Tree, root: RunState, event: private.RunContinued) -> None:
    tree.retry_of, tree.asked_at, tree.crashes = event.origin, event.asked_at, 0
    if tree.first_id is None:
        tree.first_id, tree.first_created_at = event.origin, event.asked_at
    for key in list(tree.waits):
        if key not in tree.calls and key != admission.START:  # the pauses that followed failures
            waits.end(tree, key)
    for run in tree.active.values():
        run.program.reset_for_retry(run)
        run.allowance = Allowance._make(max(0, it) for it in run.spent.left_of(run.allowance))
        run.spent = Spend()
        used_s = 0 if event.budgets else event.driven_s.get(run.call_id or "", 0)
        run.idle_s = tree.driven_s - used_s
        for call in run.calls:
            # It is asked for again, since a decision or a result would be sent to the other Run.
            if call.phase in ("asking", "external"):
                phases.set_phase(tree, call.id, "ready")
    for call in tree.calls.values():  # not only the open ones, since a workflow can reopen a child
        parent_call_id = tree.runs[call.run_id].call_id
        asked_by = f"{event.origin}.{parent_call_id}" if parent_call_id else event.origin
        call.first_run_id = call.first_run_id or asked_by
    if event.budgets:
        root.set_budgets(event.budgets)
        children.share_again(tree, root)


def _retried(tree: Tree, run: RunState, event: private.RunRetried) -> None:
    tree.retried_by = event


def _linked(tree: Tree, run: RunState, event: private.RunLinked) -> None:
    tree.is_linked = True


CHANGES: Changes = {
    private.RunContinued: _continued,
    private.RunRetried: _retried,
    private.RunLinked: _linked,
}
