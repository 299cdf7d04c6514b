"""A small shop in one SQLite file: orders, policy texts and a ledger of refunds."""

import asyncio
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from purra import Document

_STOCK = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS orders (order_id TEXT PRIMARY KEY, item TEXT, status TEXT, cents INT);
-- No unique key, on purpose: a refund that is paid twice shows up twice.
CREATE TABLE IF NOT EXISTS ledger (order_id TEXT, cents INT, reference TEXT);
CREATE VIRTUAL TABLE IF NOT EXISTS policies USING fts5(title, body, tokenize = porter);
INSERT OR IGNORE INTO orders VALUES
    ('A1001', 'blue kettle', 'shipped', 4200),
    ('B2002', 'desk lamp', 'delivered', 2950),
    ('C3003', 'wool scarf', 'packed', 1800);
INSERT OR REPLACE INTO policies (rowid, title, body) VALUES
    (1, 'returns', 'Any item can be returned within 30 days for a full refund.'),
    (2, 'delivery', 'Shipping is free, and takes three to five working days.'),
    (3, 'warranty', 'Electrical goods have a warranty of two years.');
COMMIT;
"""


@dataclass(frozen=True)
class Order:
    order_id: str
    item: str
    status: str
    cents: int


class Shop:
    """The file is created and stocked on first use."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stocked = False

    def order(self, order_id: str) -> Order | None:
        with self._connect() as db:
            row = db.execute("SELECT * FROM orders WHERE order_id = ?", [order_id]).fetchone()
        return Order(*row) if row else None

    def pay_back(self, order: Order, reference: str) -> None:
        with self._connect() as db:
            row = order.order_id, order.cents, reference
            db.execute("INSERT INTO ledger VALUES (?, ?, ?)", row)

    def has_paid(self, reference: str) -> bool:
        with self._connect() as db:
            query = "SELECT 1 FROM ledger WHERE reference = ?"
            return db.execute(query, [reference]).fetchone() is not None

    def refunds(self) -> list[tuple[str, int]]:
        with self._connect() as db:
            return db.execute("SELECT order_id, cents FROM ledger").fetchall()

    async def retrieve(self, query: str, *, scope: object, limit: int) -> list[Document]:
        """The policies that best match `query`. This makes a Shop a retriever."""
        return await asyncio.to_thread(self._search, query, limit)

    def _search(self, query: str, limit: int) -> list[Document]:
        # MATCH has a language of its own (NEAR, NOT, *, column:), even in a bound parameter.
        # Quoting each word keeps the model's text as text.
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query))
        if not words:
            return []
        with self._connect() as db:
            rows = db.execute(
                "SELECT title, body FROM policies WHERE policies MATCH ? ORDER BY rank LIMIT ?",
                [words, limit],
            )
            return [Document(title, body) for title, body in rows]

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        # One connection for each use, as tools run in threads.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path)) as db, db:
            if not self._stocked:
                db.executescript(_STOCK)
                self._stocked = True
            yield db
