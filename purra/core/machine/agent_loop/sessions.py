"""What a Run adds to its session's history, without anything that would make later Runs fail.

A message that a provider rejects would break every later Run of the session, since each sends the
whole history. The provider does not say which message it objects to. But it must be one that it has
never accepted, and those are the last messages of a Run that ended with no answer.

So those messages are cut down in stages, the likeliest cause first: their images and files, then
their text, and then the arguments of their tool calls. Each Run that fails takes one more stage.
`transcript` does that to a Run's own messages. If a Run fails on its very first request, the cause
may be in an earlier Run, whose transcript is already stored. It then leaves a mark, and `join` acts
on that.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Literal

from purra.core.machine.agent_loop import provider_states
from purra.core.machine.agent_loop.state import LoopState
from purra.core.machine.state import Tree
from purra.core.values import prompts, tokens
from purra.core.values.messages import Image, Message, Part, parts_of

_REFUSALS = frozenset({"context_exceeded", "invalid_request", "model_refused"})
# Failures that the request's messages cannot have caused.
_UNRELATED = frozenset(
    {"authentication_failed", "quota_exceeded", "model_not_found", "rate_limited"}
    | {"connection_failed", "model_timeout", "truncated_stream"}
)
_KEPT_TOKENS = 64
_NO_ANSWER = Message("assistant", prompts.NO_ANSWER)
# A key in the `provider_state` of a transcript's last message. It holds the result of `_blame`,
# for `join` to act on, and is never sent to a provider.
_BLAME = "purra.blame"
# The transcript of a Run that adds nothing, since an empty one means that its input was refused.
NO_TURN = [replace(_NO_ANSWER, provider_state={_BLAME: "nothing"})]


def transcript(tree: Tree, loop: LoopState, messages: list[Message]) -> list[Message]:
    """An ended Run's `messages`, as the session keeps them. Empty, if its input was refused.

    They gain any messages that it had not read, and lose an answer that was never given as final.
    """
    messages = provider_states.with_owners(messages, tree.root.agent)
    if tree.status == "completed":
        return messages
    if loop.answer.is_final:
        messages = [*messages[:-1], _NO_ANSWER]
    else:
        messages = _without_an_answer(tree, loop, messages)
    if not (unread := tree.root.unread_messages):
        return messages
    *earlier, last = messages or [replace(_NO_ANSWER, provider_state={_BLAME: "anything"})]
    return [*earlier, *unread, last]


def was_input_refused(tree: Tree, loop: LoopState) -> bool:
    stop = tree.root.stop
    return bool(stop and stop.code in _REFUSALS) and not (tree.calls or loop.answer.is_final)


def _without_an_answer(tree: Tree, loop: LoopState, messages: list[Message]) -> list[Message]:
    if was_input_refused(tree, loop):
        return []
    code = tree.root.stop.code if tree.root.stop else None
    messages = [*messages, _NO_ANSWER]  # some providers insist that the roles take turns
    if loop.answer.draft is not None:  # so the provider has accepted all of them
        return messages
    results = [index for index in _unaccepted(messages) if messages[index].role == "tool"]
    if code == "context_exceeded":
        for index in results:
            text = tokens.cut(messages[index].text, _KEPT_TOKENS)
            messages[index] = replace(messages[index], content=text)
    elif code in _REFUSALS:
        _leave_out_more(messages)
    elif blame := _blame(loop, code):
        _leave_out_media(messages, results)
        if not tree.calls:
            messages[-1] = replace(_NO_ANSWER, provider_state={_BLAME: blame})
    return messages


def join(transcripts: Iterable[list[Message]]) -> list[Message]:
    """A session's history. If a Run's first request failed, earlier messages may be the cause."""
    history: list[Message] = []
    for messages in transcripts:
        if messages == NO_TURN:
            continue
        blame = None if messages else "anything"
        if messages and messages[-1].content == prompts.NO_ANSWER and messages[-1].provider_state:
            blame, messages = messages[-1].provider_state.get(_BLAME), [*messages[:-1], _NO_ANSWER]
        if blame == "anything":
            _leave_out_more(history)
        elif blame == "images":
            _leave_out_media(history, _unaccepted(history))
        history += messages
    ids = [call.id for message in history for call in message.tool_calls]
    return history if len(set(ids)) == len(ids) else list(_with_unique_ids(history, set(ids)))


def _with_unique_ids(history: list[Message], taken: set[str]) -> Iterator[Message]:
    """A provider may reuse the id of a compacted call, which a deletion then brings back."""
    # For each id that has come so far, the one that its latest call has been given.
    latest: dict[str, str] = {}
    for message in history:
        for call in message.tool_calls:
            spares = (it for number in count(len(taken)) if (it := f"call_{number}") not in taken)
            latest[call.id] = next(spares) if call.id in latest else call.id
            taken.add(latest[call.id])
        calls = tuple(replace(it, id=latest[it.id]) for it in message.tool_calls)
        if calls != tuple(message.tool_calls):  # its state may name the former ids
            yield replace(message, tool_calls=calls, provider_state=None)
        else:
            id = message.tool_call_id
            yield replace(message, tool_call_id=id and latest.get(id, id))


def _blame(loop: LoopState, stop_code: str | None) -> Literal["anything", "images"] | None:
    """What may have caused a failure that is not plainly a refusal.

    One that is retryable is most likely an outage, but some servers give one for a broken image.
    """
    failure = loop.failure
    if failure is None or failure.code != stop_code or failure.code in _UNRELATED:
        return None
    if failure.finished or failure.estimate:  # a reply began, so the request was accepted
        return None
    return "images" if failure.retryable or failure.network else "anything"


def _unaccepted(messages: list[Message]) -> list[int]:
    """The indexes of the messages that no provider has accepted yet.

    They run from the model's last reply to the end. There are none if the last Run was answered.
    An undo's turn is no answer.
    """
    indexes: list[int] = []
    end = len(messages)
    while end > 1 and messages[end - 1] == prompts.UNDO_NOTED:
        end -= 2
    if messages[end - 1 : end] == [_NO_ANSWER]:
        for index in reversed(range(len(messages))):
            message = messages[index]
            is_ours = message in (_NO_ANSWER, prompts.UNDO_NOTED) or prompts.is_undo_note(message)
            if is_ours or message.role == "system":
                continue
            if message.role == "assistant":
                return [*indexes, index] if message.tool_calls else indexes
            if message.role == "user" and message.provider_state:  # a compaction's summary
                break
            indexes.append(index)
    return indexes


def _leave_out_more(messages: list[Message]) -> None:
    """Take the next stage: media go first, then text, and last the arguments of the calls."""
    indexes = _unaccepted(messages)
    if _leave_out_media(messages, indexes):
        return
    notes = prompts.RESULT_LEFT_OUT, prompts.ERROR_LEFT_OUT, prompts.MESSAGE_LEFT_OUT
    suspects = [messages[index] for index in indexes]
    has_no_text = all(_without_text(it) == it for it in suspects)
    is_last_stage = has_no_text or any(it.content in notes for it in suspects)
    for index in indexes:
        message = messages[index] = _without_text(messages[index])
        if is_last_stage and message.tool_calls:
            calls = [replace(call, arguments="{}") for call in message.tool_calls]
            messages[index] = replace(message, content="", tool_calls=calls)


def _leave_out_media(messages: list[Message], indexes: list[int]) -> bool:
    found = False
    for index in indexes:
        parts = parts_of(messages[index].content)
        if not all(isinstance(part, str) for part in parts):
            text = "\n".join(map(_text_or_note, parts))
            messages[index], found = replace(messages[index], content=text), True
    return found


def _text_or_note(part: Part) -> str:
    if isinstance(part, str):
        return part
    return prompts.IMAGE_LEFT_OUT if isinstance(part, Image) else prompts.FILE_LEFT_OUT


def _without_text(message: Message) -> Message:
    """The calls stay, and so does whether each took effect, or the model might repeat a write."""
    if message.role == "assistant":
        return replace(message, provider_state=None)
    if message.role == "user":
        return replace(message, content=prompts.MESSAGE_LEFT_OUT)
    if not message.is_error:
        return replace(message, content=prompts.RESULT_LEFT_OUT)
    text = message.text
    is_ours = text in prompts.STOPPED_RESULTS
    if is_ours or text.startswith(prompts.ALREADY_WROTE):
        return message
    return replace(message, content=prompts.ERROR_LEFT_OUT)
