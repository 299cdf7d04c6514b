"""The events of a Responses stream, read into deltas, tool calls and a finish."""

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
)
from purra.models.http.encoding import HEARTBEATS, decode_event
from purra.models.http.errors import StreamFault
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


class ResponsesReply:
    """One reply, read as it arrives."""

    def __init__(self, request: ModelRequest, tag: str) -> None:
        self.ended = False
        self.whole = False
        self._request = request
        self._tag = tag
        self._items: list[Item] = []
        # So that no event costs a search of thousands of items: those that are not done, and
        # each item under every index and id that it has had.
        self._open: dict[Item, None] = {}
        self._known: dict[int | str | None, set[Item]] = {}
        self._reason: FinishReason = "stop"
        self._refused = False
        self._usage: Usage | None = None

    def feed(self, event: str, data: str) -> Sequence[ReplyPart]:
        if not data.startswith("{"):
            word = data.strip()
            if word == "[DONE]":
                # Not this API's marker: a proxy may add it to a stream that broke off.
                self.ended = True
                self.whole = all(item.done for item in self._items) and any(
                    item.wire.type != "reasoning" for item in self._items
                )
            if self.ended or word in ("", "null", *HEARTBEATS) or event in HEARTBEATS:
                return ()
        told = decode_event(data, _EVENT, self._request.limits)
        name = told.type or event
        if (kind := _DELTAS.get(name)) and isinstance(told.delta, str):
            self._refused |= name == "response.refusal.delta" and told.delta != ""
            item = self._current(kind, told)
            return _shown(item, item.extend(told.delta))
        bare_complaint = (told.message or told.detail) and name not in HEARTBEATS
        if told.error or name in ("error", "response.error") or bare_complaint:
            raise StreamFault(data)
        if name in _ENDINGS:
            return self._end(told.response or told, name.removeprefix("response."))
        if told.output is not None:
            return self._end(told, "")
        if name == "response.function_call_arguments.done":
            whole = WireItem("function_call", arguments=told.arguments)
            item = self._current(whole.type, told)
            item.settle(whole)
            item.done = False  # `output_item.done` may follow, and must find it.
        elif told.item and told.item.type in _KINDS:
            return self._item_event(name, told.item, told.output_index)
        return ()

    def finish(self) -> Sequence[ReplyPart]:
        parts = [part for item in self._items for part in _shown(item, item.flush())]
        reason = self._final_reason()
        called = [item for item in self._items if item.wire.type == "function_call"]
        calls = [item.call() for item in called] if reason == "stop" else []
        finish = Finish(
            "tool_calls" if calls else reason,
            usage=self._usage,
            applied_max_generation_tokens=self._request.max_generation_tokens,
            provider_state=self._state() if reason == "stop" else None,
        )
        return [*parts, *calls, finish]

    def _item_event(self, name: str, wire: WireItem, index: int | None) -> list[ReplyPart]:
        if name == "response.output_item.added":
            wire.encrypted_content = None  # It may be incomplete until the item is done.
            self._file(self._begin(wire.type, index), wire.id, wire.call_id).wire = wire
        elif name == "response.output_item.done" and not self._repeats(wire, index):
            item = self._match(wire, index, self._open)
            del self._open[item]
            return _shown(item, item.settle(wire))
        return []

    def _repeats(self, wire: WireItem, index: int | None) -> bool:
        alike = self._alike(None, wire.id, wire.call_id)
        return all(item.done for item in alike) and any(
            (item.index, item.wire.call_id, item.wire.text()) == (index, wire.call_id, wire.text())
            for item in alike
        )

    def _begin(self, kind: str, index: int | None) -> Item:
        item = Item(kind, index, len(self._items), self._request.limits)
        self._items.append(item)
        self._open[item] = None
        return self._file(item, index)

    def _file(self, item: Item, *keys: int | str | None) -> Item:
        for key in set(keys) - {None, ""}:
            self._known.setdefault(key, set()).add(item)
        return item

    def _alike(self, index: int | None, *ids: str | None) -> list[Item]:
        filed = {item for key in (index, *ids) for item in self._known.get(key, ())}
        return [item for item in filed if any(item.likeness(index, *ids))]

    def _current(self, kind: str, told: _Event) -> Item:
        """The item that a delta adds to: the likeliest, and of equals the latest."""
        keys = told.output_index, told.item_id
        if len(self._open) > 1 and (
            alike := [it for it in self._alike(*keys) if it.wire.type == kind and not it.done]
        ):
            return max(alike, key=lambda item: (item.likeness(*keys), item.place))
        latest = next((item for item in reversed(self._open) if item.wire.type == kind), None)
        return latest or self._begin(kind, told.output_index)

    def _match(self, wire: WireItem, index: int | None, among: dict[Item, None]) -> Item:
        """The item that `wire` tells in full: the likeliest, and of equals the earliest."""
        kind, keys = wire.type, (index, wire.id, wire.call_id)
        alike = [it for it in self._alike(*keys) if it.wire.type == kind and it in among]
        best = max(alike, key=lambda it: (it.likeness(*keys), -it.place), default=None)
        best = best or next((it for it in among if it.wire.type == kind), None)
        return self._file(best or self._begin(kind, index), wire.id, wire.call_id)

    def _end(self, response: _Response, outcome: str) -> list[ReplyPart]:
        if response.error:
            raise StreamFault(jsontext.encode(response.error).decode())
        if failed := {outcome, response.status} & {"failed", "cancelled"}:
            raise StreamFault(f"the response has the status {min(map(str, failed))!r}")
        self.ended = True
        self.whole = bool(outcome) or response.status not in ("queued", "in_progress")
        why = (response.incomplete_details or _Incomplete()).reason
        if why or "incomplete" in (outcome, response.status):
            self._reason = "refusal" if why == "content_filter" else "length"
        if response.usage:
            self._usage = _usage(response.usage)

        parts: list[ReplyPart] = []
        unlisted, listed = dict.fromkeys(self._items), []
        for index, wire in enumerate(response.output or ()):
            if wire.type in _KINDS:
                item = self._match(wire, index, unlisted)
                unlisted.pop(item, None)
                listed.append(item)
                parts += _shown(item, item.settle(wire))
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
        spent = limit is not None and usage is not None and usage.generation_tokens >= limit
        cut = any(item.wire.status == "incomplete" for item in self._items)
        return "length" if spent or cut else "stop"

    def _state(self) -> object:
        kept = [i for i in self._items if i.wire.type != "reasoning" or i.replayable_reasoning()]
        # Ids pair an item with the reasoning before it, and OpenAI refuses one without the other.
        reasoning = [item for item in self._items if item.wire.type == "reasoning"]
        paired = bool(reasoning) and all(item.replayable_reasoning() for item in reasoning)
        slots = [item.slot(with_id=paired or item.wire.type == "reasoning") for item in kept]
        worth_keeping = any(slot.fields for slot in slots)
        return msgspec.to_builtins(State(self._tag, slots)) if worth_keeping else None


def _shown(item: Item, text: str) -> list[ReplyPart]:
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
