"""A memory, and the checks on its parts."""

from datetime import UTC, datetime

from msgspec import Struct

from purra.core.values.checks import check_name
from purra.core.values.errors import PurraError, invalid

MAX_TEXT = 10_000
_MAX_SOURCE = 1000


class Memory(Struct, frozen=True):
    """One text in a `LongTermMemory`. `source` says where it came from, and `at` when, in UTC."""

    id: str
    text: str
    source: str | None
    at: datetime


def check_owner(owner: str) -> None:
    check_name("A memory's owner", owner)
    if owner.isspace():
        raise invalid("A memory's owner must not be blank.")


def check_text(text: object) -> None:
    """The error never quotes the text, which may be private."""
    if not isinstance(text, str):
        raise invalid(f"A memory's text must be a string, not {type(text).__name__}.")
    if len(text) > MAX_TEXT:
        raise PurraError(
            "limit_exceeded",
            f"A memory's text may have {MAX_TEXT:,} characters, and this has {len(text):,}. "
            "Split it into several memories.",
        )
    if not text.strip():
        raise invalid("A memory's text must not be empty.")


def check_id(id: object) -> None:
    """Or `forget` would take a whole `Memory` for an unknown id, and quietly erase nothing."""
    if not isinstance(id, str):
        raise invalid(f"A memory's id must be a string, not {type(id).__name__}.")


def check_source(source: object) -> None:
    if source is not None and not (
        isinstance(source, str) and 0 < len(source) <= _MAX_SOURCE and source.isprintable()
    ):
        raise invalid(
            f"source must be a string of 1 to {_MAX_SOURCE:,} printable characters, "
            f"not {source!r:.80}."
        )


def in_utc(at: object) -> datetime:
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise invalid(f"at must be a datetime with a time zone, not {at!r:.80}.")
    try:
        return at.astimezone(UTC)
    except OverflowError:
        raise invalid(f"at must be in the years 1 to 9999 in UTC, not {at}.") from None


def unknown_memory(id: str) -> PurraError:
    return PurraError("unknown_memory", f"This owner has no memory with the id {id!r:.80}.")
