"""The request for a model call, built without walking or copying the history."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import overload

from purra.core.journal.public_events import OutputDelta, PlanningDelta
from purra.core.machine.state import Attempt, RunState
from purra.core.values.messages import Message
from purra.core.values.model import ModelRequest


class Conversation(Sequence[Message]):
    """A fixed view of a list that only grows, between a few messages at either end."""

    __slots__ = ("_body", "_head", "_size", "_tail")

    def __init__(
        self, head: Sequence[Message], body: list[Message], tail: Sequence[Message] = ()
    ) -> None:
        self._head, self._body, self._size, self._tail = head, body, len(body), tail

    def __len__(self) -> int:
        return len(self._head) + self._size + len(self._tail)

    def __iter__(self) -> Iterator[Message]:
        return chain(self._head, islice(self._body, self._size), self._tail)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        places = range(len(self))
        if isinstance(index, slice):
            return [self[place] for place in places[index]]
        place = places[index] - len(self._head)
        if place < 0:
            return self._head[place]
        return self._body[place] if place < self._size else self._tail[place - self._size]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def build(run: RunState, attempt: Attempt) -> ModelRequest:
    return ModelRequest(
        Conversation(run.instructions, run.window.messages, run.tail),
        tools=run.offered if run.draft is None else (),
        output_schema=run.agent.output_schema if run.on_last_step else None,
        max_generation_tokens=attempt.limit,
        result_capacity_target_tokens=run.order.result_capacity_target_tokens,
        purpose=attempt.purpose,
        limits=run.agent.limits,
    )


def shown_as(run: RunState, attempt: Attempt) -> type[OutputDelta | PlanningDelta] | None:
    """The event in which this call's text streams to the public, if it does."""
    if run.task:
        return PlanningDelta if attempt.purpose == "planning" else None
    if run.agent.presentation == "none" or run.agent.output_schema:
        return None
    if run.agent.presentation == "direct" or attempt.purpose == "presentation":
        return OutputDelta
    return OutputDelta if run.on_last_step and not run.presents else None
