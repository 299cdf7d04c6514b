"""Handles one call to a function: a message, or a decision on the session's Run."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from purra.core.journal.events import Event
from purra.core.values.errors import PurraError, RunFailed
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunSnapshot
from purra.faas import notices
from purra.faas.contexts import Context
from purra.faas.decisions import RequestKey, check_none_has_expired, command_for
from purra.faas.requests import Decision, Said
from purra.operations.following import Follower
from purra.operations.lookup import undo_target
from purra.operations.sleeps import sleep_reason
from purra.run import Run

Events = AsyncGenerator[Event, None]

# How long a call stays with a Run that has begun to sleep. An outage can outlast any timeout.
_LINGER_S = 10.0
_KINDS = {"approve": "approval", "reject": "approval", "answer": "input", "resolve": "external"}


class _Found(NamedTuple):
    """A Run, and how it was before this call resumed it."""

    run: Run[Any]
    before: RunSnapshot[Any]


class Turn:
    """One call. Iterate `handle` for the events to stream, then take `reply` as the result.

    `is_earlier` is true while the Run that it follows is one that an earlier message began.
    """

    def __init__(self, context: Context, caller_approvals: bool) -> None:
        self._context, self._runner = context, context.runner
        self._caller_approvals = caller_approvals
        self.is_earlier = self._is_undo = self._is_ignored = False
        self._snapshot: RunSnapshot[Any] | None = None
        self._final: dict[str, Any] = {}
        self._notice = self._delay = ""
        self._failure = "The Run failed."  # the snapshot's error may contain private text

    async def handle(self, request: Said | Decision | None) -> Events:
        """Act on the request, and yield the public events that result."""
        if request is None:
            return
        if isinstance(request, Decision):
            steps = self._decide(request, self._context.key(request.key or None))
        elif request.command:
            steps = self._obey(request.command, request.run_id)
        else:
            steps = self._send_message(request.text, request.run_id)
        async with aclosing(steps):
            async for event in steps:
                yield event

    def reply(self) -> dict[str, Any]:
        """The function's return value. Raises RunFailed if the Run failed."""
        snapshot, notice = self._snapshot, f"{self._notice} {self._delay}".strip()
        reply: dict[str, Any]
        if snapshot is None:
            reply = {"run_id": None, "status": "idle", "pending": []}
        elif (error := snapshot.error) and not self._is_undo:  # an undo is the operator's affair
            raise RunFailed(error.code, f"{error.code}: {self._failure}")
        else:
            reply = {"run_id": snapshot.run_id, "status": snapshot.status, **self._final}
            reply["pending"] = [] if self._is_undo else msgspec.to_builtins(snapshot.pending)
            if snapshot.wake_at:
                reply["wake_at"] = msgspec.to_builtins(snapshot.wake_at)
            if self.is_earlier:
                reply["earlier_turn"] = True
            if reply["pending"] and not self._caller_approvals:
                reply["caller_approvals"] = False
        if self._is_ignored:
            reply["ignored"] = True
        return reply | {"notice": notice} if notice else reply

    # Messages

    async def _send_message(self, message: str, run_id: str | None) -> Events:
        """Answer the open question with `message`, or else start a Run with it.

        An unfinished Run in the session is driven first. If it is left asleep, or waiting for
        anything but an answer, the message is refused.
        """
        key = self._context.key(run_id)
        while True:
            active = await self._find(None)
            # The checks for a repeat come second, so that they see all that has gone into `active`.
            if repeat := await self._find_begun(message, run_id) or await self._find_repeat(key):
                steps = self._follow(*repeat)
            elif active is None or active.before.ended:
                if (run := await self._submit(message, run_id)) is None:
                    continue
                steps = self._follow(run)
            elif question := _first_of_kind(active.before.pending, "input"):
                self._context.check_can_keep(run_id)
                await self._context.check_has_one_run()
                await self._commit(active, Decision("answer", question.call_id, value=message), key)
                steps = self._follow(*active)
            else:
                steps = self._follow(*active, is_earlier=True)
            async with aclosing(steps):
                async for event in steps:
                    yield event
            if not self.is_earlier:
                return
            if self._snapshot and not self._snapshot.ended:
                self._notice = f"The message was not taken. {self._why_it_waits()}".strip()
                self._is_ignored = True
                return

    async def _find_begun(self, message: str, run_id: str | None) -> _Found | None:
        """The Run that this very message has begun. Raises `run_conflict` if another has its id."""
        if run_id is None or not await self._is_taken(run_id):
            return None
        # This only compares the two, so it works on an ended Run that we could no longer drive.
        await self._submit(message, run_id, start=False)
        return await self._find(run_id)

    async def _submit(
        self, message: str, run_id: str | None, *, start: bool = True
    ) -> Run[Any] | None:
        """Start a Run, or find the one with this id. None if another call has got in first."""
        run = await self._context.submit(message, run_id, start=start)
        # `submit` does not compare sessions, and another may just have taken the id.
        if run and run_id:
            await self._is_taken(run_id)
        return run

    async def _is_taken(self, run_id: str) -> bool:
        """Whether there is such a Run. Raises `run_conflict` if it is another session's."""
        if not await self._runner.repository.read(run_id, 0):
            return False
        if await self._context.find(run_id) is None:
            raise PurraError("run_conflict", f"The run_id {run_id} is taken. Use a new one.")
        return True

    # Decisions

    async def _obey(self, command: Decision, run_id: str | None) -> Events:
        """A command's `run_id` names its Run. If there is none such, it is the message's key."""
        if run_id is None or self._context.name is None or await self._context.find(run_id):
            steps = self._decide(replace(command, run_id=run_id), self._context.key(None))
        else:
            self._context.check_can_keep(run_id)
            steps = self._decide(command, self._context.key(run_id))
        async with aclosing(steps):
            async for event in steps:
                yield event

    async def _decide(self, decision: Decision, key: RequestKey) -> Events:
        verb = decision.decision
        if verb in ("approve", "reject", "resolve") and not self._caller_approvals:
            what = "outside results" if verb == "resolve" else "approvals"
            raise PurraError("forbidden", f"Only an operator can decide this function's {what}.")
        found = await self._find(decision.run_id, to_cancel=verb == "cancel")
        repeat = await self._find_repeat(key)
        if found and not repeat and verb == "approve" and not decision.call_id:
            await check_none_has_expired(found.run)
        if repeat:
            found = repeat
        elif found is None or _has_nothing_for(found.before, decision):
            self._notice = f"There is nothing to {'wait for' if verb == 'wait' else verb}."
            self._is_ignored = True
            return
        elif verb != "wait":
            if not found.before.ended and await undo_target(found.run):
                raise PurraError("forbidden", notices.UNDOING)
            if not (decision.run_id or decision.call_id):
                await self._context.check_has_one_run()
            await self._commit(found, decision, key)
        async for event in self._follow(*found):
            yield event
        if verb == "steer" and (why := self._why_it_waits()):
            self._notice = f"The message is read when the Run continues. {why}"

    async def _commit(self, found: _Found, decision: Decision, key: RequestKey) -> None:
        verb, call_id = decision.decision, decision.call_id or ""
        if verb in _KINDS and not call_id:
            # Use the snapshot from before the Run was resumed, so that a repeated `/approve` cannot
            # approve a call that the caller has not seen.
            if (item := _first_of_kind(found.before.pending, _KINDS[verb])) is None:
                self._notice, self._is_ignored = f"There was nothing to {verb}.", True
                return
            call_id = item.call_id
        await key.commit(found.run, await command_for(self._runner, found.run, decision, call_id))

    # Finding and following

    async def _find_repeat(self, key: RequestKey) -> _Found | None:
        found = await self._find(run_id) if (run_id := await key.find()) else None
        if found:
            self._notice = "This request had been taken already, so nothing was added."
        return found

    async def _find(self, run_id: str | None, *, to_cancel: bool = False) -> _Found | None:
        """Resume `run_id`, or else the Run that has or last had the session."""
        runner, context = self._runner, self._context
        info = await (context.find(run_id) if run_id else context.current())
        if info is None or info.agent != runner.name:
            return None
        run = await Run.open(runner.repository, info.run_id)
        before = await run.snapshot()
        # Cancelling needs no resume, so it works even on a Run that the redeployed Agent can no
        # longer drive.
        return _Found(run if before.ended or to_cancel else await runner.resume(run.id), before)

    async def _follow(
        self, run: Run[Any], before: RunSnapshot[Any] | None = None, *, is_earlier: bool = False
    ) -> Events:
        """Yield the events since the Run last waited or slept, until it ends or does so again.

        Those of an undo are held back, since they read as if its writes were being made again.
        """
        self._is_undo = before is not None and await undo_target(run) is not None
        after, self.is_earlier, self._final, self._delay = 0, is_earlier, {}, ""
        if before:
            async for event in run.events(follow=False):
                if event.kind in ("run.waiting", "run.sleeping") and event.seq <= before.last_seq:
                    after = event.seq
        follower = Follower(run, linger_s=_LINGER_S)
        async with aclosing(follower.events(after)) as events:
            async for event in events:
                if event.kind == "run.failed":
                    self._failure = event.payload.message
                if self._is_undo:
                    continue
                yield event
                if event.kind == "output.final":
                    self._final = {"output": event.payload.output}
        snapshot = self._snapshot = follower.snapshot
        if self._is_undo:
            self._delay = notices.UNDONE if snapshot.ended else notices.UNDOING
        elif snapshot.wake_at:
            self._delay = notices.sleeping(
                snapshot.wake_at,
                await sleep_reason(run),
                may_steer=not self._runner._runtime.spec.is_workflow,
                has_pending=bool(snapshot.pending),
            )
        elif snapshot.status == "running":
            self._delay = notices.QUEUED

    def _why_it_waits(self) -> str:
        if (
            self._is_undo
            or not self._snapshot
            or self._snapshot.ended
            or not self._snapshot.pending
        ):
            return ""
        return notices.waiting(self._snapshot.pending[0], may_decide=self._caller_approvals)


def _has_nothing_for(before: RunSnapshot[Any], decision: Decision) -> bool:
    """Steering an ended Run is an error instead, since the message would be lost."""
    return before.ended and decision.call_id is None and decision.decision not in ("steer", "wait")


def _first_of_kind(pending: list[Pending], kind: str) -> Pending | None:
    return next((item for item in pending if item.kind == kind), None)
