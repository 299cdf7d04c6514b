"""Noticing other processes' commits. SQLite cannot announce them, so we ask."""

import asyncio
from contextvars import Context
from functools import partial
from sqlite3 import Connection as Database

from purra.repositories.listeners import ANYTHING, Listeners
from purra.repositories.sqlite import queries as sql
from purra.repositories.sqlite.connection import Connection

_BUSY_S = 0.002
_IDLE_S = 0.05
# When only workers listen. At `_IDLE_S`, the asking alone takes about 1% of a core.
_UNFOLLOWED_S = 0.2
_S_FOR_EACH_RUN = 50e-6

# A `data_version` can be compared only with another from the same connection.
Version = tuple[Database, int]


class Poller:
    """Asks while anyone listens: often just after a foreign commit, and seldom otherwise."""

    def __init__(self, reader: Connection, listeners: Listeners) -> None:
        self._reader, self._listeners = reader, listeners
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._poll: asyncio.Task[None] | None = None
        self._pause_s = _IDLE_S
        self._stopped = False
        self._version: Version | None = None
        self._watched: set[str] = set()

    def start(self) -> None:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop = loop
            self._schedule()

    async def aclose(self) -> None:
        self._stopped = True
        if self._timer:
            self._timer.cancel()
        if self._poll and self._poll.get_loop() is asyncio.get_running_loop():
            self._poll.cancel()
            await asyncio.wait([self._poll])

    def _schedule(self) -> None:
        if self._loop and not self._stopped:
            pause_s = self._pause_s + _S_FOR_EACH_RUN * len(self._listeners)
            self._timer = self._loop.call_later(pause_s, self._ask, context=Context())

    def _ask(self) -> None:
        if not self._listeners:
            self._loop = None
            return
        # A task, so that a loop that is shutting down can cancel it.
        self._poll = asyncio.create_task(self._look(), name="purra poller")
        self._poll.add_done_callback(self._looked)

    def _looked(self, poll: asyncio.Task[None]) -> None:
        self._poll = None
        self._schedule()

    async def _look(self) -> None:
        run_ids = self._listeners.run_ids()
        # A listener that came since the last poll was not asked about.
        known = self._version if self._watched.issuperset(run_ids) else None
        self._pause_s = min(self._pause_s * 1.25, _IDLE_S if run_ids else _UNFOLLOWED_S)
        try:
            self._version, seqs = await self._reader.run(partial(_changes, run_ids, known))
        except Exception:
            self._listeners.tell_all()  # each will meet the fault for itself, and report it
            return
        self._watched = set(run_ids)
        if seqs is not None:
            news = [self._listeners.tell(id, seqs.get(id, ANYTHING)) for id in run_ids]
            self._listeners.tell(None)
            self._pause_s = _BUSY_S if any(news) else min(self._pause_s, _IDLE_S)


def _changes(
    run_ids: list[str], known: Version | None, db: Database
) -> tuple[Version, dict[str, int] | None]:
    version = db, db.execute("PRAGMA data_version").fetchone()[0]
    return version, None if version == known else sql.last_seqs(db, run_ids)
