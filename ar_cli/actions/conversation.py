"""`ar run` and `ar resume`: stream a Run's events, and prompt for approvals and answers."""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from ar_cli.actions.stores import open_agent, require_store
from ar_cli.exits import Exit, report_error
from ar_cli.input.keyboard import Keyboard
from ar_cli.input.signals import cancel_on_interrupt, run_loop
from ar_cli.input.user import login_name
from ar_cli.output.console import Console
from ar_cli.output.pending import call_text, command_line, decision_lines, pending_lines
from ar_cli.output.run_views import View, view_for
from ar_cli.output.times import sleep_text
from purra import Agent, Budgets, MemoryRepository, Pending, PurraError, Run
from purra.core.values.config import PlanningMode
from purra.operations.loading import load_agent
from purra.operations.lookup import find_run, location_of, root_id
from purra.operations.sleeps import sleep_reason

# The events after which a Run may have nothing left to do but sleep.
_MAY_END_WORK = frozenset(
    {"run.sleeping", "approval.requested", "input.requested"}
    | {"tool.completed", "tool.failed", "tool.uncertain"}
)


def run_agent(
    console: Console,
    target: str,
    message: str | None,
    *,
    db: str | None,
    as_json: bool,
    planning: PlanningMode,
) -> Exit:
    """Send `message` to the Agent that `target` names, or chat with it if there is none."""
    # Loaded before the event loop starts, since importing the module may run a loop of its own.
    agent = load_agent(target)

    async def converse() -> Exit:
        async with open_agent(agent, db, create=True) as stored:
            conversation = _Conversation(
                stored, target, console, Keyboard(console), as_json, planning
            )
            return await (conversation.chat() if message is None else conversation.send(message))

    return run_loop(converse())


def resume_run(
    console: Console, target: str, run_id: str, *, db: str | None, as_json: bool
) -> Exit:
    """Resume a stored Run, and follow it until it ends or is left waiting."""
    agent = load_agent(target)
    require_store(agent, db)

    async def resume() -> Exit:
        async with open_agent(agent, db, create=False) as stored:
            conversation = _Conversation(stored, target, console, Keyboard(console), as_json)
            return await conversation.resume(run_id)

    return run_loop(resume())


