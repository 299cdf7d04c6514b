"""Converting an MCP result to text and images."""

from base64 import b64decode
from contextlib import suppress

from mcp import types

from purra.core.values import jsontext
from purra.core.values.messages import Image

# The types that every provider accepts. Another would stay in the history and fail later requests.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def parts_of(result: types.CallToolResult) -> list[str | Image]:
    parts = [_part(block) for block in result.content]
    data = result.structured_content
    if data is not None and not any(_repeats(part, data) for part in parts):
        parts.append(jsontext.encode(data).decode())
    return parts


def _repeats(part: str | Image, data: object) -> bool:
    """Whether `part` duplicates the structured content, as the protocol asks servers to do."""
    if isinstance(part, Image):
        return False
    if data in ({"result": part}, {"content": part}):  # many servers wrap a text like this
        return True
    with suppress(ValueError, RecursionError):
        return bool(jsontext.decode(part.encode()) == data)
    return False


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return _binary(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _binary(blob.blob, blob.mime_type)
        case types.ResourceLink():
            return f"[a link to {block.name}: {block.uri}]"
    return f"[{block.type}, left out]"


def _binary(encoded: str, media_type: str | None) -> str | Image:
    if media_type in _IMAGE_TYPES:
        with suppress(ValueError):
            if data := b64decode(encoded):
                return Image(data, media_type)
    return f"[{media_type or 'binary'} data, left out]"
