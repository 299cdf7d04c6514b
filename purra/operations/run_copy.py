"""Copies one Run: its journal byte for byte, and all that a store keeps beside it."""

from typing import Literal

from msgspec.structs import replace

from purra.core.journal import segments
from purra.core.journal.private_events import MessageStored, RunStopping
from purra.core.journal.segments import Segment, Summary
from purra.core.machine import adoption, views
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.core.values import config
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import ENDED, RunInfo
from purra.engine import journals, sessions
from purra.repositories.abilities import check_can_keep, has_queues, has_timers, marks_deletions
from purra.repositories.protocol import Commit, Lease, NewRun, RunRepository

# A Run's relation to its session. One that is scheduled, or ended before its turn, is outside.
Place = Literal["holder", "queue", "outside"]

# A worker that took half a journal would repeat the writes of the other half. So a Run is held
# under a lease that never lapses until it is whole, and such a lease marks it as unfinished.
_FOR_EVER_S = 100 * 365 * 86400.0
# Only an ended Run can be deleted, and ending it frees its lease. This last commit, dated 1970,
# is then the mark, in case the copy is interrupted before the delete.
_DISCARDED = segments.pack(0.0, 0, [RunStopping("canceled")])


class RunCopy:
    """Call `begin`, then `take_its_turn` if it was begun early, and then `finish`."""

    _lease: Lease
    _summary: Summary

    def __init__(
        self, source: RunRepository, target: RunRepository, info: RunInfo, place: Place
    ) -> None:
        self._source, self._target, self._info, self._place = source, target, info, place
        self._tree, self._segments = Tree(info.run_id), list[Segment]()

    async def begin(self, *, is_early: bool) -> bool:
        """Create the Run in the target, with its first segment. False if it is there already."""
        target, tree = self._target, self._tree
        while tree.seq < self._info.last_seq:
            self._segments += (page := await journals.read(self._source, tree.id, tree.seq))
            fold(tree, page)
        self._check_target()
        while (lease := await target.create(await self._new_run(is_early))) is None:
            if await self._is_unfinished():
                await self.discard()
                continue
            last = self._segments[-1]
            if (await target.read(tree.id, last.last - 1))[:1] != [last]:
                message = f"The target has another Run {tree.id}, or an older copy. Delete that."
                raise PurraError("run_conflict", message)
            return False
        summary = views.summary(tree)
        self._lease = lease
        self._summary = replace(summary, usage=summary.usage or self._info.usage)
        await self._copy_deletion_mark()
        return True

    async def take_its_turn(self) -> None:
        """Give the session to a holder that was created outside it."""
        target, session = self._target, self._info.session
        if self._place != "holder" or session is None or not has_queues(target):
            return
        # Look first, since a Run that has to queue loses the lease that keeps workers from it.
        last = await sessions.last_holder(target, session)
        is_free = last is None or last.status in ENDED
        if not (is_free and await target.join_session(self._lease, seq=self._segments[0].last)):
            message = (
                f"The target's session {session!r} has an active Run. Let it end, or cancel it."
            )
            raise PurraError("session_busy", message)

    async def finish(self) -> None:
        """Append the rest of the journal, and leave the Run queued or asleep if it was."""
        lease, at = self._lease, self._info.updated_at.timestamp()
        for it in self._segments[1:]:
            summary = self._summary if it is self._segments[-1] else None
            events = it.first - 1, it.last - it.first + 1, it.data
            key = await self._if_unused(self._session_key(it))
            commit = Commit(lease.run_id, *events, lease.token, summary, at, key)
            if not await self._target.append(commit):
                message = f"Run {lease.run_id} was changed while it was being copied. Copy again."
                raise PurraError("run_conflict", message)
        if self._summary.status == "running" and not await self._put_to_rest():
            await self._target.release(lease)

    async def discard(self) -> None:
        """Remove an unfinished copy from the target."""
        target, run_id = self._target, self._tree.id
        if (head := await target.head(run_id)).status not in ENDED:
            await target.append(Commit(run_id, head.seq, 1, _DISCARDED, None, Summary("canceled")))
        await target.delete(run_id)

    def _check_target(self) -> None:
        check_can_keep(self._target, self._tree.root.request, queues=self._place != "holder")

    async def _new_run(self, is_early: bool) -> NewRun:
        source, info, root, first = self._source, self._info, self._tree.root, self._segments[0]
        key = None
        if info.session is not None and has_queues(source):
            key = await source.find_message(info.session, info.run_id)
        return NewRun(
            run_id=info.run_id,
            agent=info.agent,
            config=adoption.stored_config(self._tree),
            session=info.session,
            binding=info.session and config.binding(root.agent, root.request.scope),
            count=first.last,
            data=first.data,
            lease_s=_FOR_EVER_S,
            at=info.created_at.timestamp(),
            labels=root.request.labels,
            priority=root.request.priority,
            entry="later" if is_early or self._place != "holder" else "now",
            key=await self._if_unused(key if key == info.run_id else None),
        )

    def _session_key(self, segment: Segment) -> str | None:
        if self._tree.message_keys:  # which spares most journals a second decoding
            for event in segments.unpack(self._tree.id, segment).events:
                if type(event) is MessageStored and event.is_session_key:
                    return event.key
        return None

    async def _if_unused(self, key: str | None) -> str | None:
        """The target refuses a key that it has seen. A source with no queues may have it twice."""
        target, session = self._target, self._info.session
        if key is None or session is None or not has_queues(target):
            return None
        return None if await target.find_message(session, key) else key

    async def _is_unfinished(self) -> bool:
        head = await self._target.head(self._tree.id)
        if head.lease_left_s >= _FOR_EVER_S / 2:
            return True
        last = await self._target.read(self._tree.id, head.seq - 1)
        return [it.data for it in last] == [_DISCARDED]

    async def _copy_deletion_mark(self) -> None:
        """The journal of a Run that compacted has the words of earlier Runs, even deleted ones."""
        source, target, run_id = self._source, self._target, self._tree.id
        if marks_deletions(source) and await source._follows_deleted(run_id):
            if marks_deletions(target):
                await target._mark_follows_deleted(run_id)
            elif self._summary.whole:
                self._summary = replace(self._summary, transcript=b"")

    async def _put_to_rest(self) -> bool:
        """Queue the Run, or put it to sleep, if it was. Returns whether that ended the lease."""
        target, info = self._target, self._info
        if self._place == "queue" and has_queues(target):
            # One that has been canceled must not be parked, or nobody would end it before its turn.
            seq = 0 if self._tree.root.stop else info.last_seq
            return not await target.join_session(self._lease, seq=seq)
        # If the store has no timers, the Run's next driver puts it back to sleep.
        if not has_timers(target) or info.wake_at is None:
            return False
        until = info.wake_at.timestamp()
        return await target.put_to_sleep(self._lease, seq=info.last_seq, until=until)
