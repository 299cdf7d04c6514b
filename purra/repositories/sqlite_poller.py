"""Noticing other processes' commits. SQLite cannot announce them, so we ask."""

import asyncio
from contextvars import Context
from functools import partial
from sqlite3 import Connection as Database

from purra.repositories import sqlite_queries as sql
from purra.repositories.connection import Connection
from purra.repositories.listeners import ANYTHING, Listeners

_BUSY_S = 0.002
_IDLE_S = 0.05
_S_FOR_EACH_RUN = 50e-6


class Poller:
    """Asks while anyone listens: often just after a foreign commit, and seldom otherwise."""

    def __init__(self, reader: Connection, listeners: Listeners) -> None:
        self._reader, self._listeners = reader, listeners
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._pause_s = _IDLE_S
        self._stopped = False
        self._version: int | None = None
        self._watched: set[str] = set()

    def start(self) -> None:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop = loop
            self._schedule()

    def stop(self) -> None:
        self._stopped = True
        if self._timer:
            self._timer.cancel()

    def _schedule(self) -> None:
        if self._loop and not self._stopped:
            pause_s = self._pause_s + _S_FOR_EACH_RUN * len(self._listeners)
            self._timer = self._loop.call_later(pause_s, self._ask, context=Context())

    def _ask(self) -> None:
        if not self._listeners:
            self._loop = None
            return
        run_ids = self._listeners.run_ids()
        answer = self._reader.run(partial(self._changes, run_ids))
        answer.add_done_callback(partial(self._tell, run_ids))

    def _changes(self, run_ids: list[str], db: Database) -> dict[str, int] | None:
        (version,) = db.execute("PRAGMA data_version").fetchone()
        # A listener that came during the last poll was not asked about.
        same = version == self._version and self._watched.issuperset(run_ids)
        self._version, self._watched = version, set(run_ids)
        return None if same else sql.last_seqs(db, run_ids)

    def _tell(self, run_ids: list[str], answer: asyncio.Future[dict[str, int] | None]) -> None:
        self._pause_s = min(self._pause_s * 1.25, _IDLE_S)
        if answer.exception():
            self._listeners.tell_all()  # each will meet the fault for itself, and report it
        elif (seqs := answer.result()) is not None:
            news = [self._listeners.tell(id, seqs.get(id, ANYTHING)) for id in run_ids]
            self._listeners.tell(None)
            if any(news):
                self._pause_s = _BUSY_S
        self._schedule()
