"""Prompts the user for a Run's approvals and answers, on a terminal."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ar_cli.input.keyboard import Keyboard
from ar_cli.input.user import login_name
from ar_cli.output.console import Console
from ar_cli.output.pending import approval_lines
from purra import Pending, PurraError, Run
from purra.operations.deciding import end_expired
from purra.operations.following import until_not_pending
from purra.operations.time_texts import seconds_until

T = TypeVar("T")

# The codes that mean that the clock, or another process, has decided first.
_TOO_LATE = frozenset({"already_decided", "approval_expired", "not_pending", "run_ended"})


@dataclass
class Prompts:
    """Asks about each item of one Run at most once."""

    run: Run[Any]
    console: Console
    keyboard: Keyboard
    is_workflow: bool
    _asked: set[str] = field(default_factory=set)

    def can_ask(self, item: Pending) -> bool:
        is_for_user = item.kind in ("approval", "input") and item.call_id not in self._asked
        return is_for_user and self.keyboard.is_terminal

    async def ask(self, item: Pending) -> None:
        self._asked.add(item.call_id)
        try:
            await (self._ask_question if item.kind == "input" else self._ask_approval)(item)
        except PurraError as error:
            if error.code in ("hook_failed", "input_refused"):  # from on_result: the item is open
                self.console.error(error.code, error.message)
            elif error.code in _TOO_LATE:
                self.console.note(error.message)
            else:
                raise

    async def _ask_approval(self, item: Pending) -> None:
        asker = self._asker(item)
        self.console.note_lines(
            approval_lines(item.tool, item.arguments, item.note, item.expires_at, asker)
        )
        within_s = seconds_until(item.expires_at) if item.expires_at else None
        try:
            # Repeat the tool's name, since long arguments could scroll it out of sight.
            question = self.keyboard.confirm(f"Approve {item.tool}?", within_s=within_s)
            approved = await self._while_pending(item, question)
        except TimeoutError:
            await end_expired(self.run)
            return
        if approved:
            await self.run.approve(item.call_id, by=login_name())
        elif approved is not None:
            await self.run.reject(item.call_id, by=login_name())

    async def _ask_question(self, item: Pending) -> None:
        self.console.note(f"The {self._asker(item)} asks: {item.arguments['question']}")
        answer = await self._while_pending(item, self.keyboard.ask("Your answer: "))
        if answer is not None:
            await self.run.answer(item.call_id, answer, by=login_name())

    def _asker(self, item: Pending) -> str:
        return "workflow" if self.is_workflow and item.run_id == self.run.id else "agent"

    async def _while_pending(self, item: Pending, question: Coroutine[Any, Any, T]) -> T | None:
        """A workflow may withdraw what it has asked, such as when a sleep wins a race with it."""
        if not self.is_workflow:
            return await question
        asking = asyncio.create_task(question)
        watching = asyncio.create_task(until_not_pending(self.run, item.call_id))
        both: list[asyncio.Task[Any]] = [asking, watching]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in both:
                task.cancel()
            await asyncio.wait(both)
        if not asking.cancelled():
            return asking.result()
        self.keyboard.close_question()
        watching.result()
        self.console.note("That question is closed, since the Run no longer waits for it.")
        return None
