"""Opening a PostgreSQL store: its sessions, its migration, and its errors."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import asyncpg

from purra.core.values.errors import PurraError, describe
from purra.repositories import rules
from purra.repositories.postgres import pooler
from purra.repositories.postgres.connection import missing_file, open_connection
from purra.repositories.postgres.dsn import Dsn
from purra.repositories.postgres.schema import Schema

# The first key of every advisory lock that we take.
LOCKS = int.from_bytes(b"PURR")

# While a migration waits for its lock, every other process waits behind it. So it waits for far
# less than a lease, and lets them through before it tries again. It must wait for longer than
# `deadlock_timeout`, 1 s, after which autovacuum gives way.
_LOCK_WAIT_MS = 2000
_LOCK_PAUSE_S = 0.5
_LOCK_TRIES = 5

# The timeouts free the locks of a process that freezes in a transaction. Table scans and sorts are
# off because a statement is planned only once, perhaps while the tables are still tiny.
_SETTINGS = """
    SELECT set_config('idle_in_transaction_session_timeout', '10s', {local}),
        set_config('lock_timeout', '12s', {local}),
        set_config('enable_seqscan', 'off', {local}),
        set_config('enable_bitmapscan', 'off', {local}),
        set_config('enable_sort', 'off', {local}),
        set_config('jit', 'off', {local}),
        set_config('synchronous_commit', replace(setting, 'off', 'on'), {local})
    FROM current_setting('synchronous_commit') AS setting
