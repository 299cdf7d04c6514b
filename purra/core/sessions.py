"""What a Run adds to its session, less anything that would fail each later Run.

A provider that refuses a request does not say which message it objects to. The suspects are those
that it has not accepted before: the last ones of a Run that ended with no answer.
"""

from collections.abc import Iterable
from dataclasses import replace

from purra.core import prompts, tokens
from purra.core.messages import Image, Message
from purra.core.state import Tree

_REFUSALS = frozenset({"context_exceeded", "invalid_request", "model_refused"})
# These are usually passing faults, but some servers and gateways fail so on an unreadable image.
_FAULTS = frozenset({"provider_error", "gateway_error", "capability_missing"})
_KEPT_TOKENS = 64
_NO_ANSWER = Message("assistant", prompts.NO_ANSWER)


def transcript(tree: Tree, messages: list[Message]) -> list[Message]:
    """An ended Run's `messages`, as the session keeps them. Empty, if its input was refused."""
    run = tree.root
    if run.answered:
        return messages
    code = run.stop.code if run.stop else None
    if code in _REFUSALS and not tree.calls:
        return []
    messages = [*messages, _NO_ANSWER]  # some providers insist that the roles take turns
    if run.draft is not None:  # so the provider has accepted all of them
        return messages
    results = [place for place in _suspects(messages) if messages[place].role == "tool"]
    if code == "context_exceeded":
        for place in results:
            text = tokens.cut(messages[place].text, _KEPT_TOKENS)
            messages[place] = replace(messages[place], content=text)
    elif code in _REFUSALS:
        _leave_out_suspects(messages)
    elif code in _FAULTS:
        _leave_out_images(messages, results)
    return messages


def join(transcripts: Iterable[list[Message]]) -> list[Message]:
    """A session's history. A Run that was refused at once may have been so for an earlier one."""
    history: list[Message] = []
    for messages in transcripts:
        if messages:
            history += messages
        else:
            _leave_out_suspects(history)
    return history


def _suspects(messages: list[Message]) -> list[int]:
    """The places of the messages from the model's last reply on, if no answer followed them."""
    places: list[int] = []
    if messages[-1:] == [_NO_ANSWER]:
        for place in reversed(range(len(messages))):
            message = messages[place]
            if message == _NO_ANSWER or message.role == "system":
                continue
            if message.role == "assistant":
                return [*places, place] if message.tool_calls else places
            if message.role == "user" and message.provider_state:  # a summary
                break
            places.append(place)
    return places


def _leave_out_suspects(messages: list[Message]) -> None:
    """Images go first, as the likeliest cause. Text goes only if there are none."""
    places = _suspects(messages)
    if not _leave_out_images(messages, places):
        for place in places:
            messages[place] = _without_text(messages[place])


def _leave_out_images(messages: list[Message], places: list[int]) -> bool:
    found = False
    for place in places:
        content = messages[place].content
        if not isinstance(content, str) and any(isinstance(part, Image) for part in content):
            parts = (prompts.IMAGE_LEFT_OUT if isinstance(it, Image) else it for it in content)
            messages[place], found = replace(messages[place], content="\n".join(parts)), True
    return found


def _without_text(message: Message) -> Message:
    """The calls stay, and so does whether each took effect, or the model might repeat a write."""
    if message.role == "assistant":
        return replace(message, provider_state=None)
    if message.role == "user":
        return replace(message, content=prompts.MESSAGE_LEFT_OUT)
    if not message.is_error:
        return replace(message, content=prompts.RESULT_LEFT_OUT)
    text = message.text
    is_ours = text in (prompts.OUTCOME_UNKNOWN, prompts.DID_NOT_HAPPEN, prompts.NOT_RUN)
    if is_ours or text.startswith(prompts.ALREADY_WROTE):
        return message
    return replace(message, content=prompts.ERROR_LEFT_OUT)
