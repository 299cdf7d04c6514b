"""Converts the content of a user's message between the protocol's form and Purra's."""

from base64 import b64encode
from typing import Literal

import msgspec
from msgspec import Struct

from purra.core.values.errors import invalid
from purra.core.values.messages import IMAGE_TYPES, Content, File, Image, Part
from purra.web.ag_ui.protocol import Json


class _Data(Struct, frozen=True, rename="camel"):
    """The only source that is taken. A URL would have the model's server fetch what a user says."""

    type: Literal["data"]
    value: bytes
    mime_type: str


class _Text(Struct, frozen=True, tag="text"):
    text: str


class _Image(Struct, frozen=True, tag="image"):
    source: _Data


class _Document(Struct, frozen=True, tag="document"):
    source: _Data


def from_client(content: object) -> Content:
    if isinstance(content, str):
        return content
    try:
        parts = msgspec.convert(content, list[_Text | _Image | _Document])
    except ValueError as error:
        raise invalid(
            f"A message may have text, and images and documents as data: {error!s:.300}."
        ) from None
    return tuple(map(_from_part, parts))


def for_client(content: Content) -> str | list[Json]:
    return content if isinstance(content, str) else [_to_part(it) for it in content]


def _from_part(part: _Text | _Image | _Document) -> Part:
    if isinstance(part, _Text):
        return part.text
    if isinstance(part, _Document):
        return File(part.source.value, part.source.mime_type)
    if part.source.mime_type not in IMAGE_TYPES:
        raise invalid(f"An image's mimeType must be one of {', '.join(IMAGE_TYPES)}.")
    return Image(part.source.value, part.source.mime_type)


def _to_part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image) and part.url:
        return {"type": "image", "source": {"type": "url", "value": part.url}}
    source = {"type": "data", "value": b64encode(part.data).decode(), "mimeType": part.media_type}
    return {"type": "image" if isinstance(part, Image) else "document", "source": source}
