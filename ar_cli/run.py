"""`ar run`: one message, or a chat."""

import asyncio
import getpass
import json
import uuid
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from typing import Any

from ar_cli.console import Console
from ar_cli.exits import Exit, report
from ar_cli.keyboard import Keyboard, cancel_on_interrupt
from ar_cli.views import Output, View, view_for
from purra import Agent, Budgets, MemoryRepository, Pending, PurraError, Run
from purra.loading import load_agent
from purra.repositories import open_repository

_NEEDS = {"approval": "approval of", "input": "an answer to", "uncertain": "the outcome of"}


def run_agent(
    console: Console, target: str, message: str | None, *, db: str | None, output: Output
) -> Exit:
    # Before the loop starts, since the module may run a loop of its own as it is imported.
    agent = load_agent(target)
    return asyncio.run(_converse(console, agent, message, db, output))


async def _converse(
    console: Console, agent: Agent[Any], message: str | None, db: str | None, output: Output
) -> Exit:
    async with AsyncExitStack() as stack:
        if db is not None:
            agent = agent.replace(repository=await stack.enter_async_context(open_repository(db)))
        await stack.enter_async_context(agent)
        conversation = _Conversation(agent, console, Keyboard(console), output)
        return await (conversation.chat() if message is None else conversation.send(message))


@dataclass
class _Conversation:
    agent: Agent[Any]
    console: Console
    keyboard: Keyboard
    output: Output
    session: str | None = None
    shown_seq: int = 0
    asked: set[str] = field(default_factory=set)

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
                code = report(self.console, error)
            if code is Exit.INTERRUPTED and self.keyboard.is_terminal:
                continue
            if code in (Exit.INTERRUPTED, Exit.WAITING):  # a waiting Run holds its session
                return code
            worst = max(worst, code)
        return worst

    async def send(self, message: str) -> Exit:
        budgets = self.agent.budgets or Budgets(None)
        run = await self.agent.submit(message, budgets=budgets, session=self.session)
        view = view_for(self.output, self.console)
        self.shown_seq, self.asked = 0, set()
        with cancel_on_interrupt():
            try:
                return await self._follow(run, view)
            except asyncio.CancelledError:
                self.console.note("")
                self.console.note("Canceling. Ctrl-C again quits at once.")
                await run.cancel(by=_user())
                async for event in run.events(after=self.shown_seq):
                    view.show(event.to_json())
                return Exit.INTERRUPTED
            except OSError:  # nobody can read the answer any more
                await run.cancel(by=_user())
                await run.wait()
                raise

    async def _follow(self, run: Run[Any], view: View) -> Exit:
        async with aclosing(run.events(after=self.shown_seq)) as events:
            async for event in events:
                view.show(event.to_json())
                self.shown_seq = event.seq
                if event.kind == "run.waiting" and not await self._decide(run):
                    return Exit.WAITING
        return Exit.OK if (await run.snapshot()).status == "completed" else Exit.FAILED

    async def _decide(self, run: Run[Any]) -> bool:
        """Ask about what the Run waits for, and say whether it can go on."""
        # Not the event's own list, as the Run may have moved on since.
        for item in (await run.snapshot()).pending:
            if item.kind == "approval" and item.call_id not in self.asked:
                await self._ask(run, item)
        snapshot = await run.snapshot()
        if snapshot.status != "waiting" or snapshot.last_seq > self.shown_seq:
            return True
        for item in snapshot.pending:
            self.console.note(f"Run {run.id} waits for {_NEEDS[item.kind]} call {item.call_id}:")
            self.console.note(f"  {_call(item)}")
        if isinstance(self.agent.repository, MemoryRepository):
            self.console.note("It is held in memory, so it ends here. Use --db to keep Runs.")
        return False

    async def _ask(self, run: Run[Any], item: Pending) -> None:
        if not self.keyboard.is_terminal:
            return
        self.asked.add(item.call_id)
        self.console.note(f"The agent wants to call: {_call(item)}")
        # The name comes again, as long arguments could scroll the first one out of sight.
        approved = await self.keyboard.confirm(f"Approve {item.tool}?")
        try:
            if approved:
                await run.approve(item.call_id, by=_user())
            elif approved is not None:
                await run.reject(item.call_id, by=_user())
        except PurraError as error:
            if error.code not in ("already_decided", "run_ended"):
                raise
            self.console.note(error.message)  # another process got there first


def _call(item: Pending) -> str:
    return f"{item.tool} {json.dumps(item.arguments, ensure_ascii=False)}"


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        return None
