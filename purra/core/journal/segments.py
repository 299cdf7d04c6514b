"""The journal as bytes: one segment for each commit. `docs/storage.md` describes the format."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Union

import msgspec
from msgspec import Struct

from purra.core.journal.events import KINDS, Event, make
from purra.core.journal.public_events import Payload
from purra.core.values import jsontext
from purra.core.values.errors import PurraError, describe, internal
from purra.core.values.messages import Message
from purra.core.values.pending import Pending
from purra.core.values.snapshot import Status

if TYPE_CHECKING:
    Stored = Payload
else:
    Stored = Union[tuple(KINDS)]  # noqa: UP007


class Segment(Struct, frozen=True, gc=False):
    """The events numbered `first` to `last`, as committed together."""

    first: int
    last: int
    data: bytes


class Batch(Struct, array_like=True):
    """A segment's content: its time, how long the Run had then been driven, and its events."""

    at: float
    driven_s: float
    events: list[Stored]


class Summary(Struct, frozen=True):
    """What a repository keeps beside a journal, so that it can answer without reading it.

    `pending` is empty when nothing is. `transcript` is what an ended Run adds to its session;
    if `whole`, it stands for the session's earlier Runs too.
    """

    status: Status
    pending: bytes = b""
    transcript: bytes | None = None
    whole: bool = False


class reporting_faults:  # a class, as it is quicker than a generator and surrounds each commit
    """Gives a code to an exception in Purra's own work on a Run whose journal has been folded.

    Only a number too large or data too deep can still be the journal's fault, since Purra
    refuses those before it stores them. Anything else is a bug.
    """

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OverflowError | RecursionError):
            raise misfit(self._run_id, error) from error
        if isinstance(error, Exception) and not isinstance(error, PurraError):
            raise internal(self._run_id, error) from error


_BATCH = msgspec.json.Decoder(Batch)
_MESSAGES = msgspec.json.Decoder(list[Message])
_PENDING = msgspec.json.Decoder(list[Pending])


def pack(at: float, driven_s: float, events: list[Payload]) -> bytes:
    return jsontext.encode(Batch(int(at * 1e6) / 1e6, driven_s, events))


def check_follows(run_id: str, segments: Iterable[Segment], after: int) -> None:
    for segment in segments:
        if not segment.first <= after + 1 <= segment.last:
            raise damaged(run_id, f"the event numbered {after + 1} is missing")
        after = segment.last


def unpack(run_id: str, segment: Segment) -> Batch:
    batch: Batch = _decode(run_id, segment.data, _BATCH)
    timely = 0 <= batch.at < 1e11 and abs(batch.driven_s) < 1e11
    if len(batch.events) != segment.last - segment.first + 1 or not timely:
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


def _decode(run_id: str, data: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    try:
        return jsontext.decode(data, decoder)
    except (ValueError, TypeError, PurraError) as error:
        raise damaged(run_id, f"{error!s:.200}") from None


def misfit(run_id: str, error: BaseException) -> PurraError:
    return damaged(run_id, f"its events do not fit: {describe(error):.200}")


def damaged(run_id: str, cause: str) -> PurraError:
    return PurraError(
        "store_damaged",
        f"The journal of Run {run_id} cannot be read: {cause}. Restore the store from a backup.",
    )
