"""Copies every Run from one repository to another, such as from SQLite to PostgreSQL."""

import asyncio

from msgspec import Struct, field
from msgspec.structs import replace

from purra.core.journal import segments
from purra.core.journal.private_events import RunStopping
from purra.core.journal.segments import Segment, Summary
from purra.core.machine import adoption, views
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.core.values import config
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo
from purra.engine import journals
from purra.repositories.deletions import MarksDeletions
from purra.repositories.protocol import Commit, Lease, NewRun, RunRepository

# A worker that took half a journal would repeat the writes of the other half. So a Run is held
# under a lease that never lapses until it is whole, and such a lease marks it as unfinished.
_FOR_EVER_S = 100 * 365 * 86400.0
# Only an ended Run can be deleted, and ending it frees its lease. This last commit, dated 1970,
# is then the mark, in case the copy is interrupted before the delete.
_DISCARDED = segments.pack(0.0, 0, [RunStopping("canceled")])
_AT_ONCE = 64


class Copied(Struct):
    """How many Runs were copied, how many were there already, and why any others were not."""

    copied: int = 0
    present: int = 0
    failures: dict[str, PurraError] = field(default_factory=dict)


async def copy_runs(source: RunRepository, target: RunRepository) -> Copied:
    """Leaves `source` as it is. It is safe to interrupt, and to run again."""
    infos: list[RunInfo] = []
    while page := await source.list_runs(limit=1000, after=infos[-1].run_id if infos else None):
        infos += page
    for info in infos:
        if info.status == "running" and (await source.head(info.run_id)).lease_left_s:
            raise PurraError(
                "run_active",
                f"Run {info.run_id} has a live owner. Stop every process that uses the store, "
                "and wait for the leases of any that died.",
            )
    report = Copied()
    going: dict[tuple[str, str], asyncio.Task[None]] = {}
    blocked: dict[tuple[str, str], PurraError] = {}
    try:
        for info in reversed(infos):
            # The Runs of one session are copied in order, and all others side by side.
            lane = ("session", info.session) if info.session else ("run", info.run_id)
            if lane in blocked:  # it would arrive with a gap in its history
                report.failures[info.run_id] = blocked[lane]
                continue
            if lane in going or len(going) == _AT_ONCE:
                await going.pop(lane if lane in going else next(iter(going)))
            try:
                copy = await _begin(source, target, info)
            except PurraError as error:
                if error.code not in _ERRORS_OF_ONE_RUN:
                    raise
                report.failures[info.run_id] = error
                reason = f"Run {info.run_id}, earlier in its session, must be copied or deleted."
                blocked[lane] = PurraError(error.code, reason)
                continue
            if copy:
                going[lane] = asyncio.create_task(_finish(target, info, *copy))
            report.copied += bool(copy)
            report.present += not copy
        await asyncio.gather(*going.values())
    finally:
        for task in going.values():
            task.cancel()
        await asyncio.gather(*going.values(), return_exceptions=True)
    return report


_ERRORS_OF_ONE_RUN = frozenset(
    {"store_damaged", "run_too_new", "run_conflict", "session_busy", "session_conflict"}
)


async def _begin(
    source: RunRepository, target: RunRepository, info: RunInfo
) -> tuple[Lease, list[Segment], Summary] | None:
    """Create the Run in the target, with its first segment; None if it is there already."""
    tree, segments = Tree(info.run_id), list[Segment]()
    while tree.seq < info.last_seq:
        segments += (page := await journals.read(source, tree.id, tree.seq))
        fold(tree, page)
    new = NewRun(
        run_id=tree.id,
        agent=info.agent,
        config=adoption.stored_config(tree),
        session=info.session,
        binding=info.session and config.binding(tree.root.agent, tree.root.request.scope),
        count=segments[0].last,
        data=segments[0].data,
        lease_s=_FOR_EVER_S,
        at=info.created_at.timestamp(),
    )
    while (lease := await target.create(new)) is None:
        if await _discard_if_unfinished(target, tree.id):
            continue
        if (await target.read(tree.id, segments[-1].last - 1))[:1] != segments[-1:]:
            message = f"The target has another Run {tree.id}, or an older copy. Delete that."
            raise PurraError("run_conflict", message)
        return None
    summary = views.summary(tree)
    # The journal of a Run that compacted holds the words of earlier Runs, even of deleted ones.
    if isinstance(source, MarksDeletions) and await source._follows_deleted(tree.id):
        if isinstance(target, MarksDeletions):
            await target._mark_follows_deleted(tree.id)
        elif summary.whole:
            summary = replace(summary, transcript=b"")
    return lease, segments[1:], summary


async def _discard_if_unfinished(target: RunRepository, run_id: str) -> bool:
    head = await target.head(run_id)
    if head.lease_left_s >= _FOR_EVER_S / 2:
        await target.append(Commit(run_id, head.seq, 1, _DISCARDED, None, Summary("canceled")))
    elif [it.data for it in await target.read(run_id, head.seq - 1)] != [_DISCARDED]:
        return False
    await target.delete(run_id)
    return True


async def _finish(
    target: RunRepository, info: RunInfo, lease: Lease, segments: list[Segment], summary: Summary
) -> None:
    at = info.updated_at.timestamp()
    for it in segments:
        last = summary if it is segments[-1] else None
        count = it.last - it.first + 1
        commit = Commit(lease.run_id, it.first - 1, count, it.data, lease.token, last, at)
        if not await target.append(commit):
            message = f"Run {lease.run_id} was changed while it was being copied. Copy again."
            raise PurraError("run_conflict", message)
    if summary.status == "running" and not await _put_to_sleep(target, info, lease):
        await target.release(lease)


async def _put_to_sleep(target: RunRepository, info: RunInfo, lease: Lease) -> bool:
    """Leave a Run asleep if it was. Where a store has no timers, its next driver sees to that."""
    put_to_sleep = getattr(target, "put_to_sleep", None)
    if put_to_sleep is None or info.wake_at is None:
        return False
    return bool(await put_to_sleep(lease, seq=info.last_seq, until=info.wake_at.timestamp()))
