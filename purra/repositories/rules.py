"""The checks and errors that our three stores share, so that they behave alike."""

import logging
import math
import operator
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import Any, TypeVar, get_args

import msgspec
from msgspec.structs import replace

from purra.core.journal import segments
from purra.core.values import jsontext
from purra.core.values.budgets import RunUsage
from purra.core.values.checks import check_choice, check_count, check_type, is_name
from purra.core.values.errors import PurraError, invalid
from purra.core.values.labels import check_labels
from purra.core.values.pending import Pending
from purra.core.values.snapshot import ENDED, RunInfo, Status
from purra.repositories.protocol import Commit, Head, NewRun

T = TypeVar("T")
# Given the lowest `number` and a count, it finds Runs with pending items: number, id and items.
FindPending = Callable[[int, int | None], Awaitable[Sequence[tuple[int, str | bytes, bytes]]]]

PAGE_BYTES = 256 * 1024
# A later due time is listed as this one, since a `datetime` could not hold it. It is also a parked
# Run's `lease_until`.
LAST_DAY = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
_EPOCH = datetime.fromtimestamp(0, UTC)

# The columns of a listing, in order, and what stands in for one that is damaged.
_STAND_INS: dict[str, object] = {
    "run_id": "?",
    "agent": "",
    "session": None,
    "status": "running",
    "created_at": 0,
    "updated_at": 0,
    "seq": 0,
    "wake_at": None,
    "blocked": None,
    "error_code": None,
    "labels": None,
    "usage": None,
    "queued": False,
    "priority": 0,
}
# What a damaged column raises. The last two are for a time that is out of range.
_UNREADABLE = ValueError, TypeError, KeyError, OverflowError, OSError
_STATUSES: dict[str, Status] = {status: status for status in get_args(Status)}
_LABELS = msgspec.json.Decoder(dict[str, str])
_USAGE = msgspec.json.Decoder(RunUsage)

_log = logging.getLogger("purra")


def first_token() -> int:
    """A new Run's lease token. Random, so that a deleted Run's owner cannot use a reused id."""
    return int.from_bytes(os.urandom(6))


def is_current(commit: Commit, *, seq: int, summarised_at: int, token: int) -> bool:
    """Whether a commit may be appended, or is stale. See `RunRepository.append`."""
    if commit.token is None:
        return summarised_at <= commit.after <= seq
    if commit.token != token:
        raise lease_lost(commit.run_id)
    return commit.after == seq


def check_binding(run: NewRun, binding: str | None) -> None:
    """Check a new Run against the `binding` of those in its session."""
    if binding != run.binding:
        raise PurraError(
            "session_conflict",
            f"The session {run.session!r} began with another agent, scope or presentation. "
            "Keep those the same, or name a new session.",
        )


def check_entry(run: NewRun, *, holder: str, status: str, queued: int) -> None:
    """Check that a new Run may come into a session that has a `holder`, and `queued` others."""
    if run.entry == "now":
        raise PurraError(
            "session_busy",
            f"The session {run.session!r} has a Run that is still {status}, {holder}. "
            "Let it end, or cancel it. To send a message meanwhile, give submit an if_busy.",
        )
    if run.entry == "queue" and run.max_queued is not None and queued >= run.max_queued:
        raise PurraError(
            "limit_exceeded",
            f"The queue of the session {run.session!r} is full: it may have {run.max_queued} "
            "Runs. Let some end, or cancel them.",
        )


def check_deletable(run_id: str, *, status: str, pending: bytes | None) -> None:
    if status not in ENDED:
        raise PurraError("run_active", f"Run {run_id} is still {status}. Cancel it first.")
    if pending:
        raise PurraError(
            "outcome_uncertain",
            f"Run {run_id} has a write whose outcome is unknown. Reconcile it first.",
        )


def check_listing(status: Status | None, limit: int) -> None:
    if status is not None:
        check_choice("status", status, get_args(Status))
    check_count("limit", limit, least=1)


