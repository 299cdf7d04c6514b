"""Turns each `File` of a conversation into something that the provider takes.

A file stays in a session's history, so one that the provider refused would fail every later call.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

from purra.core.values.messages import (
    IMAGE_TYPES,
    File,
    Image,
    Message,
    Part,
    decode_text_file,
    is_text_file,
)
from purra.core.values.model import ModelCapabilities
from purra.models.http.encoding import fix_surrogates

PDF = "application/pdf"
PLAIN_TEXT = "text/plain"


def fit_files(
    messages: Iterable[Message], model: ModelCapabilities, document_types: Container[str]
) -> list[Message]:
    """Keep files of `document_types`. Any other becomes text, an image, or a note in its place."""
    fitted = list(messages)
    for at, message in enumerate(fitted):
        parts = message.content
        if not isinstance(parts, str) and any(isinstance(part, File) for part in parts):
            content = [_fit(p, model, document_types) if isinstance(p, File) else p for p in parts]
            fitted[at] = replace(message, content=content)
    return fitted


def _fit(file: File, model: ModelCapabilities, document_types: Container[str]) -> Part:
    media_type = file.media_type.partition(";")[0].strip().lower()
    label = f"The file {file.name}" if file.name else "A file"
    label += f" of type {media_type}"
    if is_text_file(file):
        if not (text := fix_surrogates(decode_text_file(file))).strip():
            return f"({label}, which is empty.)"
        if model.files and PLAIN_TEXT in document_types:
            return File(text.encode(), PLAIN_TEXT, name=file.name)
        return f"({label} begins.)\n{text}\n(The file ends.)"
    if not file.data:
        return f"({label}, which is empty.)"
    if model.files and media_type in document_types:
        return File(file.data, media_type, name=file.name)
    if model.images and media_type in IMAGE_TYPES:
        return Image(file.data, media_type)
    return f"({label}, which cannot be shown.)"
