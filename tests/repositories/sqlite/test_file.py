"""What may be found at a store's path."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from purra import PurraError, SqliteRepository
from purra.repositories import open_repository
from purra.repositories.sqlite import opening
from purra.testing.repository_suite.steps import journal, new_run, refused, start
from tests.support import run_script


async def refusal(path, **options):
    """The error on reading, which writing must give too."""
    repository = SqliteRepository(path, **options)
    try:
        with pytest.raises(PurraError) as caught:
            await repository.list_runs()
        with refused(caught.value.code):
            await repository.create(new_run("another"))
    finally:
        await repository.aclose()
    assert str(path) in caught.value.message
    return caught.value


def contents(folder):
    # The -shm file is SQLite's shared memory, and holds no data.
    return {f.name: f.read_bytes() for f in folder.iterdir() if not f.name.endswith("-shm")}


async def fill(path):
    async with SqliteRepository(path) as repository:
        await start(repository)


async def test_commits_go_to_a_write_ahead_log_and_are_synced(path):
    def settings(db):
        names = "journal_mode", "synchronous", "user_version"
        return [db.execute(f"PRAGMA {name}").fetchone()[0] for name in names]

    for _ in "new", "reopened":
        async with SqliteRepository(path) as repository:
            assert await repository._writer.run(settings) == ["wal", 2, 2]  # FULL is 2


@pytest.mark.parametrize("text", ["\n", "notes\n", "a longer file\n" * 999], ids=len)
async def test_a_text_file_is_left_alone(path, text):
    path.write_text(text)
    assert (await refusal(path)).code == "not_a_store"
    assert contents(path.parent) == {path.name: text.encode()}


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize(
    "mark", ["CREATE TABLE runs (id)", "PRAGMA application_id = 7", "PRAGMA user_version = 1"]
)
async def test_another_programs_database_is_left_alone(path, mode, mark):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"PRAGMA journal_mode = {mode}; {mark}")
    before = contents(path.parent)
    error = await refusal(path)
    assert (error.code, "another program" in error.message) == ("not_a_store", True)
    assert contents(path.parent) == before


async def test_the_log_of_a_program_that_crashed_is_left_alone(path, raw):
    raw.executescript("PRAGMA journal_mode = wal; CREATE TABLE notes (text)")
    crashed = path.parent / "crashed"
    crashed.mkdir()
    for name in path.name, f"{path.name}-wal":
        shutil.copy(path.parent / name, crashed)
    before = contents(crashed)
    assert (await refusal(crashed / path.name)).code == "not_a_store"
    assert contents(crashed) == before


@pytest.mark.parametrize("name", [".", "missing/runs.db"])
async def test_a_path_that_cannot_be_a_file(tmp_path, name):
    error = await refusal(tmp_path / name)
    assert error.code == "storage_failed"
    assert "a file, in a folder that exists" in error.message
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    "location", ["", ":memory:", "mysql://u:p@h/d", "a\0b", None, 3], ids=ascii
)
def test_what_is_no_path_is_refused_at_once(location):
    with refused("invalid_argument"):
        SqliteRepository(location)


async def test_a_missing_store_is_not_made_unasked(path):
    assert (await refusal(path, create=False)).code == "store_missing"
    assert not path.exists()
    await fill(path)
    async with open_repository(path, create=False) as repository:
        assert len(await repository.list_runs()) == 1


async def test_an_empty_file_with_an_odd_name_becomes_a_store(tmp_path):
    path = tmp_path / "订单 ?mode=memory#%20.db"
    path.touch()
    await fill(path)
    assert list(contents(tmp_path)) == [path.name]


def modes(path):
    return {file.stat().st_mode & 0o777 for file in path.parent.glob(f"{path.name}*")}


@pytest.mark.parametrize("umask", [0, 0o022, 0o277], ids=oct)
@pytest.mark.parametrize("linked", [False, True], ids=["direct", "by a dangling link"])
async def test_a_new_store_is_its_owners_alone(path, umask, linked):
    if linked:
        (name := path.with_name("link")).symlink_to(path.name)
    repositories = [SqliteRepository(name if linked else path) for _ in range(4)]
    usual = os.umask(umask)
    try:
        await asyncio.gather(*(start(it, new_run(str(id(it)))) for it in repositories))
        assert (len(list(path.parent.glob(f"{path.name}*"))), modes(path)) == (3, {0o600})
    finally:
        os.umask(usual)
        for repository in repositories:
            await repository.aclose()


async def test_an_existing_file_keeps_its_mode(path):
    path.touch()
    path.chmod(0o660)
    async with SqliteRepository(path) as repository:
        await start(repository)
        assert modes(path) == {0o660}


async def test_opening_keeps_the_locks_that_this_process_holds(path):
    """Or another process, on closing, would think itself the last and remove the log."""
    async with SqliteRepository(path) as repository:
        await start(repository)
        async with SqliteRepository(path):
            source = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); "
            run_script(f"{source}db.execute('SELECT * FROM runs').fetchall(); db.close()", path)
            assert path.with_name(f"{path.name}-wal").exists()


async def test_a_fault_that_is_mended_needs_no_new_repository(tmp_path):
    repository = SqliteRepository(tmp_path / "later" / "runs.db")
    with refused("storage_failed"):
        await start(repository)
    (tmp_path / "later").mkdir()
    async with repository:
        await start(repository)


async def test_a_newer_format_is_left_alone(path):
    await fill(path)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    before = contents(path.parent)
    error = await refusal(path)
    assert (error.code, "99" in error.message) == ("store_too_new", True)
    assert contents(path.parent) == before


async def test_an_older_format_migrates_wholly_or_not_at_all(path, raw, monkeypatch):
    await fill(path)
    released, step = opening.MIGRATIONS, "ALTER TABLE runs ADD COLUMN note"
    monkeypatch.setattr(opening, "MIGRATIONS", [*released, f"{step}; no such statement"])
    await refusal(path)
    monkeypatch.setattr(opening, "MIGRATIONS", [*released, step])
    async with SqliteRepository(path) as repository:
        assert len(await journal(repository)) == 1
    assert raw.execute("PRAGMA user_version").fetchone() == (len(released) + 1,)
    assert raw.execute("SELECT run_id, note FROM runs").fetchall() == [("run", None)]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:5000], lambda data: data[:4096].ljust(len(data), b"\xa5")],
    ids=["cut short", "overwritten"],
)
async def test_a_damaged_file(path, damage):
    await fill(path)
    path.write_bytes(damage(path.read_bytes()))
    assert (await refusal(path)).code == "store_damaged"
