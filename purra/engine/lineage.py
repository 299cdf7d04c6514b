"""Links a retry, a fork or an undo to the Run before it.

`core/machine/lineage.py`, `forks.py` and `undo/rules.py` have the rules.
"""

from functools import partial

from purra.core.journal.private_events import RunLinked, RunStopping, RunUndoing
from purra.core.journal.public_events import Payload
from purra.core.machine import erasure, forks, lineage, views
from purra.core.machine.state import Tree
from purra.core.machine.undo import rules as undo_rules
from purra.core.values.errors import PurraError
from purra.engine import commanding, history, journals, sessions, undone_writes
from purra.repositories.abilities import marks_deletions
from purra.repositories.protocol import RunRepository


async def link(repository: RunRepository, tree: Tree) -> None:
    """Record a new Run in the journal of the Run before it, or else stop it.

    Its creator does this, or after a crash its first driver. Were it done before creating the Run,
    a crash between the two would leave a Run that could never be followed.
    """
    outcome: Payload = RunLinked()
    await _mark_if_it_may_quote_a_deleted_run(repository, tree)
    try:
        await _record(repository, tree)
    except PurraError as error:
        if error.code not in lineage.REFUSALS:
            raise
        outcome = RunStopping(error.code, error.message)
    await commanding.commit_command(
        repository, tree.id, lambda now: [outcome] if lineage.must_link(now) else []
    )


async def _mark_if_it_may_quote_a_deleted_run(repository: RunRepository, tree: Tree) -> None:
    """A deletion that came after its copies were read, and before it was stored, has missed it."""
    fork = tree.rewound
    is_branch = fork and tree.session is not None and not fork.abandoned
    if not marks_deletions(repository) or (is_branch and not tree.retry_of):
        return
    try:
        for run_id in erasure.quoted_runs(tree):
            await repository.head(run_id)
        is_after_a_deletion = await repository._follows_deleted(views.origin(tree) or "")
        if not is_after_a_deletion or await _has_current_history(repository, tree):
            return
    except PurraError as error:
        if error.code != "unknown_run":
            raise
    await repository._mark_follows_deleted(tree.id)


async def _has_current_history(repository: RunRepository, tree: Tree) -> bool:
    """Whether it is a session's fork whose copy is what it would be now, with no deleted text."""
    if not tree.rewound or tree.retry_of or tree.session is None:
        return False
    origin = await journals.load(repository, tree.rewound.origin)
    return list(tree.rewound.history) == await history.at_start_of(repository, origin)


async def _record(repository: RunRepository, tree: Tree) -> None:
    try:
        await _check_no_undo_came_first(repository, tree)
        if tree.retry_of:
            await _link_retry(repository, tree, tree.retry_of)
        elif fork := tree.rewound:
            await _check_is_next_in_session(repository, tree, fork.origin, fork.session_last)
            command = partial(forks.record, fork=tree)
            await commanding.commit_command(repository, fork.lineage_last, command)
            await _check_no_undo_came_first(repository, tree)
        elif tree.undoing:
            command = partial(undo_rules.record, undo=tree)
            for run_id in undo_rules.recorders(tree.undoing):
                await commanding.commit_command(repository, run_id, command)
            await _check_no_fork_came_first(repository, tree, tree.undoing)
    except PurraError as error:
        if error.code != "unknown_run":
            raise
        if tree.undoing:
            raise undo_rules.refusal(tree) from None
        # The Run before it was deleted, and with it the record of any other that followed it while
        # this one was being made. Holding the session does not help, since that began only later.
        raise PurraError(
            "already_retried" if tree.retry_of else "already_forked",
            f"A Run that {tree.id} follows was deleted before that could begin, and "
            "another may have made its writes. Submit a new Run.",
        ) from None


async def _check_no_undo_came_first(repository: RunRepository, tree: Tree) -> None:
    """The undo of a write that a fork has copied need not follow the same Run as the fork does."""
    try:
        is_overtaken = await undone_writes.knows_an_undone_write(repository, tree)
    except PurraError as error:
        if error.code not in ("run_active", "outcome_uncertain"):  # that undo is not over
            raise
        is_overtaken = True
    if is_overtaken:
        raise PurraError(
            "already_undone" if tree.retry_of else "already_forked",
            f"A write that {tree.id} knows had an undo before that Run could begin. Fork the "
            "earlier Run instead.",
        )


async def _check_no_fork_came_first(
    repository: RunRepository, undo: Tree, plan: RunUndoing
) -> None:
    try:
        for run_id, its in plan.homes.items():
            home = await journals.load(repository, run_id)
            await undone_writes.check_no_fork_knows(repository, home, set(its.call_ids))
    except PurraError as error:
        raise undo_rules.refusal(undo) if error.code == "run_active" else error from None


async def _link_retry(repository: RunRepository, retry: Tree, origin: str) -> None:
    if retry.is_admitted:
        await _check_is_next_in_session(repository, retry, origin, origin)
    await commanding.commit_command(repository, origin, partial(lineage.record_retry, retry=retry))


async def _check_is_next_in_session(
    repository: RunRepository, tree: Tree, origin: str, expected: str | None
) -> None:
    """Another Run may have come and gone while this one was being created."""
    before = tree.session and await sessions.last_holder(repository, tree.session, before=tree.id)
    if before and before.run_id != expected:
        await repository.head(expected or origin)  # which raises if it has been deleted instead
        raise lineage.moved_on(tree.session, origin, before.run_id)
