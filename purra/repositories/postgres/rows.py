"""The Runs and sessions that a transaction has locked, as it holds them in memory."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, get_type_hints

from msgspec import Struct

from purra.core.values.snapshot import ENDED


class Row(Struct, kw_only=True):
    """The columns of `purra.runs` that a batch reads and writes, each with its SQL type."""

    run_id: Annotated[str, "text"]
    agent: Annotated[str, "text"]
    config: Annotated[str, "text"]
    session: Annotated[str | None, "text"]
    binding: Annotated[str | None, "text"]
    status: Annotated[str, "text"] = "running"
    seq: Annotated[int, "int8"]
    summarised_at: Annotated[int, "int8"] = 0
    token: Annotated[int, "int8"]
    lease_until: Annotated[float, "float8"]
    created_at: Annotated[float, "float8"]
    updated_at: Annotated[float, "float8"]
    whole: Annotated[bool, "bool"] = False
    pending: Annotated[bytes | None, "bytea"] = None
    transcript: Annotated[bytes | None, "bytea"] = None
    wake_at: Annotated[float | None, "float8"] = None
    sleep_token: Annotated[int | None, "int8"] = None
    blocked: Annotated[bytes | None, "bytea"] = None
    priority: Annotated[int, "int8"]
    due_at: Annotated[float | None, "float8"] = None
    position: Annotated[int | None, "int8"]
    ticket: Annotated[int | None, "int8"] = None
    has_queue: Annotated[bool, "bool"] = False
    error_code: Annotated[bytes | None, "bytea"] = None
    usage: Annotated[bytes | None, "bytea"] = None
    labels: Annotated[str | None, "text"]
    follows_deleted: Annotated[bool, "bool"] = False
    spec: Annotated[bytes | None, "bytea"] = None

    @property
    def is_queued(self) -> bool:
        return self.position == 0 and self.ticket is not None and self.status not in ENDED

    @property
    def is_parked(self) -> bool:
        return self.sleep_token == self.token and self.wake_at is None


COLUMNS = ", ".join(Row.__struct_fields__)
_HINTS = get_type_hints(Row, include_extras=True)
TYPES: list[str] = [_HINTS[name].__metadata__[0] for name in Row.__struct_fields__]


def to_columns(rows: Collection[Sequence[Any]], width: int) -> list[list[Any]]:
    """One array for each column, as `unnest` takes them."""
    return [[row[n] for row in rows] for n in range(width)]


class Session(Struct):
    """A session's state. `latest` and `position` are those of the last Run to hold it."""

    binding: str | None
    latest: str | None = None
    position: int = 0
    queue: list[str] = []
    last_ticket: int = 0

    def rows_needed(self, named: set[str]) -> set[str]:
        """The Runs that a batch may change, besides those that its jobs have `named`.

        Only a named Run can end, so the session gets no further than the first other in the queue.
        """
        first_other = next((run_id for run_id in self.queue if run_id not in named), None)
        return {run_id for run_id in (self.latest, first_other) if run_id is not None}

    def is_stale(self, rows: dict[str, Row], asked: set[str]) -> bool:
        """Whether a queued Run ended, or 0.1 deleted the latest, before its row was locked."""
        queued = (rows.get(run_id) for run_id in self.queue if run_id in asked)
        lost_latest = self.latest is not None and self.latest not in rows
        return lost_latest or not all(row and row.is_queued for row in queued)

    def holder(self, rows: dict[str, Row]) -> Row | None:
        row = None if self.latest is None else rows[self.latest]
        return row if row and row.status not in ENDED else None

    def give_to(self, row: Row) -> None:
        self.latest = row.run_id
        self.position = row.position = self.position + 1
        row.has_queue = bool(self.queue)

    def enqueue(self, row: Row) -> None:
        self.queue.append(row.run_id)
        self.last_ticket = row.ticket = self.last_ticket + 1
