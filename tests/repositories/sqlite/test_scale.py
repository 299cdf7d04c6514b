"""What a call reads does not grow with the store. Steps are counted, as times would be noisy."""

import asyncio
import sqlite3

from purra import SqliteRepository
from purra.repositories.sqlite import scrubber
from purra.testing.repository_suite.steps import new_run, start
from tests.repositories.scale import STORED, calls, fill

LABELS = """
    INSERT INTO labels SELECT number, key, value, status, pending IS NOT NULL
    FROM runs, json_each(labels)
"""


async def test_each_call_takes_few_steps_in_a_large_store(path, raw, monkeypatch):
    thousands, connect = [], sqlite3.connect

    def counted(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(lambda: thousands.append(1), 1000)
        return db

    monkeypatch.setattr(sqlite3, "connect", counted)
    monkeypatch.setattr(scrubber, "REBUILT_BYTES", 0)  # a delete rebuilds only a small file
    async with SqliteRepository(path) as repository:
        raw.executescript(f"{fill('BLOB')}; {LABELS}")
        up_to_a_milestone = range(-STORED % 1024)
        await asyncio.gather(*(start(repository, new_run(str(n))) for n in up_to_a_milestone))
        for name, call in calls(repository, "new").items():
            thousands.clear()
            await call()
            assert len(thousands) < 10, name
        await repository.list_runs(limit=STORED)
        assert len(thousands) > 100
