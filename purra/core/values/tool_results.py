"""Converts a tool's return value to the content that the model reads."""

from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Content, Image


def to_content(value: object, agent: AgentSpec) -> Content:
    """It shortens what is too large, and never raises, since the tool has had its effect."""
    room = agent.limits.tool_result_bytes
    if isinstance(value, Image):
        value = [value]
    if not (isinstance(value, list | tuple) and any(isinstance(part, Image) for part in value)):
        return _cut(_text(value), room)
    parts: list[str | Image] = []
    for item in value:
        part = _fit(item, room, agent) if isinstance(item, Image) else _cut(_text(item), room)
        parts.append(part)
        room = max(0, room - (len(part.data) if isinstance(part, Image) else len(part)))
    return tuple(parts)


def _fit(image: Image, room: int, agent: AgentSpec) -> str | Image:
    if not agent.model.images:
        return "[an image, left out: this model takes none]"
    if len(image.data) > room:
        return f"[an image of {len(image.data)} bytes, cut: past the limit tool_result_bytes]"
    return image


def _text(value: object) -> str:
    if isinstance(value, str):
        return str.__str__(value)  # msgspec refuses subclasses
    try:
        return jsontext.encode(msgspec.to_builtins(value, enc_hook=_to_builtin)).decode()
    except Exception:
        return f"[a {type(value).__name__}, which has no JSON form]"


def _to_builtin(value: Any) -> object:
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(mode="json")
    if hasattr(value, "keys"):  # a mapping, or a database row
        return dict(value)
    return str(value)


def _cut(text: str, room: int) -> str:
    size = jsontext.utf8_size(text)
    if size <= room:
        return text
    kept = text[:room].encode(errors="replace")[:room].decode(errors="ignore")
    return f"{kept}\n[cut: {size} bytes is past the limit tool_result_bytes]"
