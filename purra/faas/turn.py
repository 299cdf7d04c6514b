"""Handles one call to an agent's function: a message, or a decision on the session's Run."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from typing import Any

import msgspec

from purra.agent import Agent
from purra.core.journal.events import Event
from purra.core.values.budgets import Budgets
from purra.core.values.errors import PurraError, RunFailed
from purra.core.values.pending import Pending
from purra.core.values.snapshot import ENDED, RunSnapshot
from purra.faas.requests import Decision
from purra.operations.following import Follower
from purra.run import Run

Events = AsyncGenerator[Event, None]

_BY = "caller"
# How long a call stays with a Run that has begun to sleep. An outage can outlast any timeout.
_LINGER_S = 10.0


class Turn:
    """One call. Iterate `handle` for the events to stream, then take `reply` as the result."""

    def __init__(
        self, agent: Agent[Any], session: str | None, scope: Any, caller_approvals: bool
    ) -> None:
        self._agent, self._session, self._scope = agent, session, scope
        self._caller_approvals = caller_approvals
        self._snapshot: RunSnapshot[Any] | None = None
        self._final: dict[str, Any] = {}
        self._notice = ""
        self._failure = "The Run failed."  # the snapshot's error may contain private text

    async def handle(self, request: str | Decision | None) -> Events:
        """Act on the request, and yield the public events that result."""
        if request is not None:
            if isinstance(request, str):
                steps = self._send_message(request)
            else:
                steps = self._wait(request) if request.decision == "wait" else self._decide(request)
            async with aclosing(steps):
                async for event in steps:
                    yield event

    def reply(self) -> dict[str, Any]:
        """The function's return value. Raises RunFailed if the Run failed."""
        snapshot, notice = self._snapshot, self._notice
        if snapshot is None:
            reply = {"run_id": None, "status": "idle", "pending": list[Pending]()}
        elif error := snapshot.error:
            raise RunFailed(error.code, f"{error.code}: {self._failure}")
        else:
            reply = {"run_id": snapshot.run_id, "status": snapshot.status, **self._final}
            reply["pending"] = msgspec.to_builtins(snapshot.pending)
            if snapshot.wake_at:
                reply["wake_at"] = msgspec.to_builtins(snapshot.wake_at)
                notice = f"{notice} {_sleeping_notice(snapshot.wake_at)}".lstrip()
        return reply | {"notice": notice} if notice else reply

    async def _send_message(self, message: str) -> Events:
        """Answer the open question with `message`, or else start a Run with it.

        An unfinished Run in the session is driven first. If it is left asleep, or waiting for
        anything but an answer, the message is refused.
        """
        while True:
            if found := await self._find(None):
                run, before = found
                question = _first_of_kind(before.pending, "input")
                if question and before.status not in ENDED:
                    await run.answer(question.call_id, message, by=_BY)
                if before.status not in ENDED:
                    async for event in self._follow(run, before):
                        yield event
                    if question:
                        return
                    if self._snapshot and not self._snapshot.ended:
                        why = self._waiting_notice() if self._snapshot.pending else ""
                        self._notice = f"The message was not taken. {why}".rstrip()
                        return
            try:
                budgets = self._agent.budgets or Budgets(None)
                run = await self._agent.submit(
                    message, budgets=budgets, session=self._session, scope=self._scope
                )
            except PurraError as error:
                if error.code != "session_busy":  # if another call got in first, follow its Run
                    raise
            else:
                async for event in self._follow(run, None):
                    yield event
                return

    async def _wait(self, request: Decision) -> Events:
        """Follow the Run again. If it has ended since it was left asleep, that gives its answer."""
        if found := await self._find(request.run_id):
            async for event in self._follow(*found):
                yield event
        else:
            self._notice = "There is nothing to wait for."

    async def _decide(self, decision: Decision) -> Events:
        verb = decision.decision
        if verb in ("approve", "reject") and not self._caller_approvals:
            raise PurraError("forbidden", "Only an operator can decide this function's approvals.")
        found = await self._find(decision.run_id, to_cancel=verb == "cancel")
        if found is None or (found[1].status in ENDED and decision.call_id is None):
            self._notice = f"There is nothing to {verb}."
            return
        run, before = found
        # Use the snapshot from before the Run was resumed, so that a repeated `/approve` cannot
        # approve a call that the caller has not seen.
        item = _first_of_kind(before.pending, "input" if verb == "answer" else "approval")
        call_id = decision.call_id or (item and item.call_id)
        if verb == "cancel":
            await run.cancel(by=_BY)
        elif not call_id:
            self._notice = f"There was nothing to {verb}."
        elif verb == "approve":
            await run.approve(call_id, by=_BY)
        elif verb == "reject":
            await run.reject(call_id, decision.reason, by=_BY)
        else:
            await run.answer(call_id, decision.value, by=_BY)
        async for event in self._follow(run, before):
            yield event

    async def _find(
        self, run_id: str | None, *, to_cancel: bool = False
    ) -> tuple[Run[Any], RunSnapshot[Any]] | None:
        """Resume the session's latest Run, or `run_id`. Return it with its earlier snapshot.

        A call with no session must give `run_id`, and can reach only Runs that have no session.
        """
        if self._session is None and not run_id:
            return None
        agent = self._agent
        infos = await agent.repository.list_runs(
            agent=agent.name, session=self._session, prefix=run_id, limit=1
        )
        for info in infos:
            if info.session == self._session and run_id in (None, info.run_id):
                run = await Run.open(agent.repository, info.run_id)
                before = await run.snapshot()
                # Cancelling needs no resume, so it works even on a Run that the redeployed Agent
                # can no longer drive.
                if before.status not in ENDED and not to_cancel:
                    run = await agent.resume(run.id)
                return run, before
        return None

    async def _follow(self, run: Run[Any], before: RunSnapshot[Any] | None) -> Events:
        """Yield the events since the Run last waited or slept, until it ends or does so again."""
        after, self._final = 0, {}
        if before:
            async for event in run.events(follow=False):
                if event.kind in ("run.waiting", "run.sleeping") and event.seq <= before.last_seq:
                    after = event.seq
        follower = Follower(run, linger_s=_LINGER_S)
        async with aclosing(follower.events(after)) as events:
            async for event in events:
                yield event
                if event.kind == "output.final":
                    self._final = {"output": event.payload.output}
                elif event.kind == "run.failed":
                    self._failure = event.payload.message
        self._snapshot = follower.snapshot

    def _waiting_notice(self) -> str:
        assert self._snapshot is not None
        item = self._snapshot.pending[0]
        if item.kind == "input":
            return f"The agent asks: {item.arguments['question']}"
        if item.kind == "uncertain":
            return f"An operator must find out whether {item.tool} happened. Or send /cancel."
        if self._caller_approvals:
            return f"{item.tool} needs approval: send /approve, /reject [reason] or /cancel."
        return f"{item.tool} needs an operator's approval. Wait, or send /cancel."


def _sleeping_notice(wake_at: datetime) -> str:
    return (
        f"The model is unavailable, and is tried again at {wake_at:%Y-%m-%d %H:%M:%S} UTC. "
        "Send /wait for the answer, or /cancel."
    )


def _first_of_kind(pending: list[Pending], kind: str) -> Pending | None:
    return next((item for item in pending if item.kind == kind), None)
