"""The output items of a Responses stream.

An item is told up to four times: when it is added, in deltas, when it is done, and in the final
response. Compatible servers leave out any of these, and omit, reuse or change ids and indexes.
"""

from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.limits import Limits, exceeded
from purra.core.values.messages import ToolCall
from purra.models.http.encoding import Mender, check_nesting, mend
from purra.models.openai_responses.request import Json, Slot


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
    """What is known of one message, reasoning item or function call."""

    def __init__(self, kind: str, index: int | None, place: int, limits: Limits) -> None:
        self.wire = WireItem(kind)
        self.index = index
        self.place = place  # in the order of arrival, which the index may not follow
        self.done = False
        self._limits = limits
        self._pieces: list[str] = []
        self._size = 0
        self._mender = Mender()

    def likeness(self, index: int | None, *ids: str | None) -> tuple[bool, bool]:
        same_id = any(each and each in (self.wire.id, self.wire.call_id) for each in ids)
        return same_id, index is not None and index == self.index

    def extend(self, piece: str) -> str:
        """Add a delta, and return the part of it that is ready to show."""
        if self.wire.type == "function_call":
            self._size += jsontext.utf8_size(piece)
            if self._size > (limit := self._limits.arguments_bytes):
                raise exceeded("The size of a tool call's arguments", "arguments_bytes", limit)
        self._pieces.append(text := self._mender.feed(piece))
        return text

    def settle(self, wire: WireItem) -> str:
        """Take in the whole item, and return the text that its deltas left out."""
        # The signature from `output_item.done` is the one to replay.
        if self.done and self.wire.encrypted_content:
            wire.id, wire.encrypted_content = self.wire.id, self.wire.encrypted_content
        for name in WireItem.__struct_fields__:
            if value := getattr(wire, name):
                setattr(self.wire, name, value)
        self.done = True
        whole, heard = mend(wire.text()), "".join(self._pieces)
        if wire.type == "function_call" and whole not in ("", "{}"):
            self._pieces, self._size, heard = [], 0, ""
        if len(whole) <= len(heard) or not whole.startswith(heard):
            return ""
        self._mender = Mender()
        return self.extend(whole[len(heard) :])

    def flush(self) -> str:
        """Half of a character that never got its other half."""
        self._pieces.append(rest := self._mender.end())
        return rest

    def refuses(self) -> bool:
        content = self.wire.content
        return isinstance(content, list) and any(part.get("type") == "refusal" for part in content)

    def call(self) -> ToolCall:
        wire = self.wire
        text = "".join(self._pieces) or self.extend(wire.text())
        check_nesting(text, "a tool call's arguments", self._limits)
        arguments = text if text.strip() else "{}"
        return ToolCall(mend(wire.call_id or ""), mend(wire.name or ""), arguments)

    def replayable_reasoning(self) -> bool:
        # An id alone would name an item that the server has not stored.
        wire = self.wire
        return wire.type == "reasoning" and bool(wire.encrypted_content or wire.content)

    def slot(self, *, with_id: bool) -> Slot:
        wire = self.wire
        fields: Json = {"id": wire.id} if with_id and wire.id else {}
        if wire.type == "reasoning":
            kept = {"encrypted_content": wire.encrypted_content, "content": wire.content}
            fields |= {name: value for name, value in kept.items() if value}
            return Slot(wire.type, fields | {"summary": wire.summary or []})
        if wire.phase:
            fields["phase"] = wire.phase
        return Slot(wire.type, fields, sum(map(len, self._pieces)) if wire.type == "message" else 0)
