"""Builds the request for a model call, at a cost that does not grow with the conversation."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, overload

from purra.core.journal.public_events import OutputDelta, PlanningDelta
from purra.core.machine.agent_loop import provider_states
from purra.core.machine.agent_loop.model_calls import ModelCallActivity
from purra.core.machine.agent_loop.state import AgentRunState, current_schema
from purra.core.values.messages import Message
from purra.core.values.model import ModelRequest, Purpose, ToolSpec


class Prompt(NamedTuple):
    """What a model call asks. The rest of its request comes from the Run and the attempt."""

    messages: Sequence[Message]
    output_schema: dict[str, Any] | None
    tools: Sequence[ToolSpec] = ()
    target_tokens: int | None = None
    withheld_tools: Sequence[ToolSpec] = ()


class Conversation(Sequence[Message]):
    """The messages that `body` holds now, between `head` and `tail`, without a copy.

    Messages that are appended to `body` later do not show.
    """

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
        positions = range(len(self))
        if isinstance(index, slice):
            return [self[position] for position in positions[index]]
        position = positions[index] - len(self._head)
        if position < 0:
            return self._head[position]
        return self._body[position] if position < self._size else self._tail[position - self._size]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def next_prompt(run: AgentRunState) -> Prompt:
    """The prompt of the loop's own next call. A model task brings its own instead."""
    loop = run.program
    may_call, follow_up = loop.answer.draft is None, loop.answer.follow_up(run.agent.output_schema)
    return Prompt(
        Conversation(loop.instructions, loop.window.messages, follow_up),
        current_schema(run),
        loop.tool_specs if may_call else (),
        run.request.result_capacity_target_tokens,
        () if may_call else loop.tool_specs,
    )


def build(run: AgentRunState, attempt: ModelCallActivity, prompt: Prompt) -> ModelRequest:
    messages = prompt.messages
    if run.agent.fallbacks:
        messages = provider_states.for_model(messages, run.agent, run.program.model_index)
    return ModelRequest(
        messages,
        tools=prompt.tools,
        output_schema=prompt.output_schema,
        max_generation_tokens=attempt.limit,
        result_capacity_target_tokens=prompt.target_tokens,
        purpose=attempt.purpose,
        limits=run.agent.limits,
        withheld_tools=prompt.withheld_tools,
    )


def public_delta(run: AgentRunState, purpose: Purpose) -> type[OutputDelta | PlanningDelta] | None:
    """The kind of event in which a call's text streams to readers, or None if it is private."""
    if purpose == "planning":
        return PlanningDelta
    if purpose == "compaction" or run.agent.presentation == "none" or run.agent.output_schema:
        return None
    if "on_output" in run.agent.hooks:
        return None
    if run.agent.presentation == "direct" or purpose == "presentation":
        return OutputDelta
    return OutputDelta if run.program.on_last_step and not run.program.presents else None
