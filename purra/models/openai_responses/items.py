"""Assembles the output items of a Responses stream.

An item is sent up to four times: when it is added, in deltas, when it is done, and in the final
response. Compatible servers leave out any of these, and omit, reuse or change ids and indexes.
"""

from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.limits import Limits, exceeded
from purra.core.values.messages import ToolCall
from purra.models.http.encoding import SurrogateBuffer, check_nesting, fix_surrogates
from purra.models.openai_responses.request import ItemLayout, Json


class WireItem(msgspec.Struct):
    type: str = ""
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None  # Text by the standard, and an object from some servers.
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None

    def text(self) -> str:
        if self.type == "function_call":
            whole = "" if self.arguments is None else self.arguments
            return whole if isinstance(whole, str) else jsontext.encode(whole).decode()
        if isinstance(self.content, str):
            return self.content
        parts = self.content or self.summary or ()
        return "".join(str(part.get("text") or part.get("refusal") or "") for part in parts)


class Item:
    """One message, reasoning item or function call, as received so far."""

    def __init__(self, kind: str, index: int | None, arrival: int, limits: Limits) -> None:
        self.wire = WireItem(kind)
        self.index = index
        self.arrival = arrival  # its position by arrival, which the index may not follow
        self.done = False
        self._limits = limits
        self._pieces: list[str] = []
        self._size = 0
        self._surrogates = SurrogateBuffer()

    def match_score(self, index: int | None, *ids: str | None) -> tuple[bool, bool]:
        """Whether an id matches, and whether the index does. A greater score is a better match."""
        same_id = any(each and each in (self.wire.id, self.wire.call_id) for each in ids)
        return same_id, index is not None and index == self.index

    def extend(self, piece: str) -> str:
        """Add a delta, and return the part of it that is ready to show."""
        if self.wire.type == "function_call":
            self._size += jsontext.utf8_size(piece)
            if self._size > (limit := self._limits.arguments_bytes):
                raise exceeded("The size of a tool call's arguments", "arguments_bytes", limit)
        self._pieces.append(text := self._surrogates.feed(piece))
        return text

    def merge(self, wire: WireItem) -> str:
        """Merge in the complete item, and return the text that its deltas left out."""
        # The signature from `output_item.done` is the one to replay.
        if self.done and self.wire.encrypted_content:
            wire.id, wire.encrypted_content = self.wire.id, self.wire.encrypted_content
        for name in WireItem.__struct_fields__:
            if value := getattr(wire, name):
                setattr(self.wire, name, value)
        self.done = True
        whole, received = fix_surrogates(wire.text()), "".join(self._pieces)
        if wire.type == "function_call" and whole not in ("", "{}"):
            self._pieces, self._size, received = [], 0, ""
        if len(whole) <= len(received) or not whole.startswith(received):
            return ""
        self._surrogates = SurrogateBuffer()
        return self.extend(whole[len(received) :])

    def flush(self) -> str:
        """Return U+FFFD if the text ended in half of a surrogate pair."""
        self._pieces.append(rest := self._surrogates.end())
        return rest

    def refuses(self) -> bool:
        content = self.wire.content
        return isinstance(content, list) and any(part.get("type") == "refusal" for part in content)

    def call(self) -> ToolCall:
        wire = self.wire
        text = "".join(self._pieces) or self.extend(wire.text())
        check_nesting(text, "a tool call's arguments", self._limits)
        arguments = text if text.strip() else "{}"
        return ToolCall(
            fix_surrogates(wire.call_id or ""), fix_surrogates(wire.name or ""), arguments
        )

    def replayable_reasoning(self) -> bool:
        # An id alone would name an item that the server has not stored.
        wire = self.wire
        return wire.type == "reasoning" and bool(wire.encrypted_content or wire.content)

    def layout(self, *, with_id: bool) -> ItemLayout:
        wire = self.wire
        fields: Json = {"id": wire.id} if with_id and wire.id else {}
        if wire.type == "reasoning":
            kept = {"encrypted_content": wire.encrypted_content, "content": wire.content}
            fields |= {name: value for name, value in kept.items() if value}
            return ItemLayout(wire.type, fields | {"summary": wire.summary or []})
        if wire.phase:
            fields["phase"] = wire.phase
        return ItemLayout(
            wire.type, fields, sum(map(len, self._pieces)) if wire.type == "message" else 0
        )
