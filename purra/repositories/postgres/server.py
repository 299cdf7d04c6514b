"""Opening a PostgreSQL store: its DSN, its tables, its migrations, and its errors."""

import asyncio
import re
import ssl
from typing import Any

import asyncpg

from purra.core.values.errors import PurraError, describe, invalid
from purra.process import fork

# The first key of every advisory lock that we take.
LOCKS = int.from_bytes(b"PURR")

# Step n takes a store from format n to format n + 1. Released steps never change.
# `runs_by_age` is on an expression so that the planner cannot choose it for a filtered listing,
# where it would scan every newer Run to reach the old ones that match. `runs_by_agent_status` is
# on an expression so that the planner cannot choose a less selective index in its place.
MIGRATIONS = [
    """
    CREATE TABLE purra.format (version integer PRIMARY KEY);
    INSERT INTO purra.format VALUES (0);
    CREATE TABLE purra.runs (
        number bigint GENERATED ALWAYS AS IDENTITY,
        run_id text COLLATE "C" PRIMARY KEY,
        agent text COLLATE "C" NOT NULL,
        config text NOT NULL,
        session text COLLATE "C",
        binding text,
        status text COLLATE "C" NOT NULL,
        seq bigint NOT NULL,
        summarised_at bigint NOT NULL,
        token bigint NOT NULL,
        lease_until float8 NOT NULL,
        created_at float8 NOT NULL,
        updated_at float8 NOT NULL,
        whole boolean NOT NULL,
        pending bytea,
        transcript bytea
    ) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.01);
    CREATE TABLE purra.segments (
        run_id text COLLATE "C",
        first bigint NOT NULL,
        last bigint,
        data bytea NOT NULL,
        PRIMARY KEY (run_id, last)
    );
    CREATE TABLE purra.receipts (writer text PRIMARY KEY, batch bigint NOT NULL, at timestamptz);
    CREATE INDEX runs_by_age ON purra.runs ((-number));
    CREATE INDEX runs_by_status ON purra.runs (status, number);
    CREATE INDEX runs_by_agent ON purra.runs (agent, number);
    CREATE INDEX runs_by_agent_status ON purra.runs (agent, status, (number * 1));
    CREATE INDEX runs_by_session ON purra.runs (session, number) WHERE session IS NOT NULL;
    CREATE INDEX runs_to_claim ON purra.runs (agent, lease_until) WHERE status = 'running';
    CREATE INDEX runs_pending ON purra.runs (number) WHERE pending IS NOT NULL
    """,
    "ALTER TABLE purra.runs ADD COLUMN follows_deleted boolean NOT NULL DEFAULT false",
]

# The timeouts free the locks of a process that freezes in a transaction. Table scans are off
# because a statement is planned only once, perhaps while the tables are still tiny.
_SETTINGS = """
    SET idle_in_transaction_session_timeout = '10s';
    SET lock_timeout = '12s';
    SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET jit = off;
    SELECT set_config('synchronous_commit', replace(setting, 'off', 'on'), false)
    FROM current_setting('synchronous_commit') AS setting
"""

_HOST = r"(?:\[[^\]@/]*\]|[^\[\]:,@/?#]*)(?::\d{1,5})?"
_DSN = re.compile(
    rf"postgres(?:ql)?://(?:[^@/?#]*@)?(?P<address>{_HOST}(?:,{_HOST})*(?:/[^@?#]*)?)(?:\?[^@#]*)?"
)
_DSN_HELP = (
    "Write it as postgresql://user:password@host:5432/database, and percent-encode any "
    "@ / ? # or & in the password."
)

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


class _Connection(asyncpg.Connection):  # type: ignore[misc]
    """A connection that a forked child never finalizes, as that would end the parent's session."""

    def __init__(self, protocol: object, transport: asyncio.Transport, *rest: Any) -> None:
        super().__init__(protocol, transport, *rest)
        self._socket = transport.get_extra_info("socket")
        fork.register(self)

    def _after_fork(self) -> None:
        fork.keep(self)
        if self._socket:
            fork.let_go(self._socket)
            self._socket = None


