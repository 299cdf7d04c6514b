"""`ScriptedModel`: a fake model for tests, which plays the replies that it is given."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from purra.core.values import jsontext, prompts, tokens
from purra.core.values.errors import ModelError
from purra.core.values.messages import Message, ToolCall
from purra.core.values.model import (
    Finish,
    ModelCapabilities,
    ModelRequest,
    ReplyPart,
    TextDelta,
    Usage,
)

Part = str | ReplyPart | Exception | Callable[[], Awaitable[object]]
Reply = Part | Sequence[Part]

# How the message begins that tells a model that `on_output` has refused its answer.
_REFUSED = prompts.output_refusal("").partition("\n")[0]

# Maps a model and a point in a conversation to the index of the reply that it gave there.
Played = dict[object, int]
_replay: ContextVar[tuple[Played, str] | None] = ContextVar("replay", default=None)


@contextmanager
def replaying(played: Played, run_id: str) -> Iterator[None]:
    """Make each script repeat its reply at the same point in a conversation, for the crash kit."""
    token = _replay.set((played, run_id))
    try:
        yield
    finally:
        _replay.reset(token)


def call(tool: str, /, **arguments: object) -> ToolCall:
    """Return a call to the named tool with these arguments, as a reply for a `ScriptedModel`."""
    return ToolCall("", tool, jsontext.encode(arguments).decode())


class ScriptedModel:
    """A fake model for tests, which gives the replies that you script.

    `replies` is a list, or a function from the `ModelRequest` to a reply. Concurrent Runs need a
    function. A `Reply` is one part or a list of parts. A part is text, a `call(...)`, anything else
    that a gateway yields, an exception to raise, or an async function to await. Other keywords are
    those of `ModelCapabilities`. `requests` records every request.

    A list is played in order, and a Run that needs more replies fails with `script_ended`. A call
    that a crash interrupts gets the same reply again. Script each answer once: the extra call of
    "model_live", a repeat after a blank reply, and a compaction use up no reply. An answer that
    `on_output` refuses, or that a steering message withdraws, is followed by the next reply.

    Each piece of text and each tool call counts as one output token, and the request's limit
    applies. For other counts, end the reply with a `Finish` that has a `usage`.
    """

    def __init__(
        self,
        replies: Iterable[Reply] | Callable[[ModelRequest], Reply | Awaitable[Reply]],
        *,
        model: str = "scripted",
        **capabilities: Any,
    ) -> None:
        self.capabilities = ModelCapabilities(model, **capabilities)
        self.requests: list[ModelRequest] = []
        self._script = replies if callable(replies) else list(replies)
        self._played = 0

    async def stream(self, request: ModelRequest) -> AsyncIterator[ReplyPart]:
        """Record the request, and yield the parts of the next reply."""
        self.requests.append(request)
        if callable(self._script):
            reply = self._script(request)
            parts, uses = _parts(await reply if inspect.isawaitable(reply) else reply), 0
        else:
            parts, uses = self._next(self._script, request)
        limit = request.max_generation_tokens
        finish, generated = Finish("stop"), 0
        for part in parts:
            if isinstance(part, Exception):
                self._played += uses
                raise part
            if isinstance(part, Finish):
                finish = part
            elif callable(part):
                await part()
            elif generated == limit:
                finish = Finish("length")
                break
            else:
                generated += 1
                if isinstance(part, ToolCall):
                    finish = Finish("tool_calls")
                yield TextDelta(part) if isinstance(part, str) else part
        self._played += uses
        yield self._completed(finish, request, generated)

    def _next(self, script: list[Reply], request: ModelRequest) -> tuple[Sequence[Part], int]:
        """Return the next reply, and how many of the script's replies it uses up (0 or 1)."""
        if request.purpose == "compaction":
            return ["A summary."], 0
        index, uses = self._played, 1
        is_asked_again = request.messages[-1] == prompts.ASK_AGAIN[-1]
        is_refused = request.messages[-1].text.startswith(_REFUSED)
        if (request.purpose == "presentation" or is_asked_again) and index and not is_refused:
            index, uses = index - 1, 0
        if (earlier := self._replayed(script, request, index)) is not None:
            index, uses = earlier, int(earlier == self._played)
        if index == len(script):
            message = f"The script has {len(script)} replies, and the Run asked for another."
            raise ModelError("script_ended", message)
        parts = _parts(script[index])
        if request.purpose == "presentation":
            parts = [part for part in parts if isinstance(part, str | TextDelta)]
        return parts, uses

    def _replayed(self, script: list[Reply], request: ModelRequest, index: int) -> int | None:
        """Under the crash kit, the reply already given at this point. If none, `index` is noted."""
        if (replay := _replay.get()) is None:
            return None
        played, run_id = replay
        prints = [_fingerprint(message, run_id) for message in request.messages]
        point = self, request.purpose, *prints
        # A crash can make a steered message join the conversation at an earlier turn.
        turn = self, request.purpose, None, *(it for it in prints if it[0] != "user")
        if point in played:
            return played[point]
        if index == len(script):
            return played.get(turn)
        if not _raises(script[index]):
            played[point] = index
            played.setdefault(turn, index)
        return None

    def _completed(self, finish: Finish, request: ModelRequest, generated: int) -> Finish:
        usage = finish.usage
        if usage is None and self.capabilities.reports_usage:
            input_tokens = tokens.of_message(request.messages[-1])
            usage = Usage(input_tokens=input_tokens, generation_tokens=generated)
        applied = finish.applied_max_generation_tokens or request.max_generation_tokens
        return replace(finish, usage=usage, applied_max_generation_tokens=applied)


def _parts(reply: Reply) -> Sequence[Part]:
    return reply if isinstance(reply, list | tuple) else [reply]  # type: ignore[list-item]


def _raises(reply: Reply) -> bool:
    return any(isinstance(part, Exception) for part in _parts(reply))


def _fingerprint(message: Message, run_id: str) -> tuple[object, ...]:
    """A message without what differs from one Run to the next: ids, and what tools returned."""
    calls = tuple((call.name, call.arguments) for call in message.tool_calls)
    text = "" if message.role == "tool" else message.text.replace(run_id, "")
    return message.role, text, calls
