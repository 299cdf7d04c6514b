"""Converting an MCP result to text, images and files."""

import re
from base64 import b64decode
from contextlib import suppress
from urllib.parse import unquote

from mcp import types

from purra.core.values import jsontext
from purra.core.values.messages import IMAGE_TYPES, File, Image, Part, is_text_file

_FILE_TYPE = "application/pdf"


def parts_of(result: types.CallToolResult) -> list[Part]:
    parts = [_part(block) for block in result.content]
    data = result.structured_content
    if data is not None and not any(_repeats(part, data) for part in parts):
        parts.append(jsontext.encode(data).decode())
    return parts


def as_text(part: Part) -> str:
    return (
        part if isinstance(part, str) else "[an image]" if isinstance(part, Image) else "[a file]"
    )


def _repeats(part: Part, data: object) -> bool:
    """Whether `part` duplicates the structured content, as the protocol asks servers to do."""
    if not isinstance(part, str):
        return False
    if data in ({"result": part}, {"content": part}):  # many servers wrap a text like this
        return True
    with suppress(ValueError, RecursionError):
        return bool(jsontext.decode(part.encode()) == data)
    return False


def _part(block: types.ContentBlock) -> Part:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return _binary(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _binary(blob.blob, blob.mime_type, str(blob.uri))
        case types.ResourceLink():
            return f"[a link to {block.name}: {block.uri}]"
    return f"[{block.type}, left out]"


def _binary(encoded: str, media_type: str | None, uri: str = "") -> Part:
    kind = (media_type or "").partition(";")[0].strip().lower()
    with suppress(ValueError):
        data = b64decode(encoded)
        if data and kind in IMAGE_TYPES:
            return Image(data, kind)
        # A server that does not look at a file calls it `application/octet-stream`, or nothing.
        if data and (kind == _FILE_TYPE or data.startswith(b"%PDF-")):
            name = unquote(re.split("[?#]", uri)[0].rpartition("/")[2])
            return File(data, _FILE_TYPE, name=name[:200] or None)
        if is_text_file(File(data, kind)) and not kind.startswith("image/"):
            return f"[{uri}]\n{data.decode()}"
    return f"[{media_type or 'binary'} data, left out]"
