"""The checks and errors that our three stores share, so that they behave alike."""

import logging
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import get_args

from purra.core.journal import segments
from purra.core.values.checks import check_choice, check_count
from purra.core.values.errors import PurraError, invalid
from purra.core.values.pending import Pending
from purra.core.values.snapshot import ENDED, RunInfo, Status
from purra.repositories.protocol import Commit, Head, NewRun

PAGE_BYTES = 256 * 1024
# A listing by prefix searches this many pages of the newest Runs before it uses the index on ids.
RECENT_PAGES = 32
# The SQL for a Run's due time, or NULL unless it is asleep. A claim by Purra 0.1 leaves `wake_at`
# as it was, but every claim changes the token.
WAKE_AT = "CASE WHEN sleep_token = token THEN wake_at END"
# A later due time is listed as this one, since a `datetime` could not hold it.
_LAST_DAY = datetime(9999, 12, 31, tzinfo=UTC).timestamp()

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


def check_session(run: NewRun, *, last_id: str, binding: str | None, status: str) -> None:
    """Check a new Run against the latest one in its session."""
    if binding != run.binding:
        raise PurraError(
            "session_conflict",
            f"The session {run.session!r} began with another agent, scope or presentation. "
            "Keep those the same, or name a new session.",
        )
    if status not in ENDED:
        raise PurraError(
            "session_busy",
            f"The session {run.session!r} has a Run that is still {status}, {last_id}. "
            "Let it end, or cancel it.",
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


def pack_text(text: str | None) -> bytes | None:
    """Free text is stored as bytes, since a text column refuses a NUL or a lone surrogate."""
    return None if text is None else text.encode(errors="surrogatepass")


def head(seq: int, status: Status, left_s: float, wake_at: float | None) -> Head:
    """Build a `Head`. `left_s` is the time to `lease_until`, which is a sleeping Run's due time."""
    left_s = max(0.0, left_s)
    return Head(seq, status, left_s) if wake_at is None else Head(seq, status, 0.0, left_s)


def run_info(
    run_id: str,
    agent: str,
    session: str | None,
    status: Status,
    created_at: float,
    updated_at: float,
    seq: int,
    wake_at: float | None,
    blocked: bytes | None,
) -> RunInfo:
    """Build a `RunInfo` from the stored columns."""
    return RunInfo(
        run_id=run_id,
        agent=agent,
        session=session,
        status=status,
        created_at=datetime.fromtimestamp(created_at, UTC),
        updated_at=datetime.fromtimestamp(updated_at, UTC),
        last_seq=seq,
        wake_at=None if wake_at is None else datetime.fromtimestamp(min(_LAST_DAY, wake_at), UTC),
        blocked=None if blocked is None else blocked.decode(errors="surrogatepass"),
    )


def decode_pending(rows: Iterable[tuple[str, bytes]]) -> list[Pending]:
    """Decode each Run's pending items. An unreadable Run is logged, and does not hide the rest."""
    items = []
    for run_id, data in rows:
        try:
            items += segments.read_pending(run_id, data)
        except PurraError as error:
            _log.warning("%s", error)
    return items


def unknown_run(run_id: str) -> PurraError:
    return PurraError("unknown_run", f"There is no Run {run_id!r}. Check the id and the store.")


def lease_lost(run_id: str) -> PurraError:
    return PurraError("lease_lost", f"The lease on Run {run_id} lapsed, and it has a new owner.")


def second_loop() -> PurraError:
    return invalid("A repository serves one event loop at a time. Make one for each.")


def closed() -> PurraError:
    return PurraError("closed", "The repository is closed. Keep it open while its Runs are used.")
