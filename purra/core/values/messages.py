"""The conversation between a user, a model and its tools."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Image:
    """An image in a `Message` or a tool's result: its bytes, or a `url` for the provider to fetch.

    It may be JPEG, PNG, GIF or WebP. The gateway needs `images=True`.
    """

    data: bytes = field(default=b"", repr=False)
    media_type: str = "image/png"
    _: KW_ONLY
    url: str | None = None


class _FileContent(Struct, frozen=True, array_like=True):
    """The positional arguments of `File`. A Struct's fields are keyword-only class by class."""

    data: bytes
    media_type: str


# It is stored as an array. Release 0.1 would take any object among the parts for an `Image`.
class File(_FileContent, frozen=True, kw_only=True, tag="file"):
    """A document, such as a PDF, in a `Message` or a tool's result.

    `name` is the file name that the model sees. The gateway needs `files=True`.
    """

    name: str | None = None

    def __repr__(self) -> str:
        return f"File(media_type={self.media_type!r}, name={self.name!r})"


Part = str | Image | File
Content = str | Sequence[Part]


# The types that every provider accepts. Another would stay in the history and fail later requests.
IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")

_TEXT_TYPE = (
    r"text/.*|.*\+(json|xml|yaml)|message/rfc822|application/(x-)?"
    r"(csv|graphql|javascript|json[l5]?|ndjson|sh|sql|tex|toml|typescript|xml|yaml)"
)


def is_text_file(file: File) -> bool:
    return re.fullmatch(_TEXT_TYPE, file.media_type.partition(";")[0].strip().lower()) is not None


def decode_text_file(file: File) -> str:
    """Decode by the declared charset, or else as UTF-16 if it has that BOM, or else as UTF-8."""
    declared = re.search(r'charset="?([\w-]+)', file.media_type, re.IGNORECASE)
    is_utf16 = file.data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = declared[1] if declared else "utf-16" if is_utf16 else "utf-8"
    try:
        text = file.data.decode(encoding, "replace")
    except (LookupError, UnicodeError):
        text = file.data.decode(errors="replace")
    return text.removeprefix("\ufeff")


def parts_of(content: Content) -> Sequence[Part]:
    return (content,) if isinstance(content, str) else content


def with_note(note: str, content: Content) -> Content:
    """The note comes first, so that it survives if the content is ever shortened."""
    if isinstance(content, str):
        return f"{note}\n{content}" if content else note
    return note, *content


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to call a tool. `arguments` is JSON text, which may be invalid."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation. `content` is a string, or a list of text, images and files.

    An "assistant" message may have `tool_calls`. A "tool" message holds the result of the call
    `tool_call_id`, with `is_error` set if the call failed. `provider_state` is JSON data, such as
    signed reasoning, that the gateway needs back unchanged in later requests.
    """

    role: Role
    content: Content
    _: KW_ONLY
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    provider_state: Any = None

    def __post_init__(self) -> None:
        # Tuples, so that a message equals itself after a trip through the journal.
        if type(self.content) is list:
            object.__setattr__(self, "content", tuple(self.content))
        if type(self.tool_calls) is list:
            object.__setattr__(self, "tool_calls", tuple(self.tool_calls))

    @property
    def text(self) -> str:
        """The text of the content, without its images and files."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part for part in self.content if isinstance(part, str))
