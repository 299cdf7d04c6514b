"""The floor: a hand-written loop. Variants: memory, and sqlite with `synchronous=FULL`.

Unlike Purra, it checks nothing and has no budgets, leases or way to resume. On SQLite it commits
the input, each reply, each tool result and each streamed delta before using it, and whatever is
waiting, from any Run, shares one commit. As in Purra, a row holds up to 1,024 deltas.
"""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing
from itertools import count

from benchmarks.scene import Scene


class Journal:
    def __init__(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA journal_mode=WAL")
        db.execute("PRAGMA synchronous=FULL")
        db.execute("CREATE TABLE events (run INTEGER, body TEXT)")
        self.db = db
        self.rows: list[tuple[int, str]] = []
        self.turn = asyncio.Lock()
        self.next_commit: asyncio.Task | None = None

    def append(self, run: int, event: dict) -> asyncio.Task:
        """The task ends once the event is on disk."""
        if not self.rows:
            self.next_commit = asyncio.create_task(self.commit())
        self.rows.append((run, json.dumps(event)))
        return self.next_commit

    async def commit(self) -> None:
        async with self.turn:
            rows, self.rows = self.rows, []
            await asyncio.to_thread(self.write, rows)

    def write(self, rows: list[tuple[int, str]]) -> None:
        with self.db:
            self.db.executemany("INSERT INTO events VALUES (?, ?)", rows)


async def loop(scene: Scene, journal: Journal | None, run: int) -> str:
    messages = []

    async def add(role: str, content: str) -> None:
        messages.append({"role": role, "content": content})
        if journal:
            await journal.append(run, messages[-1])

    await add("user", "go")
    result = None
    while (number := await scene.think(result)) is not None:
        await add("assistant", f'{{"number":{number}}}')
        result = scene.look(**json.loads(messages[-1]["content"]))
        await add("tool", result)

    seen = scene.chunks
    if journal and scene.streams:
        chunks, seen = seen, []
        for start in range(0, len(chunks), 1024):
            await journal.append(run, {"deltas": (some := chunks[start : start + 1024])})
            seen += some
    await add("assistant", "".join(seen))
    return messages[-1]["content"]


@asynccontextmanager
async def start(scene: Scene, variant: str):
    ids = count()
    if variant == "memory":
        yield lambda: loop(scene, None, next(ids))
        return
    with closing(sqlite3.connect(scene.folder / "runs.db", check_same_thread=False)) as db:
        journal = Journal(db)
        yield lambda: loop(scene, journal, next(ids))
