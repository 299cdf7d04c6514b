"""The journal as bytes: one segment for each commit. `docs/storage.md` describes the format."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Union

import msgspec
from msgspec import Struct

from purra.core import jsontext, prompts
from purra.core.apply import apply
from purra.core.errors import PurraError, describe
from purra.core.events import KINDS, Event, make
from purra.core.messages import Message
from purra.core.payloads import Payload
from purra.core.snapshot import Pending, Status
from purra.core.state import Tree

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


class Doubt:
    """Surrounds code that trusts stored events, which may decode and yet make no sense together."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _MISFITS):
            raise damaged(self._run_id, f"its events do not fit: {describe(error):.200}") from error


_MISFITS = (LookupError, AssertionError, ValueError, TypeError, ArithmeticError, RecursionError)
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


def fold(tree: Tree, segments: Iterable[Segment]) -> None:
    for segment in segments:
        batch = unpack(tree.id, segment)
        tree.driven_s = max(tree.driven_s, batch.driven_s)
        try:
            for event in batch.events:
                apply(tree, event)
        except _MISFITS as error:
            raise damaged(tree.id, f"event {tree.seq} does not fit: {describe(error)}") from None
    if tree.id not in tree.runs:
        raise damaged(tree.id, "its first events are missing")


def render(run_id: str, first: int, batch: Batch, *, after: int, private: bool) -> list[Event]:
    """The events of a batch that a reader asked for."""
    at = datetime.fromtimestamp(batch.at, UTC)
    events = [
        make(run_id, seq, at, it) for seq, it in enumerate(batch.events, first) if seq > after
    ]
    return events if private else [event for event in events if event.visibility == "public"]


def summarise(tree: Tree) -> Summary:
    pending = jsontext.encode(tree.pending) if tree.awaiting else b""
    if tree.session is None or tree.root.ending is None:
        return Summary(tree.status, pending)
    run = tree.root
    if run.stop and run.stop.code in _BAD_INPUT and not tree.calls:
        return Summary(tree.status, pending, b"[]")
    messages = run.window.messages[run.window.inherited :]
    if not run.answered:  # some providers insist that the roles take turns
        messages.append(Message("assistant", prompts.NO_ANSWER))
    return Summary(tree.status, pending, jsontext.encode(messages), run.window.inherited is None)


# Input that the model could not take would fail each later Run of the session too.
_BAD_INPUT = frozenset({"context_exceeded", "invalid_request", "model_refused"})


def read_history(run_id: str, transcripts: Sequence[bytes]) -> list[Message]:
    return [message for data in transcripts for message in _decode(run_id, data, _MESSAGES)]


def read_pending(run_id: str, data: bytes) -> list[Pending]:
    pending: list[Pending] = _decode(run_id, data, _PENDING)
    return pending


def _decode(run_id: str, data: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    try:
        return jsontext.decode(data, decoder)
    except (ValueError, TypeError, PurraError) as error:
        raise damaged(run_id, f"{error!s:.200}") from None


def damaged(run_id: str, cause: str) -> PurraError:
    return PurraError(
        "store_damaged",
        f"The journal of Run {run_id} cannot be read: {cause}. Restore the store from a backup.",
    )
