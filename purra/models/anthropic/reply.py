"""Parses the events of a Messages API reply into deltas, tool calls and a `Finish`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.limits import exceeded
from purra.core.values.messages import ToolCall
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
from purra.models.anthropic.content import Block
from purra.models.anthropic.request import Prompt
from purra.models.http.encoding import SurrogateBuffer, check_nesting, decode_event, fix_surrogates
from purra.models.http.errors import ErrorInStream

_WINDOW_FULL = "model_context_window_exceeded"
_EARLY_STOPS: dict[str, FinishReason] = {
    "max_tokens": "length",
    _WINDOW_FULL: "length",
    "refusal": "refusal",
    # A proxy that translates from Chat Completions may pass these on.
    "length": "length",
    "content_filter": "refusal",
}
# `pause_turn` is for server-side tools, which we never offer, and it leaves no usable answer.
# The last two are Bedrock's.
_FAILURE_REASONS = (
    "pause_turn",
    "schema_enforcement_failed",
    "error",
    "malformed_tool_use",
    "malformed_model_output",
)
_KIND_OF_DELTA = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
}


class _Details(msgspec.Struct):
    thinking_tokens: int | None = None


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _StopDetails(msgspec.Struct):
    explanation: str | None = None


class _Piece(msgspec.Struct):
    """A content block, a delta of one, or the delta of the message."""

    type: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Event(msgspec.Struct):
    """An event, or a whole message."""

    type: str = ""
    index: int | None = None
    message: "_Event | None" = None
    content: list[_Piece] | None = None
    content_block: _Piece | None = None
    delta: _Piece | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event, strict=False)


@dataclass(slots=True)
class _Block:
    start: _Piece
    pieces: list[str] = field(default_factory=list)
    signature: str = ""
    size: int = 0


class MessagesParser:
    """The `ReplyParser` of this API. Each instance parses one reply."""

    def __init__(self, request: ModelRequest, model: str) -> None:
        self.ended = False
        self.complete = False
        self._request = request
        self._model = model
        self._blocks: list[_Block] = []
        self._by_index: dict[int | None, _Block] = {}
        self._text, self._thinking = SurrogateBuffer(), SurrogateBuffer()
        self._reason: FinishReason | None = None
        self._window_full = False
        self._explanation = ""
        self._counts: dict[str, int] = {}
        self._has_final_usage = False

    @property
    def has_output(self) -> bool:
        return bool(self._blocks) or self._has_final_usage

    def feed(self, event: str, data: str) -> Sequence[ReplyPart]:
        if data.strip() == "[DONE]":
            self.ended = self.complete = True
        if self.ended or event == "ping" or not data.strip():
            return ()
        parsed = decode_event(data, _EVENT, self._request.limits)
        kind = parsed.type or event
        if parsed.error or kind == "error":
            raise ErrorInStream(data)
        if kind == "content_block_delta" and parsed.delta:
            return self._continue(parsed.index, parsed.delta)
        if kind == "content_block_start" and (start := parsed.content_block):
            return self._extend(self._begin(parsed.index, start), start)
        if kind == "message_start" and parsed.message:
            if self._blocks:
                raise ErrorInStream("a second message began before the first had ended")
            self._add_usage(parsed.message.usage)
        elif kind == "message_delta":
            self._stop(parsed.delta or parsed, parsed.usage)
        elif kind == "message_stop":
            self.ended = self.complete = True
        elif kind == "message" and parsed.content is not None and not self._blocks:
            # From a server that ignores `stream`.
            self._stop(parsed, parsed.usage)
            return [p for it in parsed.content for p in self._extend(self._begin(None, it), it)]
        return ()

    def finish(self) -> Sequence[ReplyPart]:
        usage = self._usage()
        calls = [self._call(block) for block in self._blocks if block.start.type == "tool_use"]
        reason = self._reason or "stop"
        limit = self._request.max_generation_tokens
        hit_limit = limit is not None and usage is not None and usage.generation_tokens >= limit
        # Some servers say "tool_use", or nothing, when it was the limit that stopped the model.
        if (
            reason == "stop"
            and hit_limit
            and (self._reason is None or self._last_call_is_incomplete())
        ):
            reason = "length"
        if reason != "stop":
            calls = []
        text = self._text.end()
        if reason == "refusal" and not any(b.size for b in self._blocks if b.start.type == "text"):
            text += fix_surrogates(self._explanation)
        finish = Finish(
            "tool_calls" if calls else reason,
            usage=usage,
            applied_max_generation_tokens=limit,
            provider_state=self._state() if reason == "stop" else None,
        )
        if self._window_full:
            raise WindowFull(finish)
        return [*([TextDelta(text)] if text else []), *calls, finish]

    def _begin(self, index: int | None, start: _Piece) -> _Block:
        # Always a new block, so that calls stay apart when a server reuses an index.
        block = self._by_index[index] = self._by_index[None] = _Block(start)
        self._blocks.append(block)
        return block

    def _continue(self, index: int | None, delta: _Piece) -> Sequence[ReplyPart]:
        kind, block = _KIND_OF_DELTA.get(delta.type), self._by_index.get(index)
        if kind == "tool_use" and block is None:
            raise ErrorInStream("arguments came for a tool call that had not begun")
        if kind in ("text", "thinking") and (block is None or block.start.type != kind):
            block = self._begin(index, _Piece(kind))
        return self._extend(block, delta) if block else ()

    def _extend(self, block: _Block, piece: _Piece) -> Sequence[ReplyPart]:
        kind = block.start.type
        if kind == "text" and (text := self._text.feed(piece.text or "")):
            block.size += len(text)
            return (TextDelta(text),)
        if kind == "thinking":
            block.signature = piece.signature or block.signature
            if text := self._thinking.feed(piece.thinking or ""):
                block.pieces.append(text)
                return (ReasoningDelta(text),)
        if kind == "tool_use" and piece.partial_json:
            block.pieces.append(piece.partial_json)
            block.size += jsontext.utf8_size(piece.partial_json)
            self._check_size(block.size)
        return ()

    def _stop(self, stop: _Piece | _Event, usage: _Usage | None) -> None:
        self._add_usage(usage)
        self._has_final_usage |= usage is not None and usage.output_tokens is not None
        if stop.stop_reason in _FAILURE_REASONS:
            raise ErrorInStream(f"the model stopped with the reason {stop.stop_reason!r}")
        if stop.stop_reason and self._reason in (None, "stop"):
            self.complete = True
            self._reason = _EARLY_STOPS.get(stop.stop_reason, "stop")
            self._window_full = stop.stop_reason == _WINDOW_FULL
            self._explanation = (stop.stop_details or _StopDetails()).explanation or ""

    def _add_usage(self, usage: _Usage | None) -> None:
        if usage is None:
            return
        counts = msgspec.structs.asdict(usage)
        counts["thinking_tokens"] = (usage.output_tokens_details or _Details()).thinking_tokens
        # Each count is a running total, so it replaces the last. A later zero means "not counted".
        for name, count in counts.items():
            if isinstance(count, int) and (count > 0 or (count == 0 and name not in self._counts)):
                self._counts[name] = count

    def _usage(self) -> Usage | None:
        counts = self._counts
        prompt = sum(count for name, count in counts.items() if name.endswith("input_tokens"))
        generation = counts.get("output_tokens", 0)
        # The output count in `message_start` is only a token or two, so a final one is needed.
        if not (self._has_final_usage and "input_tokens" in counts and prompt + generation):
            return None
        return Usage(
            input_tokens=prompt,
            generation_tokens=generation,
            reasoning_tokens=counts.get("thinking_tokens"),
            cached_input_tokens=counts.get("cache_read_input_tokens"),
            cache_write_tokens=counts.get("cache_creation_input_tokens"),
        )

    def _call(self, block: _Block) -> ToolCall:
        start, text = block.start, fix_surrogates("".join(block.pieces))
        if not text.strip():
            given = start.input or {}
            text = fix_surrogates(
                given if isinstance(given, str) else jsontext.encode(given).decode()
            )
            self._check_size(jsontext.utf8_size(text))
        check_nesting(text, "a tool call's arguments", self._request.limits)
        return ToolCall(fix_surrogates(start.id or ""), fix_surrogates(start.name or ""), text)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._request.limits.arguments_bytes):
            raise exceeded("The size of a tool call's arguments", "arguments_bytes", limit)

    def _last_call_is_incomplete(self) -> bool:
        if not self._blocks or (last := self._blocks[-1]).start.type != "tool_use":
            return False
        try:
            jsontext.decode("".join(last.pieces))
        except ValueError:
            return not last.start.input
        return False

    def _state(self) -> object:
        """The `provider_state` that lets the thinking be sent back, or None if there is none."""
        layout: list[Block | int | None] = []
        for block in self._blocks:
            match kind := block.start.type:
                case "thinking":
                    text = "".join(block.pieces)
                    layout.append({"type": kind, "thinking": text, "signature": block.signature})
                case "redacted_thinking":
                    layout.append({"type": kind, "data": block.start.data or ""})
                case "text":
                    layout.append(block.size)
                case "tool_use":
                    layout.append(None)
        if not any(isinstance(item, dict) for item in layout):
            return None
        return Prompt(self._request, self._model).state(layout)
