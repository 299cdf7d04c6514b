"""One call to an agent's function: see the session's Run along, then act on the request."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from purra.agent import Agent
from purra.core.journal.events import Event
from purra.core.values.budgets import Budgets
from purra.core.values.errors import PurraError, RunFailed
from purra.core.values.pending import Pending
from purra.core.values.snapshot import ENDED, RunSnapshot
from purra.faas.requests import Decision
from purra.run import Run

Events = AsyncGenerator[Event, None]

_BY = "caller"


class Turn:
    def __init__(
        self, agent: Agent[Any], session: str | None, scope: Any, caller_approvals: bool
    ) -> None:
        self._agent, self._session, self._scope = agent, session, scope
        self._caller_approvals = caller_approvals
        self._snapshot: RunSnapshot[Any] | None = None
        self._final: dict[str, Any] = {}
        self._notice = ""
        self._failure = "The Run failed."  # in public words, unlike the snapshot's error

    async def take(self, request: str | Decision | None) -> Events:
        """Yield the public events that the request leads to. Then `reply` is ready."""
        if request is not None:
            steps = self._converse(request) if isinstance(request, str) else self._decide(request)
            async with aclosing(steps):
                async for event in steps:
                    yield event

    def reply(self) -> dict[str, Any]:
        snapshot = self._snapshot
        if snapshot is None:
            reply = {"run_id": None, "status": "idle", "pending": list[Pending]()}
        elif error := snapshot.error:
            raise RunFailed(error.code, f"{error.code}: {self._failure}")
        else:
            reply = {"run_id": snapshot.run_id, "status": snapshot.status, **self._final}
            reply["pending"] = msgspec.to_builtins(snapshot.pending)
        return reply | {"notice": self._notice} if self._notice else reply

    async def _converse(self, message: str) -> Events:
        while True:
            if found := await self._find(None):
                run, before = found
                question = _first(before.pending, "input")
                if question and before.status not in ENDED:
                    await run.answer(question.call_id, message, by=_BY)
                if before.status not in ENDED:
                    async for event in self._follow(run, before):
                        yield event
                    if question:
                        return
                    if self._snapshot and self._snapshot.status == "waiting":
                        self._notice = f"The message was not taken. {self._waits_for()}"
                        return
            try:
                budgets = self._agent.budgets or Budgets(None)
                run = await self._agent.submit(
                    message, budgets=budgets, session=self._session, scope=self._scope
                )
            except PurraError as error:
                if error.code != "session_busy":  # another call got in first, so see that along
                    raise
            else:
                async for event in self._follow(run, None):
                    yield event
                return

    async def _decide(self, decision: Decision) -> Events:
        verb = decision.decision
        if verb in ("approve", "reject") and not self._caller_approvals:
            raise PurraError("forbidden", "Only an operator can decide this function's approvals.")
        found = await self._find(decision.run_id, to_cancel=verb == "cancel")
        if found is None or (found[1].status in ENDED and decision.call_id is None):
            self._notice = f"There is nothing to {verb}."
            return
        run, before = found
        # From before the Run moves on: a repeated `/approve` must not approve an unseen call.
        item = _first(before.pending, "input" if verb == "answer" else "approval")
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
        """The session's latest Run. With no session, a caller must name a Run that has none."""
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
                # A cancel needs no code, so it can free a session that a redeploy has stranded.
                if before.status not in ENDED and not to_cancel:
                    run = await agent.resume(run.id)
                return run, before
        return None

    async def _follow(self, run: Run[Any], before: RunSnapshot[Any] | None) -> Events:
        """Stream until the Run ends or waits, from the last point at which it waited."""
        after, self._final = 0, {}
        if before:
            async for event in run.events(follow=False):
                if event.kind == "run.waiting" and event.seq <= before.last_seq:
                    after = event.seq
        snapshot = await run.snapshot()
        if snapshot.last_seq > after:
            async with aclosing(run.events(after=after)) as events:
                async for event in events:
                    yield event
                    if event.kind == "output.final":
                        self._final = {"output": event.payload.output}
                    elif event.kind == "run.failed":
                        self._failure = event.payload.message
                    elif event.kind == "run.waiting":
                        snapshot = await run.snapshot()
                        if snapshot.last_seq == event.seq:
                            break
                else:
                    snapshot = await run.snapshot()
        self._snapshot = snapshot

    def _waits_for(self) -> str:
        assert self._snapshot is not None
        item = self._snapshot.pending[0]
        if item.kind == "input":
            return f"The agent asks: {item.arguments['question']}"
        if item.kind == "uncertain":
            return f"An operator must find out whether {item.tool} happened. Or send /cancel."
        if self._caller_approvals:
            return f"{item.tool} needs approval: send /approve, /reject [reason] or /cancel."
        return f"{item.tool} needs an operator's approval. Wait, or send /cancel."


def _first(pending: list[Pending], kind: str) -> Pending | None:
    return next((item for item in pending if item.kind == kind), None)
