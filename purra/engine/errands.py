"""Model calls made for a planner or a compaction. They go through the journal like any other."""

import asyncio
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

from msgspec import Struct

from purra.core.journal.private_events import TaskFailed, TaskRequested
from purra.core.journal.public_events import PlanningProgress
from purra.core.machine.state import RunState
from purra.core.values import jsontext, tokens
from purra.core.values.checks import check_count
from purra.core.values.errors import ModelError, invalid
from purra.core.values.messages import Message
from purra.core.values.model import Purpose
from purra.engine.jobs import Job


class Errand(Struct):
    """A task's request, which the journal knows only by its digest."""

    messages: tuple[Message, ...]
    output_schema: dict[str, Any] | None
    on_text: Callable[[str, int], object] | None
    outcome: asyncio.Future[str | TaskFailed]
    attempt: int | None = None


class RunTasks:
    """The `Tasks` of one chore. It sets the model one at a time."""

    def __init__(self, job: Job, run: RunState, purpose: Purpose) -> None:
        self.capabilities = run.agent.model
        self.errand: Errand | None = None
        self.public_error: ModelError | None = None  # the latest that `call` raised
        self._job, self._purpose = job, purpose
        self._replies = dict(run.replies)

    async def call(
        self,
        messages: Sequence[Message],
        *,
        output_schema: dict[str, Any] | None = None,
        max_generation_tokens: int | None = None,
        on_text: Callable[[str, int], object] | None = None,
    ) -> str:
        messages = tuple(messages)
        if not messages or not all(isinstance(message, Message) for message in messages):
            raise invalid("tasks.call takes a list of Messages, with at least one.")
        if max_generation_tokens is not None:
            check_count("max_generation_tokens", max_generation_tokens, least=1)
        key = sha256(jsontext.encode([messages, output_schema])).hexdigest()[:32]
        if key in self._replies:
            return self._replies.pop(key)
        await self.idle()
        outcome = asyncio.get_running_loop().create_future()
        self.errand = Errand(messages, output_schema, on_text, outcome)
        size = tokens.of_messages(messages)
        self._job.post(TaskRequested(self._purpose, key, size, max_generation_tokens))
        reply: str | TaskFailed = await asyncio.shield(outcome)
        if isinstance(reply, TaskFailed):
            error = ModelError(reply.code, reply.message)
            self.public_error = None if reply.quotes_host else error
            raise error
        return reply

    def progress(self, text: str) -> None:
        event = PlanningProgress(str(text), self.errand.attempt if self.errand else None)
        self._job.post_from_anywhere(event)

    async def idle(self) -> None:
        """Wait out a task whose caller may have stopped waiting for it."""
        while self.errand and not self.errand.outcome.done():
            await asyncio.wait([self.errand.outcome])
