"""Fills runs.db, and reads what `ar runs` prints."""

import asyncio
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from purra import Budgets, SqliteRepository
from tests.cli.command import ar
from tests.cli.trips import travel

OLD_STORE = Path(__file__).parents[2] / "stored" / "sqlite-1.db"


def use_old_store():
    shutil.copy(OLD_STORE, "runs.db")


def is_old_store_unchanged():
    return Path("runs.db").read_bytes() == OLD_STORE.read_bytes()


def on_store(action):
    async def act():
        async with SqliteRepository("runs.db") as runs:
            return await action(runs)

    return asyncio.run(act())


async def add(runs, messages, agent=travel, **options):
    """Add a Run for each id and message, driven until it ends or waits."""
    async with agent.replace(repository=runs, budgets=Budgets(None)) as stored:
        for run_id, message in messages.items():
            await (await stored.submit(message, run_id=run_id, **options)).wait()


def fill(messages, agent=travel, **options):
    on_store(lambda runs: add(runs, messages, agent, **options))


def statuses():
    return {it.run_id: it.status for it in on_store(lambda runs: runs.list_runs())}


def sql(statement, *values):
    with closing(sqlite3.connect("runs.db")) as db, db:
        db.execute(statement, values)


def replace_commit(run_id, data, *, first):
    """Overwrite a Run's first commit, or its last."""
    places = "SELECT place FROM segments JOIN runs ON place >> 32 = number WHERE run_id = ?"
    place = f"SELECT {'min' if first else 'max'}(place) FROM ({places})"
    sql(f"UPDATE segments SET data = ? WHERE place = ({place})", data, run_id)


def data(*arguments):
    done = ar("runs", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def ids(*arguments):
    return [it["run_id"] for it in data(*arguments)]


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def rows(text):
    """A table's rows by their first cell, each as its cells by their heading."""
    header, *lines = text.splitlines()
    names, starts = header.split(), [it.start() for it in re.finditer(r"\S+", header)]
    spans = list(zip(names, starts, [*starts[1:], None], strict=True))
    return {it.split()[0]: {name: it[a:b].strip() for name, a, b in spans} for it in lines}


def refusal(*arguments):
    """The exit code and the error's code, of a command that prints no data."""
    done = ar("runs", *arguments)
    assert done.stdout == ""
    code = re.search(r"^error \[(\w+)\]", done.stderr, re.MULTILINE)
    return done.returncode, code and code[1]
