"""Lets a planner or a compaction call the model, one call at a time, through the journal."""

import asyncio
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

from msgspec import Struct, json

from purra.core.journal.private_events import ModelCompleted, TaskFailed, TaskRequested
from purra.core.journal.public_events import Payload, PlanningProgress
from purra.core.machine.agent_loop.requests import Prompt
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.values import jsontext, token_bounds, tokens
from purra.core.values.checks import check_count
from purra.core.values.errors import ModelError, invalid
from purra.core.values.messages import Message
from purra.core.values.model import Purpose
from purra.engine.activities.jobs import Job

_StoredPrompt = tuple[tuple[Message, ...], dict[str, Any] | None]
_STORED_PROMPT = json.Decoder(_StoredPrompt)


class TaskInput(Struct):
    """The part of a model task that stays in memory."""

    prompt: Prompt
    on_text: Callable[[str, int], object] | None
    outcome: asyncio.Future[ModelCompleted | TaskFailed]
    # The number of the latest model call that was made for it.
    attempt: int | None = None


class ModelTasks:
    """The `purra.Tasks` that one host activity is given."""

    def __init__(self, job: Job, run: AgentRunState, purpose: Purpose) -> None:
        self.capabilities = current_model(run)
        self.latest: TaskInput | None = None
        # The last error that `call` raised, if its message is safe to make public.
        self.public_error: ModelError | None = None
        self._job, self._purpose, self._limits = job, purpose, run.agent.limits
        windows = [model.context_window or 0 for model in run.agent.models]
        self._largest_window = max(windows) if all(windows) else None
        # What the model had already replied when an earlier try of this activity was interrupted.
        self._earlier_replies = dict(run.program.task_replies)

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
        encoded = jsontext.encode([messages, output_schema])
        key = sha256(encoded).hexdigest()[:32]
        if key in self._earlier_replies:
            return self._earlier_replies.pop(key)
        await self.wait_until_idle()
        future = asyncio.get_running_loop().create_future()
        task = self.latest = TaskInput(Prompt(messages, output_schema), on_text, future)
        size = tokens.of_messages(messages)
        most = token_bounds.of_messages(messages, self._limits, self._largest_window)
        most += token_bounds.of_json(output_schema)
        self._job.queue(
            TaskRequested(self._purpose, key, size, max_generation_tokens, most, *_stored(encoded))
        )
        outcome = await asyncio.shield(task.outcome)
        if isinstance(outcome, TaskFailed):
            error = ModelError(outcome.code, outcome.message)
            self.public_error = None if outcome.quotes_host else error
            raise error
        return outcome.text

    def progress(self, text: str) -> None:
        event = PlanningProgress(str(text), self.latest.attempt if self.latest else None)
        self._job.queue_threadsafe(event)

    def on_commit(self, event: Payload) -> None:
        """Give `call` its outcome, now that the event which settles its task is committed."""
        is_open = self.latest and not self.latest.outcome.done()
        if self.latest and is_open and isinstance(event, ModelCompleted | TaskFailed):
            self.latest.outcome.set_result(event)

    async def wait_until_idle(self) -> None:
        """Wait for the open task to be settled. It goes on even if its caller was cancelled."""
        while self.latest and not self.latest.outcome.done():
            await asyncio.wait([self.latest.outcome])


def _stored(prompt: bytes) -> _StoredPrompt:
    """A planner may send its gateway a role or a part that would make the journal unreadable."""
    try:
        return jsontext.decode(prompt, _STORED_PROMPT)
    except ValueError:
        return (), None
