"""A pretend airline in one SQLite file. As a real one would, it acts once for each `key`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Seat:
    number: str
    cents: int


@dataclass(frozen=True)
class Airline:
    path: Path

    def reserve(self, traveller: str, city: str, *, key: str) -> Seat:
        seat = Seat("12A", 99_00)
        self._record(f"Reserved {seat.number} to {city} for {traveller}", key)
        return seat

    def release(self, seat: Seat, *, key: str) -> None:
        self._record(f"Released {seat.number}", key)

    def charge(self, traveller: str, cents: int, *, key: str) -> None:
        self._record(f"Charged {traveller} ${cents / 100:.2f}", key)

    def send(self, traveller: str, text: str, *, key: str) -> None:
        self._record(f"Sent to {traveller}: {text}", key)

    def ledger(self) -> list[str]:
        """All that it has done, in order."""
        with self._connect() as db:
            return [entry for (entry,) in db.execute("SELECT entry FROM ledger ORDER BY rowid")]

    def _record(self, entry: str, key: str) -> None:
        with self._connect() as db:
            if db.execute("INSERT OR IGNORE INTO ledger VALUES (?, ?)", [key, entry]).rowcount:
                print(f"[airline] {entry}")

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        # One connection for each use, as tools run in threads.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS ledger (key TEXT PRIMARY KEY, entry TEXT)")
            yield db