class Server:
    """Opens connections. Only this holds the DSN; `address` is the part that is safe to show."""

    def __init__(self, dsn: str, *, create: bool) -> None:
        # Strict, or an unescaped password could be parsed as the host or path, and be shown.
        parts = _DSN.fullmatch(dsn) if isinstance(dsn, str) and dsn.isprintable() else None
        if not parts:
            raise invalid(f"The PostgreSQL DSN cannot be read. {_DSN_HELP}")
        self._dsn, self._create = dsn, create
        self.address = f"postgresql://{parts['address']}"
        self.has_connected = False
        self.is_down = False
        self._migrated = False

    async def connect(self, *, writes: bool) -> asyncpg.Connection:
        """Connect. With `create=False`, only a connection that `writes` migrates an older store."""
        db = await self._open_connection()
        try:
            await db.execute(_SETTINGS)
            version = await self._version(db)
            # If the tables were dropped while we used them, fail rather than create empty ones.
            if not version and (self.has_connected or not self._create):
                raise self._missing()
            if version < len(MIGRATIONS) and (writes or self._create):
                await self._migrate(db)
        except BaseException:
            db.terminate()
            raise
        self.has_connected = True
        return db

    async def follows_deleted_column(self, db: asyncpg.Connection) -> str:
        """The SQL for that column, which a store in format 1 lacks until a writer migrates it."""
        if not self._migrated and await self._version(db) > 1:
            self._migrated = True
        return "follows_deleted" if self._migrated else "false"

    def is_transient(self, error: Exception) -> bool:
        """Whether to retry. Never before the first connection, since the DSN may be wrong."""
        permanent = asyncpg.QueryCanceledError, ssl.SSLCertVerificationError
        return (
            self.has_connected
            and isinstance(error, _TRANSIENT)
            and not isinstance(error, permanent)
        )

    def to_purra_error(self, error: Exception) -> PurraError:
        if isinstance(error, PurraError):
            return error
        if isinstance(error, asyncpg.InvalidCatalogNameError):
            return self._missing()
        cause = "no answer" if isinstance(error, TimeoutError) else describe(error).rstrip(".")
        damage = asyncpg.UndefinedTableError, asyncpg.DataCorruptedError
        if isinstance(error, damage):
            return PurraError(
                "store_damaged",
                f"The store {self.address} is damaged: {cause}. Restore it from a backup.",
            )
        remedy = (
            "Committed events are safe: resume once the cause is mended."
            if self.has_connected
            else "Check the DSN, and that the server is up."
        )
        return PurraError("storage_failed", f"The store {self.address} failed: {cause}. {remedy}")

    async def _open_connection(self) -> asyncpg.Connection:
        try:
            return await asyncpg.connect(self._dsn, connection_class=_Connection)
        except (ValueError, OverflowError, IndexError):
            pass  # its message quotes the DSN, so it must not even be chained
        raise invalid(f"The DSN of {self.address} has a bad host, port or option. {_DSN_HELP}")

    async def _version(self, db: asyncpg.Connection) -> int:
        tables = await db.fetchval(
            "SELECT ARRAY(SELECT tablename::text FROM pg_tables WHERE schemaname = 'purra')"
        )
        if not tables:
            return 0
        if "format" not in tables:
            raise PurraError(
                "not_a_store",
                f"{self.address} is not a Purra store: its schema purra has other tables. "
                "Name another database.",
            )
        version: int = await db.fetchval("SELECT version FROM purra.format")
        if version > len(MIGRATIONS):
            raise PurraError(
                "store_too_new",
                f"The store {self.address} has format {version}, and this Purra reads up to "
                f"{len(MIGRATIONS)}. Upgrade Purra.",
            )
        return version

    async def _migrate(self, db: asyncpg.Connection) -> None:
        await db.execute(f"BEGIN; SELECT pg_advisory_xact_lock({LOCKS}, -1)")
        # IF NOT EXISTS would need the right to create schemas, even if one was made for us.
        if not await db.fetchval("SELECT true FROM pg_namespace WHERE nspname = 'purra'"):
            await db.execute("CREATE SCHEMA purra")
        for step in MIGRATIONS[await self._version(db) :]:
            await db.execute(step)
        await db.execute(f"UPDATE purra.format SET version = {len(MIGRATIONS)}; COMMIT")

    def _missing(self) -> PurraError:
        return PurraError(
            "store_missing", f"There is no store at {self.address}. Check the database's name."
        )
