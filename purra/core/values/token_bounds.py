"""Upper bounds on the tokens of input that no provider has counted yet.

No tokenizer makes more than one token of a byte. The bytes of an image or a document say little
about its tokens, so those are bounded by assumption. `docs/money.md` states each one.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from purra.core.values import jsontext
from purra.core.values.jsontext import utf8_size
from purra.core.values.limits import Limits
from purra.core.values.messages import File, Message, is_text_file, parts_of

# For the markers that go round each message, tool call and part.
_FRAME = 32
# For the words in which a gateway says where a text file begins and ends.
_FILE_LABEL = 64
# A document is compressed, and each of its pages is counted as its text and as an image too.
_TOKENS_IN_A_DOCUMENT_BYTE = 8


def of_json(value: object) -> int:
    """Providers lay JSON out again for the model, with spaces after its commas and colons."""
    if not value:
        return 0
    text = jsontext.encode(value)
    return len(text) + text.count(b",") + text.count(b":")


def of_messages(messages: Iterable[Message], limits: Limits, window: int | None) -> int:
    """Images and documents count for no more than the context `window` can hold."""
    text = media = 0
    for message in messages:
        text += _FRAME + utf8_size(message.tool_call_id or "") + of_json(message.provider_state)
        for call in message.tool_calls:
            text += _FRAME + utf8_size(call.id + call.name + call.arguments)
            text += call.arguments.count(",") + call.arguments.count(":")  # as in `of_json`
        parts = parts_of(message.content)
        text += _FRAME * max(0, len(parts) - 1)
        for part in parts:
            if isinstance(part, str):
                text += utf8_size(part)
            elif not isinstance(part, File):
                media += limits.image_tokens
            elif is_text_file(part):
                text += _FILE_LABEL + utf8_size((part.name or "") + part.media_type)
                text += _as_utf8(part)
            else:
                media += limits.image_tokens + _TOKENS_IN_A_DOCUMENT_BYTE * len(part.data)
    return text + min(media, window or media)


def _as_utf8(file: File) -> int:
    """The most bytes of a text file once it is decoded, which can turn one byte into three."""
    if not re.search(r'charset=(?!"?utf-?8)', file.media_type, re.IGNORECASE):
        with suppress(UnicodeError):
            file.data.decode()
            return len(file.data)
    return 3 * len(file.data)
