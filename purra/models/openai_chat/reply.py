"""Parses the events of a Chat Completions stream into deltas, tool calls and a `Finish`."""

from collections.abc import Sequence
from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.model import (
    Finish,
    FinishReason,
    ModelRequest,
    ReasoningDelta,
    ReplyPart,
    TextDelta,
    Usage,
    WindowFull,
)
from purra.models.http.encoding import HEARTBEATS, SurrogateBuffer, decode_event, fix_surrogates
from purra.models.http.errors import ErrorInStream
from purra.models.openai_chat.request import State
from purra.models.openai_chat.tool_calls import Fragment, ToolCallAssembler
from purra.models.openai_common.usage import WireUsage, read_usage

_WINDOW_FULL = ("model_length", "model_context_window_exceeded", "context_length_exceeded")
_EARLY_STOPS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    **dict.fromkeys(_WINDOW_FULL, "length"),
    "content_filter": "refusal",
    "refusal": "refusal",
    "safety": "refusal",
    "recitation": "refusal",
    "sensitive": "refusal",
    "prohibited_content": "refusal",
    "blocklist": "refusal",
    "spii": "refusal",
}
_FAILURE_REASONS = {
    "error",
    "abort",
    "cancelled",
    "network_error",
    "insufficient_system_resource",
    "unexpected_tool_call",
    "function_call_filter",
    "repetition",
}


class _Part(msgspec.Struct):
    text: str | None = None
    thinking: "list[_Part] | str | None" = None


class _Delta(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[Fragment] | None = None
    extra_content: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    usage: WireUsage | None = None
    error: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: WireUsage | None = None
    error: Any = None
    message: Any = None
    detail: Any = None
    x_groq: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk, strict=False)


class ChatParser:
    """The `ReplyParser` of this API. Each instance parses one reply."""

    def __init__(self, request: ModelRequest, tag: str) -> None:
        self.ended = False
        self.complete = False
        self.has_output = False
        self._request = request
        self._tag = tag
        self._text = SurrogateBuffer()
        self._reasoning = _Reasoning()
        self._thinking: list[str] = []
        self._in_thought = False
        self._calls = ToolCallAssembler(request.tools, request.limits)
        self._streaming = False
        self._reason: FinishReason | None = None
        self._window_full = False
        self._refused = False
        self._usage: Usage | None = None

    def feed(self, event: str, data: str) -> Sequence[ReplyPart]:
        if not data.startswith("{"):
            word = data.strip()
            if word == "[DONE]":
                self.ended = self.complete = True
            if self.ended or word in ("", "null", *HEARTBEATS) or event in HEARTBEATS:
                return ()
        chunk = decode_event(data, _CHUNK, self._request.limits)
        bare_error = chunk.choices is None and (chunk.message or chunk.detail)
        if chunk.error or (bare_error and event not in HEARTBEATS):
            raise ErrorInStream(data)
        if isinstance(chunk.x_groq, dict) and chunk.x_groq.get("error"):
            raise ErrorInStream(jsontext.encode(chunk.x_groq).decode())
        if chunk.usage:
            self._usage = read_usage(chunk.usage) or self._usage
        if not chunk.choices:
            return ()
        choice = chunk.choices[0]
        if choice.error:
            raise ErrorInStream(jsontext.encode(choice.error).decode())
        if choice.usage:
            self._usage = read_usage(choice.usage) or self._usage
        if choice.finish_reason:
            self._note_finish(choice.finish_reason.lower())
        if choice.delta:
            self._streaming = True
            return self._read(choice.delta)
        # A server that ignores `stream` sends one message. After deltas, it would be a repeat.
        return self._read(choice.message) if choice.message and not self._streaming else ()

    def finish(self) -> Sequence[ReplyPart]:
        parts: list[ReplyPart] = []
        if rest := self._text.end():
            parts.append(TextDelta(rest))
        reason = self._final_reason()
        calls = self._calls.finish() if reason == "stop" else []
        extras = [extra for _, extra in calls]
        state = State(
            self._tag,
            self._reasoning.fields(has_calls=bool(calls)),
            extras if any(extras) else [],
            "".join(self._thinking),
        )
        has_state = state.fields or state.extra_content or state.thinking
        finish = Finish(
            "tool_calls" if calls else reason,
            usage=self._usage,
            applied_max_generation_tokens=self._request.max_generation_tokens,
            provider_state=msgspec.to_builtins(state) if has_state else None,
        )
        if self._window_full:
            raise WindowFull(finish)
        return [*parts, *(call for call, _ in calls), finish]

    def _read(self, delta: _Delta) -> list[ReplyPart]:
        self.has_output = self.has_output or any(msgspec.structs.astuple(delta))
        parts: list[ReplyPart] = []
        text = delta.content
        if isinstance(text, list):
            if thinking := self._reasoning.surrogates.feed(_thinking(text)):
                self._thinking.append(thinking)
                parts.append(ReasoningDelta(thinking))
            text = "".join(part.text or "" for part in text)
        # Gemini sends its thoughts as content, flagged, and closes their tag in the answer.
        if delta.extra_content and _take_thought_flag(delta):
            thought, closed, text = (text or "").removeprefix("<thought>").partition("</thought>")
            self._in_thought = not closed
            if thought := self._reasoning.surrogates.feed(thought):
                parts.append(ReasoningDelta(thought))
        elif text and self._in_thought:
            text, self._in_thought = text.removeprefix("</thought>"), False
        if (
            delta.reasoning_content is not None
            or delta.reasoning
            or delta.reasoning_details
            or delta.extra_content
        ) and (thinking := self._reasoning.add(delta)):
            parts.append(ReasoningDelta(thinking))
        if delta.refusal:
            self._refused = True
            text = (text or "") + delta.refusal
        if text and (text := self._text.feed(text)):
            parts.append(TextDelta(text))
        for fragment in delta.tool_calls or ():
            self._calls.add(fragment)
        return parts

    def _note_finish(self, reason: str) -> None:
        kind = reason.partition(":")[0]  # Gemini adds a detail: "content_filter: RECITATION".
        if kind in _FAILURE_REASONS or kind.startswith("malformed"):
            raise ErrorInStream(f"the model stopped with the finish reason {reason!r}")
        self.complete = True
        # A later "stop" must not hide that the reply was cut short.
        if self._reason in (None, "stop"):
            self._reason = _EARLY_STOPS.get(kind, "stop")
            self._window_full = kind in _WINDOW_FULL

    def _final_reason(self) -> FinishReason:
        if self._reason in ("length", "refusal"):
            return self._reason
        # Some servers say "tool_calls", or nothing, when it was the limit that stopped the model.
        limit, usage = self._request.max_generation_tokens, self._usage
        hit_limit = limit is not None and usage is not None and usage.generation_tokens >= limit
        if hit_limit and (self._reason is None or self._calls.cut_short()):
            return "length"
        return "refusal" if self._refused else "stop"


