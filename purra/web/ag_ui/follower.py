"""Follows a thread for one request, until it is idle or the caller has something to answer."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from purra.core.journal import public_events as public
from purra.core.journal.events import Event
from purra.core.journal.private_events import RunBlocked
from purra.core.machine import views
from purra.core.machine.state import Tree
from purra.engine import journals
from purra.run import Run
from purra.web.ag_ui import interrupts, turns
from purra.web.ag_ui.client_copy import ClientCopy
from purra.web.ag_ui.protocol import Json, RunAgentInput, event, present
from purra.web.ag_ui.thread import Thread
from purra.web.ag_ui.turns import Turn
from purra.web.errors import Problem, describe_ending
from purra.web.views import blocked_code

_BEGIN_A_WAIT = (
    public.ApprovalRequested
    | public.InputRequested
    | public.ToolDeferred
    | public.ToolUncertain
    | public.RunSleeping
    | public.RunWaiting
    | RunBlocked
)


class Follower:
    """`turn` is the thread's latest Run, as it was before the request was taken."""

    def __init__(
        self, thread: Thread, request: RunAgentInput, turn: Turn | None, copy: ClientCopy
    ) -> None:
        self._thread, self._request, self._turn, self._copy = thread, request, turn, copy
        self._interrupts: list[Json] = []
        # The Run's state, kept only while it may be waiting, and the last news of that wait.
        self._tree = Tree(turn.run_id) if turn and not turn.ending else None
        self._last_wait: Json | None = None

    async def events(self, refusal: Problem | None) -> AsyncGenerator[Json, None]:
        """After a `refusal`, it only corrects the client's copy."""
        while run := await self._next_run():
            for is_live in (False, True) if refusal is None else (False,):
                async with aclosing(self._read(run, is_live=is_live)) as events:
                    async for it in events:
                        yield it
            if refusal or self._interrupts:
                break
        self._copy.stop_confirming()
        for it in await self._correct() + self._copy.close():
            yield it
        yield error_event(refusal) if refusal else self._ending()

    async def _next_run(self) -> Run[Any] | None:
        """The Run that holds the session, unless that has been read to its end."""
        turn, ids = self._turn, await self._thread.latest_runs(2)
        # A cancel is about one Run, even if a queued one has taken its place by now.
        if turn and (turn.run_id in ids[:1] or self._request.is_cancel):
            return None if turn.ending else await self._thread.access.open_own(turn.run_id)
        if not ids:
            return None
        # The client must be told of any Run between, and of the rest of this one.
        self._copy.is_stale |= ids[1:] != ([turn.run_id] if turn else [])
        self._copy.is_stale |= bool(turn and not turn.ending)
        self._turn, self._tree = Turn(ids[0], self._thread.session), None
        return await self._thread.access.open_own(ids[0])

    async def _read(self, run: Run[Any], *, is_live: bool) -> AsyncGenerator[Json, None]:
        """First what the journal has already, which has the request's own messages. Then live."""
        turn = self._turn
        assert turn is not None
        if is_live:
            self._copy.stop_confirming()
            for it in await self._correct() + await self._report_wait(turn):
                yield it
        if turn.ending or self._interrupts:
            return
        async with aclosing(run.events(after=turn.seq, private=True, follow=is_live)) as events:
            async for stored in events:
                for it in await self._show(turn, stored):
                    yield it
                for it in await self._report_wait(turn) if is_live else ():
                    yield it
                if turn.ending or self._interrupts:
                    return

    async def _show(self, turn: Turn, stored: Event) -> list[Json]:
        if isinstance(stored.payload, _BEGIN_A_WAIT):
            self._tree = self._tree or Tree(turn.run_id)
        shown = [it for change in turn.apply(stored) for it in self._copy.show(change)]
        return shown + await self._correct() + self._copy.show_step(turn.step)

    async def _correct(self) -> list[Json]:
        if not self._copy.needs_snapshot:
            return []
        turn, messages = self._turn, await self._thread.messages_up_to(self._turn)
        return self._copy.snapshot(messages, may_go_on=bool(turn and not turn.ending))

    async def _report_wait(self, turn: Turn) -> list[Json]:
        """If the Run can only wait, find the caller's interrupts, or else say what it waits for.

        The events cannot tell: `run.waiting` may be old, and none comes while a call sleeps.
        """
        if (tree := self._tree) is None or tree.seq > turn.seq or turn.ending:
            return []
        await journals.catch_up(self._thread.repository, tree)
        if tree.seq > turn.seq:
            return []
        if not (tree.waits or tree.blocked):
            self._tree = self._last_wait = None
            return []
        state = views.snapshot(tree, tree.root, None)
        if state.status != "waiting" and state.wake_at is None and not tree.blocked:
            return []
        resume = self._request.resume or ()
        self._interrupts = interrupts.for_caller(self._thread.access, state.pending, resume)
        pending = [
            {"kind": it.kind, "toolCallId": turns.call_id(it.run_id, it.call_id)}
            for it in state.pending
        ]
        news = present(pending=pending, wakeAt=state.wake_at, blocked=blocked_code(state.blocked))
        before, self._last_wait = self._last_wait, news
        if self._interrupts or news == before:
            return []
        return [event("CUSTOM", name="purra.waiting", value=news)]

    def _ending(self) -> Json:
        turn, request = self._turn, self._request
        ending = turn.ending if turn else None
        if isinstance(ending, public.RunFailed):
            return error_event(describe_ending(ending))
        outcome: Json = {"type": "success"}
        if self._interrupts:
            outcome = {"type": "interrupt", "interrupts": self._interrupts}
        elif isinstance(ending, public.RunCanceled):
            outcome = {"type": "cancelled"}
        names = {"threadId": request.thread_id, "runId": request.run_id}
        return event("RUN_FINISHED", **names, outcome=outcome, result=turn and turn.typed_output)


def error_event(problem: Problem) -> Json:
    return event("RUN_ERROR", code=problem.code, message=problem.message)
