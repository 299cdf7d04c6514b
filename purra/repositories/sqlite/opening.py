"""Opening a SQLite store: migrating it, and the errors that the file can give."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from purra.core.values.errors import PurraError
from purra.process import fork
from purra.repositories import rules
from purra.repositories.sqlite.schema import MIGRATIONS

APPLICATION_ID = int.from_bytes(b"PURR")
BUSY_TIMEOUT_S = 30.0

# A segment's `place` holds its Run's `number` in the high 32 bits and its last `seq` in the low 32.
# So a journal is one range of `segments`, and needs no index.
MAX_SEQ = (1 << 32) - 1

ReadVersion = Callable[[sqlite3.Connection, Path], int]


def connect(path: Path, *, create: bool, migrate: bool) -> sqlite3.Connection:
    """Open the store. Without `migrate`, an older store keeps its format and must only be read."""
    db, version = open_file(path, _version if create else _existing_version, create=create)
    try:
        if version < len(MIGRATIONS) and (migrate or not version):
            _migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


def open_file(
    path: Path, read_version: ReadVersion, *, create: bool
) -> tuple[sqlite3.Connection, int]:
    """Open a file of ours, and return its format. It is unchanged if `read_version` raises."""
    if not create and not path.exists():
        raise PurraError("store_missing", f"There is no store at {path}. Check the path.")
    # Every connection takes this lock, so none locks a new file before its creator has closed it.
    with fork.postponed:
        if create:
            _make_private_file(path)
    _check_without_modifying(path, read_version)
    db = sqlite3.connect(
        f"{path.as_uri()}?mode=rw",  # SQLite must not create the file: it would be world-readable
        uri=True,
        timeout=BUSY_TIMEOUT_S,
        isolation_level=None,
        check_same_thread=False,  # another thread may close it, once its own has ended
    )
    try:
        # Check the format first: a file that is not ours must be left unchanged.
        version = read_version(db, path)
        _use_wal(db, is_new=not version)
        db.execute("PRAGMA secure_delete = ON")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync does not reach the disk
    except BaseException:
        db.close()
        raise
    return db, version


def _make_private_file(path: Path) -> None:
    """Create a missing file with mode 0600. SQLite gives the -wal and -shm files the same mode.

    An existing file is never opened: closing it would drop every lock that this process has on it.
    """
    target = os.path.realpath(path)  # O_EXCL does not follow a link
    with suppress(OSError):  # it exists already, or SQLite will report the problem
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        os.chmod(target, 0o600)  # a umask can remove the owner's permissions too


def _check_without_modifying(path: Path, read_version: ReadVersion) -> None:
    """Raise `not_a_store` for a foreign file that SQLite would modify just by opening it.

    Never read the file directly: closing it would drop every lock that this process has on it.
    """
    if path.is_file() and path.stat().st_size == 1:  # SQLite takes it for an empty file
        raise _not_a_store(path, "it is not a SQLite database")
    if Path(f"{path}-wal").exists():  # a writable connection would checkpoint it on closing
        uri = f"{path.as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as db:
            read_version(db, path)


def runs_version(db: sqlite3.Connection, path: Path) -> int:
    """The format of the file's Runs, or 0 if it has none. Raises if the file is not ours."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise _not_a_store(path, "it is another program's SQLite database")
    return int(version)


def _version(db: sqlite3.Connection, path: Path) -> int:
    if (version := runs_version(db, path)) > len(MIGRATIONS):
        raise rules.too_new(path, version, len(MIGRATIONS))
    return version


def _existing_version(db: sqlite3.Connection, path: Path) -> int:
    """An empty file counts as a store. One that has only long-term memory does not."""
    marks = db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchall()
    if marks == [(APPLICATION_ID, 0)]:
        raise PurraError("store_missing", f"{path} holds long-term memory, but no Runs.")
    return _version(db, path)


def _use_wal(db: sqlite3.Connection, *, is_new: bool) -> None:
    """Switch to WAL. That needs an exclusive lock and ignores the busy timeout, so we retry."""
    give_up = time.monotonic() + BUSY_TIMEOUT_S
    while True:
        try:
            if is_new:  # lets the file shrink, and can be set only before its first page is written
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if _result_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.005)


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    db.execute("BEGIN IMMEDIATE")
    with db:
        for step in MIGRATIONS[_version(db, path) :]:
            execute_script(db, step)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def execute_script(db: sqlite3.Connection, script: str) -> None:
    """Run a script within the open transaction, which `executescript` would commit first."""
    statement = ""
    for part in script.split(";"):
        statement += f"{part};"
        if sqlite3.complete_statement(statement):  # a trigger has semicolons inside it
            db.execute(statement)
            statement = ""


def to_purra_error(path: Path, error: Exception) -> PurraError:
    """Convert an error from SQLite or the system to a PurraError, with the original as cause."""
    converted = _convert(path, error)
    converted.__cause__ = error
    return converted


def _convert(path: Path, error: Exception) -> PurraError:
    cause = _result_code(error)
    if cause == sqlite3.SQLITE_NOTADB:
        return _not_a_store(path, "it is not a SQLite database")
    if cause in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
        return PurraError(
            "store_damaged", f"The store {path} is damaged: {error}. Restore it from a backup."
        )
    remedy = _REMEDIES.get(cause, "Committed events are safe: resume once the cause is fixed.")
    return PurraError("storage_failed", f"The store {path} failed: {error}. {remedy}")


_REMEDIES: dict[int | None, str] = {
    sqlite3.SQLITE_CANTOPEN: "Check that it is a file, in a folder that exists and is writable.",
    sqlite3.SQLITE_FULL: "Free some space, then resume.",
    sqlite3.SQLITE_BUSY: f"Another process has held its write lock for {BUSY_TIMEOUT_S:.0f} s.",
}


def _result_code(error: Exception) -> int | None:
    code = getattr(error, "sqlite_errorcode", None)
    return None if code is None else code & 0xFF


def _not_a_store(path: Path, cause: str) -> PurraError:
    return PurraError("not_a_store", f"{path} is not a Purra store: {cause}. Name another file.")