@dataclass
class _Conversation:
    """Shows an Agent's Runs to the user, one at a time, and asks what they wait for."""

    agent: Agent[Any]
    target: str
    console: Console
    keyboard: Keyboard
    as_json: bool
    planning: PlanningMode = "auto"
    session: str | None = None
    shown_seq: int = 0  # the last event shown
    resumed_seq: int = 0  # the last event that was stored before `ar resume` started
    asked: set[str] = field(default_factory=set)  # ids of the calls already asked about
    explained: str | None = None  # the last reason for a sleep that was given in full

    async def chat(self) -> Exit:
        self.session = f"chat-{uuid.uuid4().hex}"
        if self.keyboard.is_terminal:
            self.console.note(f"Chatting with {self.agent.name}. /exit or Ctrl-D leaves.")
        worst = Exit.OK
        while (line := await self.keyboard.read_line("> ")) is not None:
            if line.strip() in ("/exit", "/quit"):
                break
            if not line.strip():
                continue
            try:
                code = await self.send(line)
            except PurraError as error:
                code = report_error(self.console, error)
            if code is Exit.INTERRUPTED and self.keyboard.is_terminal:
                continue
            if code in (Exit.INTERRUPTED, Exit.WAITING):  # a waiting Run blocks its session
                return code
            worst = max(worst, code)
        return worst

    async def send(self, message: str) -> Exit:
        budgets = self.agent.budgets or Budgets(None)
        run = await self.agent.submit(
            message, budgets=budgets, session=self.session, planning_mode=self.planning
        )
        view = view_for(self.console, as_json=self.as_json)
        self.shown_seq, self.asked, self.explained = 0, set(), None
        with cancel_on_interrupt():
            try:
                return await self._follow(run, view)
            except asyncio.CancelledError:
                self.console.note("")
                self.console.note("Canceling. Ctrl-C again quits at once.")
                await run.cancel(by=login_name())
                async for event in run.events(after=self.shown_seq):
                    view.show(event.to_json())
                return Exit.INTERRUPTED
            except OSError:  # stdout is closed, so nobody can read the answer
                await run.cancel(by=login_name())
                await run.wait()
                raise

    async def resume(self, prefix: str) -> Exit:
        repository = self.agent.repository
        found = await find_run(repository, prefix)
        run_id = root_id(found)
        if run_id != found.id:
            self.console.note(f"Run {found.id} is a child. Resuming its root, {run_id}.")
        head = await repository.head(run_id)
        self.resumed_seq = head.seq
        run = await self.agent.resume(run_id)
        if wake_at := (await run.snapshot()).wake_at:
            self.explained = await sleep_reason(run)
            self.console.note(f"Run {run_id} is {sleep_text(wake_at, self.explained)}")
        elif head.lease_left_s:
            self.console.note(f"Run {run_id} has an owner. Following, to take over if it has died.")
        with cancel_on_interrupt():
            try:
                return await self._follow(run, view_for(self.console, as_json=self.as_json))
            except asyncio.CancelledError:
                self.console.note("")
                self.console.note("Leaving the Run resumable. Ctrl-C again quits at once.")
                await self.agent.aclose()
                return Exit.INTERRUPTED

    async def _follow(self, run: Run[Any], view: View) -> Exit:
        """Show events until the Run ends, or waits for something that cannot be decided here."""
        has_slept = False
        if self.resumed_seq:
            await self._ask_if_asleep(run)
        async with aclosing(run.events(after=self.shown_seq)) as events:
            async for event in events:
                if event.seq <= self.resumed_seq:
                    view.replay(event.to_json(), last=event.seq == self.resumed_seq)
                else:
                    view.show(event.to_json())
                self.shown_seq = event.seq
                if event.kind == "run.sleeping" and event.seq > self.resumed_seq:
                    await self._explain_sleep(run)
                has_slept |= event.kind == "run.sleeping"
                if has_slept and event.seq > self.resumed_seq and event.kind in _MAY_END_WORK:
                    await self._ask_if_asleep(run)
                waits = event.kind == "run.waiting" and event.seq >= self.resumed_seq
                if waits and not await self._ask_pending(run):
                    return Exit.WAITING
        return Exit.OK if (await run.snapshot()).status == "completed" else Exit.FAILED

    async def _explain_sleep(self, run: Run[Any]) -> None:
        """The event has only a code, and a wrong `base_url` has the same one as an outage."""
        if (reason := await sleep_reason(run)) and reason != self.explained:
            self.explained = reason
            self.console.note(f"warning: {reason}")
            self.console.note("The Run tries again until its patience runs out. Ctrl-C stops it.")

    async def _ask_if_asleep(self, run: Run[Any]) -> None:
        """While one sub-agent sleeps the Run is not `waiting`, though another may need a person."""
        snapshot = await run.snapshot()
        for item in snapshot.pending if snapshot.wake_at else ():
            if item.call_id in self.asked:
                continue
            if self.keyboard.is_terminal and item.kind != "uncertain":
                await self._ask(run, item)
            elif not isinstance(self.agent.repository, MemoryRepository):
                self.asked.add(item.call_id)
                db = location_of(self.agent.repository)
                for line in *pending_lines(item), *decision_lines(item, db):
                    self.console.note(line)

    async def _ask_pending(self, run: Run[Any]) -> bool:
        """Prompt for each pending item, and return whether the Run can continue."""
        # Use a fresh snapshot, since the list in the `run.waiting` event may be out of date.
        for item in (await run.snapshot()).pending:
            if item.kind != "uncertain" and item.call_id not in self.asked:
                await self._ask(run, item)
        snapshot = await run.snapshot()
        if snapshot.status != "waiting" or snapshot.last_seq > self.shown_seq:
            return True
        for line in self._how_to_continue(run, snapshot.pending):
            self.console.note(line)
        return False

    def _how_to_continue(self, run: Run[Any], pending: list[Pending]) -> Iterator[str]:
        repository = self.agent.repository
        stored = not isinstance(repository, MemoryRepository)
        db = location_of(repository)
        for item in pending:
            yield from pending_lines(item)
            if stored:
                yield from decision_lines(item, db)
        if stored:
            yield "Then, unless a worker is running:"
            yield f"  {command_line('resume', [self.target, run.id], db)}"
        else:
            yield "It is held in memory, so it ends here. Use --db to keep Runs."

    async def _ask(self, run: Run[Any], item: Pending) -> None:
        if not self.keyboard.is_terminal:
            return
        self.asked.add(item.call_id)
        try:
            await (self._ask_question if item.kind == "input" else self._ask_approval)(run, item)
        except PurraError as error:
            if error.code not in ("already_decided", "run_ended"):
                raise
            self.console.note(error.message)  # another process decided first

    async def _ask_approval(self, run: Run[Any], item: Pending) -> None:
        self.console.note(f"The agent wants to call: {call_text(item.tool, item.arguments)}")
        # Repeat the tool's name, since long arguments could scroll it out of sight.
        approved = await self.keyboard.confirm(f"Approve {item.tool}?")
        if approved:
            await run.approve(item.call_id, by=login_name())
        elif approved is not None:
            await run.reject(item.call_id, by=login_name())

    async def _ask_question(self, run: Run[Any], item: Pending) -> None:
        self.console.note(f"The agent asks: {item.arguments['question']}")
        if (answer := await self.keyboard.ask("Your answer: ")) is not None:
            await run.answer(item.call_id, answer, by=login_name())
