"""The journal as bytes: one segment for each commit. `docs/storage.md` describes the format."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal, Union

import msgspec
from msgspec import Struct

from purra.core.journal.errors import damaged, too_new
from purra.core.journal.events import KINDS, Event, make
from purra.core.journal.private_events import Reasoning
from purra.core.journal.public_events import OutputDelta, Payload, PlanningDelta
from purra.core.values import jsontext
from purra.core.values.budgets import RunUsage
from purra.core.values.errors import PurraError
from purra.core.values.messages import Message
from purra.core.values.pending import Pending
from purra.core.values.snapshot import Status

Delta = OutputDelta | PlanningDelta | Reasoning
# Consecutive deltas of one kind and attempt are stored together, as [letter, attempt, texts].
_Deltas = tuple[Literal["o", "p", "r"], int, list[str]]
_DELTA_TYPES: dict[str, type[Delta]] = {"o": OutputDelta, "p": PlanningDelta, "r": Reasoning}
_LETTERS: dict[type[Payload], str] = {kind: letter for letter, kind in _DELTA_TYPES.items()}

if TYPE_CHECKING:
    Stored = Any
else:
    Stored = Union[(*KINDS, _Deltas)]


class Segment(Struct, frozen=True, gc=False):
    """The events of one commit, numbered `first` to `last`. A store need not decode `data`."""

    first: int
    last: int
    data: bytes


class Batch(Struct, gc=False):
    """A segment's content: its time, how long the Run had then been driven, and its events."""

    at: float
    driven_s: float
    events: list[Payload]


class _StoredBatch(Struct, array_like=True, gc=False):
    at: float
    driven_s: float
    entries: list[Stored]


class Summary(Struct, frozen=True):
    """The facts that a repository stores beside a journal, so that it need not decode events.

    `pending` holds the encoded pending items, and is empty if there are none. `transcript` is what
    an ended Run adds to its session. If `whole` is set, it replaces the earlier Runs' transcripts.

    A store may ignore the other fields. `config`, unless it is None, replaces the Run's original
    one. `due_at` is the Unix time at which a waiting Run's first pending item expires. `blocked`,
    `error_code` and `usage` are for listings, and a `usage` of None keeps the stored value.
    """

    status: Status
    pending: bytes = b""
    transcript: bytes | None = None
    whole: bool = False
    blocked: str | None = None
    config: str | None = None
    due_at: float | None = None
    error_code: str | None = None
    usage: RunUsage | None = None


class _AnyEvent(Struct):
    """Just enough of an event to tell its kind, whichever version wrote it."""

    kind: str
    event: Any = None
    events: Any = None


_ANY_BATCH = msgspec.json.Decoder(tuple[float, float, list[_AnyEvent | _Deltas]])
_MESSAGES = msgspec.json.Decoder(list[Message])
_PENDING = msgspec.json.Decoder(list[Pending])


def timestamp(unix_time: float) -> float:
    """The time of a commit as it is stored: in whole microseconds, like a `datetime`."""
    return int(unix_time * 1e6) / 1e6


def pack(at: float, driven_s: float, events: list[Payload]) -> bytes:
    entries: list[Any] = []
    for event in events:
        if (letter := _LETTERS.get(type(event))) is None:
            entries.append(event)
            continue
        delta: Delta = event  # type: ignore[assignment]
        last = entries[-1] if entries else None
        if type(last) is tuple and last[0] == letter and last[1] == delta.attempt:
            last[2].append(delta.text)
        else:
            entries.append((letter, delta.attempt, [delta.text]))
    return jsontext.encode(_StoredBatch(at, driven_s, entries))


def one_by_one(entries: Iterable[Any]) -> list[Any]:
    """A segment's entries, with an event for each delta. They may be typed, or plain JSON data."""
    events: list[Any] = []
    for entry in entries:
        if isinstance(entry, (tuple, list)):
            letter, attempt, texts = entry
            events += map(_DELTA_TYPES[letter], texts, repeat(attempt))
        else:
            events.append(entry)
    return events


def check_follows(run_id: str, segments: Iterable[Segment], after: int) -> None:
    """Check that the segments go on from the event numbered `after`, with no gap."""
    for segment in segments:
        if not segment.first <= after + 1 <= segment.last:
            raise damaged(run_id, f"the event numbered {after + 1} is missing")
        after = segment.last


def unpack(run_id: str, segment: Segment) -> Batch:
    """Decode a segment. Raises `run_too_new` for an unknown kind of event, or `store_damaged`."""
    try:
        stored: _StoredBatch = _decode(run_id, segment.data, _batch_decoder())
    except PurraError:
        if kind := _unknown_kind(segment.data):
            raise too_new(run_id, kind) from None
        raise
    batch = Batch(stored.at, stored.driven_s, one_by_one(stored.entries))
    times_are_valid = 0 <= batch.at < 1e11 and abs(batch.driven_s) < 1e11
    if len(batch.events) != segment.last - segment.first + 1 or not times_are_valid:
        raise damaged(run_id, f"the commit at event {segment.first} is malformed")
    return batch


def render(run_id: str, first: int, batch: Batch, *, after: int, private: bool) -> list[Event]:
    """The events of a batch that a reader asked for."""
    at = datetime.fromtimestamp(batch.at, UTC)
    events = [
        make(run_id, seq, at, it) for seq, it in enumerate(batch.events, first) if seq > after
    ]
    return events if private else [event for event in events if event.visibility == "public"]


def read_transcripts(run_id: str, transcripts: Sequence[bytes]) -> list[list[Message]]:
    return [_decode(run_id, data, _MESSAGES) for data in transcripts]


def read_pending(run_id: str, data: bytes) -> list[Pending]:
    pending: list[Pending] = _decode(run_id, data, _PENDING)
    return pending


@cache
def _batch_decoder() -> msgspec.json.Decoder[_StoredBatch]:
    """It takes milliseconds to build, and a process that only writes events never needs it."""
    return msgspec.json.Decoder(_StoredBatch)


def _decode(run_id: str, data: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    try:
        return jsontext.decode(data, decoder)
    except (ValueError, TypeError, PurraError) as error:
        raise damaged(run_id, f"{error!s:.200}") from None


def _unknown_kind(data: bytes) -> str | None:
    """The first kind of event in a segment that this version does not know, if there is one."""
    try:
        events = [it for it in jsontext.decode(data, _ANY_BATCH)[2] if isinstance(it, _AnyEvent)]
        for it in events:  # the list grows by the events that are inside others
            if it.kind == "child.event":
                events.append(msgspec.convert(it.event, _AnyEvent))
            elif it.kind == "run.inherited":
                events += msgspec.convert(it.events, list[_AnyEvent])
    except ValueError:
        return None
    return next((it.kind for it in events if it.kind not in KINDS.values()), None)
