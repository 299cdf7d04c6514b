"""Assembles tool calls from the fragments in a Chat Completions stream.

OpenAI numbers each call and names it once. Compatible servers leave out, reuse or repeat the
index, the id and the name, so no one of them can be trusted to say where a call begins.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.limits import Limits, exceeded
from purra.core.values.messages import ToolCall
from purra.core.values.model import ToolSpec
from purra.models.http.encoding import check_nesting, fix_surrogates

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class Function(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: Any = None  # Text by the standard, and an object from some servers.


class Fragment(msgspec.Struct):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Any = None


class _ArgumentsText:
    """Streamed JSON text. `closed` tells if its object has ended, and scans each piece once."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.size = 0
        self._scanned = self._depth = 0
        self._opened = self._in_string = self._escaped = False

    def closed(self) -> bool:
        for piece in self.pieces[self._scanned :]:
            start, self._escaped = int(self._escaped), False
            for mark in _STRUCTURE.findall(piece, start):
                if mark == '"':
                    self._in_string = not self._in_string
                elif mark == "\\":
                    self._escaped = True
                elif mark in ("{", "}") and not self._in_string:
                    self._opened = True
                    self._depth += 1 if mark == "{" else -1
        self._scanned = len(self.pieces)
        return self._opened and self._depth <= 0


@dataclass(slots=True)
class _Call:
    index: int | None
    id: str = ""
    name: str = ""
    arguments: _ArgumentsText = field(default_factory=_ArgumentsText)
    extra_content: Any = None
    name_repeated: bool = False  # the name was repeated since the last piece of the arguments


class ToolCallAssembler:
    """Collects the tool calls of one reply."""

    def __init__(self, tools: Sequence[ToolSpec], limits: Limits) -> None:
        self._tools = tools
        self._limits = limits
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[str, _Call] = {}

    def add(self, fragment: Fragment) -> None:
        function = fragment.function or Function()
        index, call_id, name = fragment.index, str(fragment.id or ""), function.name or ""
        text = function.arguments
        if not isinstance(text, str):
            text = "" if text is None else jsontext.encode(text).decode()
        if not (call_id or name or text or fragment.extra_content):
            return

        call = self._find_call(index, call_id, name, text) or self._begin(index)
        call.name_repeated |= name == call.name != ""
        if _opens_object(text) and call.arguments.closed():
            if call.arguments.pieces == ["{}"] and (call.id or not call.name_repeated):
                call.arguments = _ArgumentsText()  # That "{}" was a placeholder for these.
            elif call.name_repeated:
                call = self._begin(index, call.id, call.name)
        if name != call.name:
            call.name += name
        call.id = call.id or call_id
        call.extra_content = fragment.extra_content or call.extra_content
        self._by_index[index] = self._by_index[None] = self._by_id[call.id] = call
        if text:
            self._extend(call, text)

    def cut_short(self) -> bool:
        """Whether the last call stops before the end of its arguments."""
        return bool(self._calls) and not self._calls[-1].arguments.closed()

    def finish(self) -> list[tuple[ToolCall, Any]]:
        """Each call, with the provider's `extra_content` for it."""
        unique: dict[object, tuple[ToolCall, Any]] = {}
        for position, call in enumerate(self._calls):
            text = fix_surrogates("".join(call.arguments.pieces))
            check_nesting(text, "a tool call's arguments", self._limits)
            tool_call = ToolCall(
                fix_surrogates(call.id), fix_surrogates(call.name), text if text.strip() else "{}"
            )
            # An identical call with the same id and index is a duplicate, not a second call.
            key = (call.index, tool_call) if call.id else position
            unique.setdefault(key, (tool_call, call.extra_content))
        return list(unique.values())

    def _find_call(self, index: int | None, call_id: str, name: str, text: str) -> _Call | None:
        """Find the call that a fragment continues. Return None if it begins a new one."""
        call = self._by_id.get(call_id) if call_id else None
        if call is None or index not in (None, call.index):
            call = self._by_index.get(index)
        if call is None:
            # A new index begins a call, unless the fragment can only be the rest of the last one.
            last = self._by_index.get(None)
            if last and not name and call_id in ("", last.id) and not last.arguments.closed():
                return None if _opens_object(text) and last.index is not None else last
            return None
        if not (name and call.name):
            other = call_id and call.id and call_id != call.id and call.arguments.closed()
            return None if other and (_opens_object(text) or not text) else call
        if call_id and call_id != call.id and (call.id or call.arguments.closed()):
            return None
        return call if name == call.name or self._completes_name(call, name) else None

    def _completes_name(self, call: _Call, piece: str) -> bool:
        name = call.name + piece
        return not call.arguments.size and any(tool.name.startswith(name) for tool in self._tools)

    def _begin(self, index: int | None, call_id: str = "", name: str = "") -> _Call:
        self._calls.append(_Call(index, call_id, name))
        return self._calls[-1]

    def _extend(self, call: _Call, text: str) -> None:
        call.name_repeated = False
        call.arguments.pieces.append(text)
        call.arguments.size += jsontext.utf8_size(text)
        if call.arguments.size > (limit := self._limits.arguments_bytes):
            raise exceeded("The size of a tool call's arguments", "arguments_bytes", limit)


def _opens_object(text: str) -> bool:
    return text.lstrip().startswith("{")