def earliest(since: datetime | None) -> float | None:
    """The first Unix time that is listed as `since` or later, once rounded to a microsecond."""
    if since is None:
        return None
    if not isinstance(since, datetime) or since.utcoffset() is None:
        raise invalid(f"since must be a datetime with a time zone, not {since!r:.80}.")
    exact = Fraction(2 * ((since - _EPOCH) // timedelta(microseconds=1)) - 1, 2_000_000)
    nearest = float(exact)
    return nearest if nearest >= exact else math.nextafter(nearest, math.inf)


def check_pending(
    labels: Mapping[str, str] | None, limit: int | None, after: Pending | None
) -> dict[str, str]:
    """Check the arguments of `pending`, and return the labels."""
    if limit is not None:
        check_count("limit", limit, least=1)
    check_type("after", after, Pending | None, "the last item of a page")
    return check_labels(labels)


def pack_labels(labels: dict[str, str]) -> str | None:
    return jsontext.encode(labels).decode() if labels else None


def pack_usage(usage: RunUsage | None) -> bytes | None:
    return None if usage is None else jsontext.encode(usage)


def pack_text(text: str | None) -> bytes | None:
    """Free text is stored as bytes, since a text column refuses a NUL or a lone surrogate."""
    return None if text is None else text.encode(errors="surrogatepass")


def head(
    seq: int,
    status: Status,
    left_s: float,
    wake_at: float | None,
    due_at: float | None,
    parked: bool | None,
) -> Head:
    """Build a `Head`. `left_s` is the time to `lease_until`, which is a sleeping Run's due time."""
    if parked:
        return Head(seq, status, 0.0, parked=True)
    if wake_at is not None:
        return Head(seq, status, 0.0, max(0.0, left_s))
    # A decision by Purra 0.1 leaves `due_at` as it was.
    return Head(seq, status, max(0.0, left_s), due_at=due_at if status == "waiting" else None)


def run_info(*row: object) -> RunInfo:
    """Build a `RunInfo` from the stored columns, which `_STAND_INS` names.

    A damaged column must not fail the page, or nobody could find the Run. It gets its stand-in,
    and `blocked` and the log name it.
    """
    try:
        return _run_info(*row)
    except _UNREADABLE:
        stored = dict(zip(_STAND_INS, row, strict=True))
    damaged = {name: it for name, it in _STAND_INS.items() if not _is_readable(name, stored[name])}
    info = _run_info(*(stored | damaged).values())
    problem = f"store_damaged: Its stored {' and '.join(damaged)} cannot be read."
    _log.warning("Run %r is listed in part. %s", info.run_id, problem)
    return replace(info, blocked=f"{info.blocked} {problem}" if info.blocked else problem)


def _is_readable(column: str, value: object) -> bool:
    try:
        _run_info(*(_STAND_INS | {column: value}).values())
    except _UNREADABLE:
        return False
    return True


def _run_info(*row: Any) -> RunInfo:
    run_id, agent, session, status, created_at, updated_at, seq = row[:7]
    wake_at, blocked, error_code, labels, usage, queued, priority = row[7:]
    return RunInfo(
        run_id=_text(run_id),
        agent=_text(agent),
        session=None if session is None else _text(session),
        status=_STATUSES[_text(status)],
        created_at=datetime.fromtimestamp(created_at, UTC),
        updated_at=datetime.fromtimestamp(updated_at, UTC),
        last_seq=operator.index(seq),
        wake_at=None if wake_at is None else datetime.fromtimestamp(min(LAST_DAY, wake_at), UTC),
        blocked=None if blocked is None else _text(blocked),
        error_code=None if error_code is None else _text(error_code),
        labels={} if labels is None else jsontext.decode(labels, _LABELS),
        usage=None if usage is None else jsontext.decode(usage, _USAGE),
        queued=bool(queued),
        priority=operator.index(priority),
    )


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else str(value, "utf-8", "surrogatepass")


async def pending_page(
    find: FindPending, limit: int | None, after: Pending | None, its_run: Sequence[Any] | None
) -> list[Pending]:
    """Up to `limit` items. `its_run` is the `number` and `created_at` of the Run of `after`.

    An item may be repeated, but is never skipped. If `after` has been decided, its place among its
    Run's items is lost, so they are all given. If its Run is gone, the listing starts over.
    """
    start = await _start(find, after, *its_run) if after and its_run else 0
    page: list[Pending] = []
    while True:
        wanted = None if limit is None else limit - len(page) + 1  # the first may add nothing
        rows = await find(start, wanted)
        for number, run_id, data in rows:
            items = _read_pending(run_id, data)
            if after and its_run and number == its_run[0]:
                names = [(item.kind, item.call_id) for item in items]
                if (after.kind, after.call_id) in names:
                    del items[: names.index((after.kind, after.call_id)) + 1]
            page += items
            start = number + 1
            if limit is not None and len(page) >= limit:
                return page[:limit]
        if wanted is None or len(rows) < wanted:
            return page


async def _start(find: FindPending, after: Pending, number: int, created_at: float) -> int:
    """The Run's number, or 0 if it may have taken the id of a deleted one."""
    if after.since is None or created_at <= after.since.timestamp():
        return number
    # It is newer than the item, or else the store's clock is ahead of its driver's.
    rows = await find(number, 1)
    return number if rows and after in _read_pending(*rows[0][1:]) else 0


def _read_pending(run_id: str | bytes, data: bytes) -> list[Pending]:
    """An unreadable Run is logged, and does not hide the rest."""
    try:
        run_id = _text(run_id)
        return segments.read_pending(run_id, data)
    except (PurraError, UnicodeError):
        _log.warning(
            "Run %r is left out. store_damaged: Its stored pending items cannot be read. "
            "Open the Run to see them, and decide on them or cancel it.",
            run_id,
        )
        return []


def unknown_run(run_id: str) -> PurraError:
    return PurraError("unknown_run", f"There is no Run {run_id!r}. Check the id and the store.")


def lease_lost(run_id: str) -> PurraError:
    return PurraError("lease_lost", f"The lease on Run {run_id} lapsed, and it has a new owner.")


def too_new(store: object, version: int, newest: int) -> PurraError:
    return PurraError(
        "store_too_new",
        f"The store {store} has format {version}, and this Purra reads up to {newest}. "
        "Upgrade Purra.",
    )


def second_loop() -> PurraError:
    return invalid("A repository serves one event loop at a time. Make one for each.")


def closed() -> PurraError:
    return PurraError("closed", "The repository is closed. Keep it open while its Runs are used.")


def key_of(name: str) -> str | None:
    """NULL for an invalid id: it matches nothing, where a NUL or a surrogate would be an error."""
    return name if is_name(name) else None
