"""Parses the events of a Responses stream into deltas, tool calls and a `Finish`."""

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
from purra.models.http.encoding import HEARTBEATS, decode_event
from purra.models.http.errors import ErrorInStream
from purra.models.http.overflow import is_overflow
from purra.models.openai_common.usage import Details, WireUsage, read_usage
from purra.models.openai_responses.items import Item, WireItem
from purra.models.openai_responses.request import State

_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_KINDS = frozenset(_DELTAS.values())
_ENDINGS = ("response.completed", "response.done", "response.incomplete", "response.failed")


class _Counts(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    status: str | int | None = None
    output: list[WireItem] | None = None
    usage: _Counts | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(_Response):
    """An event, or the response itself from a server that ignores `stream`."""

    type: str | None = None
    output_index: int | None = None
    item_id: str | None = None
    delta: Any = None
    arguments: Any = None
    item: WireItem | None = None
    response: _Response | None = None
    message: Any = None
    detail: Any = None


_EVENT = msgspec.json.Decoder(_Event, strict=False)


class ResponsesParser:
    """The `ReplyParser` of this API. Each instance parses one reply."""

    def __init__(self, request: ModelRequest, tag: str) -> None:
        self.ended = False
        self.complete = False
        self._request = request
        self._tag = tag
        self._items: list[Item] = []
        # Two indexes, so that an event need not search thousands of items: the items that are not
        # done, and each item under every index and id that it has had.
        self._open: dict[Item, None] = {}
        self._by_key: dict[int | str | None, set[Item]] = {}
        self._reason: FinishReason = "stop"
        self._window_full = False
        self._refused = False
        self._usage: Usage | None = None

    @property
    def has_output(self) -> bool:
        return bool(self._items) or self._usage is not None

    def feed(self, event: str, data: str) -> Sequence[ReplyPart]:
        if not data.startswith("{"):
            word = data.strip()
            if word == "[DONE]":
                # This API has no such marker, and a proxy may add it to a stream that broke off.
                self.ended = True
                self.complete = all(item.done for item in self._items) and any(
                    item.wire.type != "reasoning" for item in self._items
                )
            if self.ended or word in ("", "null", *HEARTBEATS) or event in HEARTBEATS:
                return ()
        parsed = decode_event(data, _EVENT, self._request.limits)
        name = parsed.type or event
        if (kind := _DELTAS.get(name)) and isinstance(parsed.delta, str):
            self._refused |= name == "response.refusal.delta" and parsed.delta != ""
            item = self._item_for_delta(kind, parsed)
            return _deltas(item, item.extend(parsed.delta))
        bare_error = (parsed.message or parsed.detail) and name not in HEARTBEATS
        if parsed.error or name in ("error", "response.error") or bare_error:
            raise ErrorInStream(data)
        if name in _ENDINGS:
            return self._end(parsed.response or parsed, name.removeprefix("response."))
        if parsed.output is not None:
            return self._end(parsed, "")
        if name == "response.function_call_arguments.done":
            whole = WireItem("function_call", arguments=parsed.arguments)
            item = self._item_for_delta(whole.type, parsed)
            item.merge(whole)
            item.done = False  # `output_item.done` may follow, and must find it.
        elif parsed.item and parsed.item.type in _KINDS:
            return self._item_event(name, parsed.item, parsed.output_index)
        return ()

    def finish(self) -> Sequence[ReplyPart]:
        parts = [part for item in self._items for part in _deltas(item, item.flush())]
        reason = self._final_reason()
        called = [item for item in self._items if item.wire.type == "function_call"]
        calls = [item.call() for item in called] if reason == "stop" else []
        finish = Finish(
            "tool_calls" if calls else reason,
            usage=self._usage,
            applied_max_generation_tokens=self._request.max_generation_tokens,
            provider_state=self._state() if reason == "stop" else None,
        )
        if self._window_full:
            raise WindowFull(finish)
        return [*parts, *calls, finish]

    def _item_event(self, name: str, wire: WireItem, index: int | None) -> list[ReplyPart]:
        if name == "response.output_item.added":
            wire.encrypted_content = None  # It may be incomplete until the item is done.
            self._index_by(self._begin(wire.type, index), wire.id, wire.call_id).wire = wire
        elif name == "response.output_item.done" and not self._is_duplicate(wire, index):
            item = self._match(wire, index, self._open)
            del self._open[item]
            return _deltas(item, item.merge(wire))
        return []

    def _is_duplicate(self, wire: WireItem, index: int | None) -> bool:
        candidates = self._candidates(None, wire.id, wire.call_id)
        return all(item.done for item in candidates) and any(
            (item.index, item.wire.call_id, item.wire.text()) == (index, wire.call_id, wire.text())
            for item in candidates
        )

    def _begin(self, kind: str, index: int | None) -> Item:
        item = Item(kind, index, len(self._items), self._request.limits)
        self._items.append(item)
        self._open[item] = None
        return self._index_by(item, index)

    def _index_by(self, item: Item, *keys: int | str | None) -> Item:
        for key in set(keys) - {None, ""}:
            self._by_key.setdefault(key, set()).add(item)
        return item

    def _candidates(self, index: int | None, *ids: str | None) -> list[Item]:
        indexed = {item for key in (index, *ids) for item in self._by_key.get(key, ())}
        return [item for item in indexed if any(item.match_score(index, *ids))]

    def _item_for_delta(self, kind: str, parsed: _Event) -> Item:
        """Find the item that a delta belongs to: the best match, and the latest in a tie."""
        keys = parsed.output_index, parsed.item_id
        if len(self._open) > 1 and (
            candidates := [
                it for it in self._candidates(*keys) if it.wire.type == kind and not it.done
            ]
        ):
            return max(candidates, key=lambda item: (item.match_score(*keys), item.arrival))
        latest = next((item for item in reversed(self._open) if item.wire.type == kind), None)
        return latest or self._begin(kind, parsed.output_index)

    def _match(self, wire: WireItem, index: int | None, among: dict[Item, None]) -> Item:
        """Find the item that `wire` completes: the best match, and the earliest in a tie."""
        kind, keys = wire.type, (index, wire.id, wire.call_id)
        candidates = [it for it in self._candidates(*keys) if it.wire.type == kind and it in among]
        best = max(candidates, key=lambda it: (it.match_score(*keys), -it.arrival), default=None)
        best = best or next((it for it in among if it.wire.type == kind), None)
        return self._index_by(best or self._begin(kind, index), wire.id, wire.call_id)

    def _end(self, response: _Response, outcome: str) -> list[ReplyPart]:
        if response.usage:
            self._usage = _usage(response.usage)
        if response.error:
            raise ErrorInStream(jsontext.encode(response.error).decode())
        if failed := {outcome, response.status} & {"failed", "cancelled"}:
            raise ErrorInStream(f"the response has the status {min(map(str, failed))!r}")
        self.ended = True
        self.complete = bool(outcome) or response.status not in ("queued", "in_progress")
        why = (response.incomplete_details or _Incomplete()).reason
        if why or "incomplete" in (outcome, response.status):
            self._reason = "refusal" if why == "content_filter" else "length"
            self._window_full = is_overflow("", names=(why or "")[:100])

        parts: list[ReplyPart] = []
        unlisted, listed = dict.fromkeys(self._items), []
        for index, wire in enumerate(response.output or ()):
            if wire.type in _KINDS:
                item = self._match(wire, index, unlisted)
                unlisted.pop(item, None)
                listed.append(item)
                parts += _deltas(item, item.merge(wire))
        if not unlisted:
            self._items = listed
        return parts

    def _final_reason(self) -> FinishReason:
        if self._reason != "stop":
            return self._reason
        if self._refused or any(item.refuses() for item in self._items):
            return "refusal"
        # llama.cpp says "completed" when it was the limit that stopped the model.
        limit, usage = self._request.max_generation_tokens, self._usage
        hit_limit = limit is not None and usage is not None and usage.generation_tokens >= limit
        cut = any(item.wire.status == "incomplete" for item in self._items)
        return "length" if hit_limit or cut else "stop"

    def _state(self) -> object:
        kept = [i for i in self._items if i.wire.type != "reasoning" or i.replayable_reasoning()]
        # Ids pair an item with the reasoning before it, and OpenAI refuses one without the other.
        reasoning = [item for item in self._items if item.wire.type == "reasoning"]
        paired = bool(reasoning) and all(item.replayable_reasoning() for item in reasoning)
        layouts = [item.layout(with_id=paired or item.wire.type == "reasoning") for item in kept]
        has_state = any(layout.fields for layout in layouts)
        return msgspec.to_builtins(State(self._tag, layouts)) if has_state else None


def _deltas(item: Item, text: str) -> list[ReplyPart]:
    if not text or item.wire.type == "function_call":
        return []
    return [TextDelta(text) if item.wire.type == "message" else ReasoningDelta(text)]


def _usage(counts: _Counts) -> Usage | None:
    as_chat = WireUsage(
        prompt_tokens=counts.input_tokens,
        completion_tokens=counts.output_tokens,
        total_tokens=counts.total_tokens,
        prompt_tokens_details=counts.input_tokens_details,
        completion_tokens_details=counts.output_tokens_details,
    )
    return read_usage(as_chat)