class _Reasoning:
    """Collects the model's reasoning, to send it back in the same fields that it came in."""

    def __init__(self) -> None:
        self.surrogates = SurrogateBuffer()
        self._field = ""
        self._pieces: list[str] = []
        self._blocks: list[tuple[dict[str, Any], list[str]]] = []
        self._extra_content: Any = None

    def add(self, delta: _Delta) -> str:
        """Keep what `delta` holds, and return its readable text."""
        self._extra_content = delta.extra_content or self._extra_content
        detailed = "".join([self._add_block(block) for block in delta.reasoning_details or ()])
        plain = delta.reasoning if isinstance(delta.reasoning, str) else ""
        if delta.reasoning_content is not None:
            self._field = "reasoning_content"
        elif plain:
            self._field = self._field or "reasoning"
        # Where a server fills several of these, they hold the same text.
        text = self.surrogates.feed(delta.reasoning_content or plain or detailed)
        if text:
            self._pieces.append(text)
        return text

    def fields(self, *, has_calls: bool) -> dict[str, Any]:
        """What to send back on this assistant message."""
        fields: dict[str, Any] = {}
        if self._blocks:
            fields["reasoning_details"] = [
                block | {_text_key(block): fix_surrogates("".join(pieces))} if pieces else block
                for block, pieces in self._blocks
            ]
        # DeepSeek and Kimi require `reasoning_content` back, even an empty one beside calls.
        required = self._field == "reasoning_content" and (self._pieces or has_calls)
        if required or (self._field and has_calls and not self._blocks):
            fields[self._field] = "".join(self._pieces)
        if self._extra_content:
            fields["extra_content"] = self._extra_content
        return fields

    def _add_block(self, block: dict[str, Any]) -> str:
        if not (self._blocks and _continues(self._blocks[-1][0], block)):
            self._blocks.append((block, []))
        merged, pieces = self._blocks[-1]
        merged.update({key: value for key, value in block.items() if value})
        text = block.get(_text_key(block))
        if not isinstance(text, str):
            return ""
        pieces.append(text)
        return text


def _take_thought_flag(delta: _Delta) -> bool:
    """Remove Gemini's flag, if set. Sent back, it would mark the whole answer as a thought."""
    match delta.extra_content:
        case {"google": {"thought": True, **rest}}:
            delta.extra_content = {"google": rest} if rest else None
            return True
    return False


def _continues(last: dict[str, Any], block: dict[str, Any]) -> bool:
    """Whether `block` is more of `last`. A signature covers a block's whole text, and ends it."""
    return (
        block.get("type") in ("reasoning.text", "reasoning.summary")
        and all(last.get(key) == block.get(key) for key in ("type", "index"))
        and not last.get("signature")
    )


def _text_key(block: dict[str, Any]) -> str:
    return "summary" if block.get("type") == "reasoning.summary" else "text"


def _thinking(parts: list[_Part]) -> str:
    return "".join(
        "".join(inner.text or "" for inner in part.thinking)
        if isinstance(part.thinking, list)
        else part.thinking or ""
        for part in parts
    )