"""
_SET_UP_SESSION = (
    f"SET default_transaction_isolation = 'read committed'; {_SETTINGS.format(local=False)}"
)
_BEGIN_IN_SHARED_SESSION = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS.format(local=True)}"

_TRANSIENT = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.TransactionRollbackError,
    asyncpg.LockNotAvailableError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.TargetServerAttributeNotMatched,
)

_log = logging.getLogger("purra")


class Server:
    """Opens connections. Only this holds the DSN; `address` is the part that is safe to show."""

    def __init__(self, dsn: str, schema: Schema, *, create: bool) -> None:
        self._dsn, self._schema, self._create = Dsn(dsn), schema, create
        self.address = self._dsn.address
        for warning in self._dsn.warnings:
            _log.warning("%s", warning)
        # How long the DSN lets a connection take, over all its hosts, or 0 if it does not say.
        self.connect_s = self._dsn.connect_timeout_s * len(self._dsn.urls())
        # Whether a pooler lends our sessions to others between transactions. None until tested.
        self.shares_sessions: bool | None = None
        self._testing: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None
        self.has_connected = False
        self.is_down = False
        self._migrated = False

    async def connect(
        self, *, writes: bool, more_time: Callable[[], AbstractContextManager[None]]
    ) -> asyncpg.Connection:
        """Connect. With `create=False`, only a connection that `writes` migrates an older store.

        `more_time` extends the caller's deadline, since a migration scans every Run.
        """
        db = await open_connection(self._dsn)
        try:
            await self._set_up(db)
            version = await self._version(db)
            # If the tables were dropped while we used them, fail rather than create empty ones.
            if not version and (self.has_connected or not self._create):
                raise self._missing()
            if version < len(self._schema.migrations) and (writes or self._create):
                with more_time() if version else nullcontext():
                    await self._migrate(db)
        except BaseException:
            db.terminate()
            raise
        self.has_connected = True
        return db

    async def begin(self, db: asyncpg.Connection) -> None:
        """In a shared session, our settings last for one transaction, and so affect no one else."""
        await db.execute(_BEGIN_IN_SHARED_SESSION if self.shares_sessions else "BEGIN")

    async def has_format_2(self, db: asyncpg.Connection) -> bool:
        """False for a store in format 1, until a writer migrates it, which may be at any moment."""
        if not self._migrated and await self._version(db) > 1:
            self._migrated = True
        return self._migrated

    def is_transient(self, error: Exception) -> bool:
        """Whether to retry. Never before the first connection, since the DSN may be wrong."""
        permanent = asyncpg.QueryCanceledError, ssl.SSLCertVerificationError
        return (
            self.has_connected
            and isinstance(error, _TRANSIENT)
            and not isinstance(error, permanent)
            and not pooler.is_pooling_fault(error)
        )

    def to_purra_error(self, error: Exception) -> PurraError:
        if isinstance(error, PurraError):
            return error
        # The second is how PgBouncer says it.
        if isinstance(error, asyncpg.InvalidCatalogNameError) or "no such database" in str(error):
            return self._missing()
        lacks_file = isinstance(error, FileNotFoundError) and not self.has_connected
        if lacks_file and (name := missing_file(self._dsn)):
            return self._dsn.error(f"needs the file given as {name}, which does not exist.")
        if pooler.is_pooling_fault(error):
            return PurraError(
                "storage_failed",
                f"The store {self.address} is behind a pooler, such as PgBouncer, in transaction "
                f"or statement mode, and Purra needs sessions of its own. {pooler.REMEDY}",
            )
        cause = "no answer" if isinstance(error, TimeoutError) else describe(error).rstrip(".")
        damage = asyncpg.UndefinedTableError, asyncpg.DataCorruptedError
        if isinstance(error, damage):
            return PurraError(
                "store_damaged",
                f"The store {self.address} is damaged: {cause}. Restore it from a backup.",
            )
        remedy = (
            "Committed events are safe: resume once the cause is fixed."
            if self.has_connected
            else "Check the DSN, and that the server is up."
        )
        return PurraError("storage_failed", f"The store {self.address} failed: {cause}. {remedy}")

    async def _set_up(self, db: asyncpg.Connection) -> None:
        if self.shares_sessions is None:
            await self._test_pooler(db)
        if self.shares_sessions:
            return
        await db.execute(_SET_UP_SESSION)
        if timeout := self._dsn.tcp_user_timeout:  # PgBouncer would refuse it at start-up
            await db.execute("SELECT set_config('tcp_user_timeout', $1, false)", timeout)

    async def _test_pooler(self, db: asyncpg.Connection) -> None:
        """The first connections take turns, so that only one of them opens another."""
        loop = asyncio.get_running_loop()
        if not self._testing or self._testing[0] is not loop:
            self._testing = loop, asyncio.Lock()
        async with self._testing[1]:
            if self.shares_sessions is not None:
                return
            shares = await pooler.shares_sessions(db, lambda: open_connection(self._dsn))
            self.shares_sessions = shares
        if shares:
            _log.warning(
                "The store %s is behind a pooler in transaction mode, which passes on no notices, "
                "so Purra polls for other processes' commits. %s",
                self.address,
                pooler.REMEDY,
            )

    async def _version(self, db: asyncpg.Connection) -> int:
        name, newest = self._schema.name, len(self._schema.migrations)
        tables = await db.fetchval(
            f"SELECT ARRAY(SELECT tablename::text FROM pg_tables WHERE schemaname = '{name}')"
        )
        if not tables:
            return 0
        if "format" not in tables:
            raise PurraError(
                "not_a_store",
                f"{self.address} is not a Purra store: its schema {name} has other tables. "
                "Name another database.",
            )
        version: int = await db.fetchval(f"SELECT version FROM {name}.format")
        if version > newest:
            raise rules.too_new(f"in the schema {name} of {self.address}", version, newest)
        return version

    async def _migrate(self, db: asyncpg.Connection) -> None:
        name, migrations = self._schema.name, self._schema.migrations
        await self.begin(db)
        # Another process may be migrating, and that takes as long as the store is large.
        await db.execute("SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0")
        await db.execute(f"SELECT pg_advisory_xact_lock({LOCKS}, -1)")
        # IF NOT EXISTS would need the right to create schemas, even if one was made for us.
        if not await db.fetchval(f"SELECT true FROM pg_namespace WHERE nspname = '{name}'"):
            await db.execute(f"CREATE SCHEMA {name}")
        version = await self._version(db)
        if 0 < version < len(migrations):
            await self._lock_out_writers(db)
        for step in migrations[version:]:
            await db.execute(step)
        await db.execute(f"UPDATE {name}.format SET version = {len(migrations)}; COMMIT")

    async def _lock_out_writers(self, db: asyncpg.Connection) -> None:
        await db.execute(f"SET LOCAL lock_timeout = {_LOCK_WAIT_MS}; SAVEPOINT unlocked")
        for _ in range(_LOCK_TRIES):
            try:
                await db.execute(f"LOCK TABLE {self._schema.name}.{self._schema.first_locked}")
                return
            except asyncpg.LockNotAvailableError:
                await db.execute("ROLLBACK TO unlocked")
                await asyncio.sleep(_LOCK_PAUSE_S)
        raise PurraError(
            "storage_failed",
            f"The store {self.address} must be migrated, but a long transaction, such as "
            "pg_dump's, is using it. Nothing was changed. Try again when that has ended.",
        )

    def _missing(self) -> PurraError:
        return PurraError(
            "store_missing",
            f"There is no {self._schema.called} at {self.address}. Check the database's name.",
        )
