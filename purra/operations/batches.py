"""Approves, rejects, cancels and deletes many Runs, which are named or matched by a filter.

Every Run is chosen before any is changed, and is then addressed by its full id. So an action never
reaches a Run or a call that has come to match since. An error with one does not stop the rest.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypeVar

from purra.core.journal.errors import UNREADABLE
from purra.core.values.errors import PurraError, invalid
from purra.core.values.pending import Pending
from purra.core.values.snapshot import ENDED, RunInfo, RunSnapshot, Status
from purra.engine import journals
from purra.operations.lookup import calls_under, find_root, find_run, root_id
from purra.operations.pending_items import ItemSelection, pending_page, with_details
from purra.operations.selection import Selection, each_run
from purra.process import clock
from purra.repositories.abilities import deleting_many, marks_deletions
from purra.repositories.protocol import RunRepository
from purra.run import Run, Session

T = TypeVar("T")
# It is given the Run's id, or the prefix that led to no Run.
OnError = Callable[[str, PurraError], None]

_ACTIVE: tuple[Status, ...] = ("running", "waiting")
_GENERATED_ID = re.compile("[0-9a-f]{24}")


async def for_each(
    items: Iterable[tuple[str, T]], act: Callable[[T], Awaitable[object]], on_error: OnError
) -> None:
    """Act on each item in turn. Each comes with the id of its Run."""
    for run_id, item in items:
        try:
            await act(item)
        except PurraError as error:
            on_error(run_id, error)


# Named Runs


async def find_each(
    prefixes: Iterable[str], find: Callable[[str], Awaitable[str]], on_error: OnError
) -> list[str]:
    """The whole ids, each once."""
    run_ids: dict[str, None] = {}

    async def add(prefix: str) -> None:
        run_ids[await find(prefix)] = None

    await for_each(((it, it) for it in prefixes), add, on_error)
    return list(run_ids)


async def names_several_runs(repository: RunRepository, ids: Sequence[str]) -> bool:
    """Tell `RUN RUN...` from `RUN [CALL]`. A second id that can be a call's is one.

    Several Runs go by their whole ids, so that a mistyped call cannot decide for another Run.
    """
    if len(ids) < 2:
        return False
    first, second, *others = ids
    calls, is_run = await _calls_of(repository, first), await run_exists(repository, second)
    is_call = bool(second) and any(call_id.startswith(second) for call_id in calls or ())
    if others:
        if is_call and not is_run:
            raise invalid("Give one Run and one of its calls, or the whole ids of several Runs.")
        if calls is not None and not any([await run_exists(repository, it) for it in ids[1:]]):
            raise invalid(
                f"Nothing after {first!r} is a Run's whole id, so nothing was changed. "
                "Give whole ids, and quote any text that has spaces."
            )
        return True
    if second and calls is not None and not (is_call or is_run):
        raise PurraError(
            "unknown_call",
            f"Run {first} has no tool call {second!r}, and no Run has that whole id. "
            "Take the id from the pending items.",
        )
    return is_run and not is_call


async def _calls_of(repository: RunRepository, prefix: str) -> list[str] | None:
    """None if that Run is missing or unreadable, which is reported when it is to be decided."""
    try:
        run = await find_run(repository, prefix)
        return calls_under(await run._root.load(), run.id)
    except PurraError as error:
        if error.code == "storage_failed":
            raise
        return None


async def open_one_of_several(repository: RunRepository, run_id: str) -> Run[Any]:
    """Open a Run by its whole id. If that is only a prefix, the error says so."""
    try:
        return await Run.open(repository, run_id)
    except PurraError as error:
        if error.code != "unknown_run":
            raise
        if run_id and await repository.list_runs(prefix=run_id, limit=1):
            raise _not_whole(run_id) from None
        raise


def _not_whole(prefix: str) -> PurraError:
    message = f"No Run has the whole id {prefix!r}. When you name several, give each id whole."
    return PurraError("unknown_run", message)


async def run_exists(repository: RunRepository, run_id: str) -> bool:
    try:
        await Run.open(repository, run_id)
    except PurraError as error:
        if error.code != "unknown_run":
            raise
        return False
    return True


# Filters


@dataclass(frozen=True)
class Matched:
    """The Runs that a filter matched, newest first, and when the store's newest was created."""

    runs: list[RunInfo]
    newest_at: datetime | None


async def match_approvals(repository: RunRepository, selection: ItemSelection) -> list[Pending]:
    """The calls that wait for approval. One that has expired is as good as rejected already."""
    _check_narrows(selection, ItemSelection())
    items, _ = await pending_page(repository, replace(selection, kinds=("approval",)), None, None)
    now = clock.now()
    open_items = [it for it in items if not it.expires_at or it.expires_at.timestamp() > now]
    return [await with_details(repository, it) for it in open_items]


async def match_active(repository: RunRepository, selection: Selection) -> Matched:
    """The Runs that can be canceled."""
    _check_narrows(selection, Selection())
    if ended := [status for status in selection.statuses if status in ENDED]:
        raise invalid(f"A {ended[0]} Run cannot be canceled. Give --status running or waiting.")
    return await match_runs(repository, replace(selection, statuses=selection.statuses or _ACTIVE))


