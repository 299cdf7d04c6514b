"""What the columns of `runs` mean, in SQL that SQLite and PostgreSQL both take."""

from purra.repositories import rules
from purra.repositories.protocol import NewRun

# A Run's due time, or NULL unless it is asleep. A claim by Purra 0.1 leaves `wake_at` as it was,
# but every claim changes the token.
WAKE_AT = "CASE WHEN sleep_token = token THEN wake_at END"
PARKED = "sleep_token = token AND wake_at IS NULL"
# A Run's place among those that have held its session, or 0. Purra 0.1 stores no `position`.
TURN = "coalesce(position, number)"
QUEUED = "position = 0 AND ticket IS NOT NULL AND status IN ('running', 'waiting')"
PROMOTED = "position > 0 AND ticket IS NOT NULL"

# The arguments of `rules.run_info`, and the last of `rules.head`, in formats 2 and 1.
_FIRST = "run_id", "agent", "session", "status", "created_at", "updated_at", "seq"
LISTED = *_FIRST, WAKE_AT, "blocked", "error_code", "labels", "usage", QUEUED, "priority"
LISTED_IN_FORMAT_1 = *_FIRST, "NULL", "NULL", "NULL", "NULL", "NULL", "NULL", "0"
WAITS = f"{WAKE_AT}, due_at, {PARKED}"
WAITS_IN_FORMAT_1 = "NULL, NULL, NULL"


def next_binding(run: NewRun, newest: str | None) -> str | None:
    """Check a new Run against its session's newest `binding`, and return the one to store.

    Purra 0.1 takes a session to be free if its newest Run has ended, which with a queue is wrong.
    So from the first Run that may wait, the binding has a suffix, and 0.1 refuses the session.
    """
    with_suffix = f"{run.binding or ''}+queue"
    if newest == with_suffix:
        return with_suffix
    rules.check_binding(run, newest)
    return run.binding if run.entry == "now" else with_suffix
