"""Lets a SQL store keep one copy of an Agent's description for all of its Runs.

A Run's first segment describes its Agents, with their instructions and every tool's schema, which
can be most of a short Run's bytes. The store cuts that part out as it writes the segment, and puts
it back as it reads, so nothing outside the store can tell.
"""

from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from purra.core.journal.segments import Segment

# A shorter description stays in its segment, which saves a row and an index entry.
_LEAST_BYTES = 1024
# JSON never holds this byte, so Purra 0.1 refuses a segment with a gap, and does not misread it.
_GAP = b"\0"


class Spec(NamedTuple):
    """The JSON of a Run's Agents, and the digest under which it is stored."""

    digest: bytes
    data: bytes


class _Event(Struct):
    agents: Raw = Raw()


_FIRST_SEGMENT = msgspec.json.Decoder(tuple[float, float, list[_Event]])


def split(segment: bytes) -> tuple[bytes, Spec | None]:
    """A first segment with a gap in it, and what was there. A wrapper's own bytes stay whole."""
    try:
        events = _FIRST_SEGMENT.decode(segment)[2] if len(segment) >= _LEAST_BYTES else []
    except (ValueError, TypeError, RecursionError):
        return segment, None
    data = next((bytes(it.agents) for it in events if len(it.agents) >= _LEAST_BYTES), None)
    if data is None:
        return segment, None
    return segment.replace(data, _GAP, 1), Spec(sha256(data).digest()[:16], data)


def join(first: int, last: int, data: bytes, spec: bytes | None) -> Segment:
    """A stored segment with its gap filled. One that an erasure has rewritten is whole already."""
    return Segment(first, last, data if spec is None else data.replace(_GAP, spec, 1))