async def match_runs(repository: RunRepository, selection: Selection) -> Matched:
    _check_narrows(selection, Selection())
    newest = await repository.list_runs(limit=1)
    runs = {info.run_id: info async for info in each_run(repository, selection)}
    return Matched(list(runs.values()), newest[0].created_at if newest else None)


def _check_narrows(selection: Selection | ItemSelection, everything: object) -> None:
    """Refuse an empty filter or value, which is most likely an unset shell variable."""
    if selection == everything:
        raise invalid("Give the id of a Run, or a filter such as --label NAME=VALUE.")
    for name, value in vars(selection).items():
        if value == "":
            raise invalid(f"--{name} is empty. Give it a value, or leave it out.")


async def still_stored(repository: RunRepository, matched: Matched, on_error: OnError) -> list[str]:
    """The ids of the Runs that matched, except any id that a new Run has reused since."""
    created = {info.run_id: info.created_at for info in matched.runs}
    async for info in each_run(repository, Selection(since=matched.newest_at)):
        if created.get(info.run_id, info.created_at) != info.created_at:
            del created[info.run_id]
            message = f"The Run {info.run_id} that was shown is gone, and a new one has its id."
            on_error(info.run_id, PurraError("unknown_run", message))
    return list(created)


# Actions


@dataclass(frozen=True)
class Canceled:
    """A Run after a cancel, which changed nothing if it `had_ended`."""

    run: Run[Any]
    snapshot: RunSnapshot[Any]
    had_ended: bool = False


async def cancel_each(
    repository: RunRepository,
    run_ids: Iterable[str],
    by: str | None,
    report: Callable[[Canceled], Awaitable[None]],
    on_error: OnError,
) -> None:
    """All are told to stop before any is waited for, since each may take a lease to end."""
    stopping: list[tuple[str, Run[Any]]] = []

    async def stop(run_id: str) -> None:
        run = await Run.open(repository, run_id)
        had_ended = (await run.snapshot()).ended
        await run.cancel(by=by)
        snapshot = await run.snapshot()
        # Do not wait for a child: only its root's driver can end it, and none may be running.
        if snapshot.ended or root_id(run) != run.id:
            await report(Canceled(run, snapshot, had_ended))
        else:
            stopping.append((run_id, run))

    async def wait(run: Run[Any]) -> None:
        await report(Canceled(run, await run.wait()))

    await for_each(((it, it) for it in run_ids), stop, on_error)
    await for_each(stopping, wait, on_error)


async def delete_named(
    repository: RunRepository,
    prefixes: Sequence[str],
    report: Callable[[str], None],
    on_error: OnError,
) -> None:
    """Delete the newest first, since each deletion reads the later Runs of its session."""

    async def find(prefix: str) -> str:
        run_id = await find_root(repository, prefix, verb="Delete")
        # Or `delete job-1 job-2`, given again after one was refused, would reach `job-10`.
        if len(prefixes) > 1 and run_id != prefix and not _GENERATED_ID.fullmatch(run_id):
            raise _not_whole(prefix)
        return run_id

    try:
        run_ids = await find_each(prefixes, find, on_error)
    except PurraError as error:
        if error.code == "unknown_run":
            await clear_files(repository)
        raise
    created = {it: await _created_at(repository, it) for it in run_ids}
    run_ids.sort(key=created.__getitem__, reverse=True)
    await delete_each(repository, run_ids, report, on_error)


async def _created_at(repository: RunRepository, run_id: str) -> float:
    try:
        return (await journals.load_start(repository, run_id)).created_at
    except PurraError as error:
        if error.code not in {*UNREADABLE, "unknown_run"}:
            raise
        return 0.0


async def delete_each(
    repository: RunRepository,
    run_ids: Sequence[str],
    report: Callable[[str], None],
    on_error: OnError,
) -> None:
    async def delete(run_id: str) -> None:
        await repository.delete(run_id)
        report(run_id)

    if not run_ids:
        await clear_files(repository)
        return
    async with deleting_many(repository):
        await for_each(((it, it) for it in run_ids), delete, on_error)


async def clear_files(repository: RunRepository) -> None:
    """Scrub deleted text from the store's files, in case an earlier delete failed to."""
    if marks_deletions(repository):
        await repository._scrub()


def whole_session(selection: Selection) -> str | None:
    """The session's name, if the selection is all of it and nothing else."""
    return selection.session if selection == Selection(session=selection.session) else None


async def delete_session(repository: RunRepository, session: str, shown: Matched) -> None:
    """Delete all of the session's Runs, or none. It must have gained none since it was `shown`."""
    known = {(info.run_id, info.created_at) for info in shown.runs}
    async for info in each_run(repository, Selection(session=session)):
        if (info.run_id, info.created_at) not in known:
            raise PurraError(
                "session_busy",
                f"The session {session!r} has a new Run, {info.run_id}, so nothing was deleted. "
                "Give the command again.",
            )
    await Session(repository, session).delete()
