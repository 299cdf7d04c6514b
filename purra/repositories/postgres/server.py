"""Opening a PostgreSQL store: its DSN, its tables, its format version, and what can be wrong."""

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
# `runs_by_age` is on an expression so that the planner cannot take it for a filtered listing,
# and walk past every newer Run to reach the old ones that match. `runs_by_agent_status` is on
# one so that no broader index can stand in for it.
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

# A process that freezes in a transaction must not keep its locks. And a statement is planned once,
# perhaps while the tables are tiny, so it is held to the indexes.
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
    rf"postgres(?:ql)?://(?:[^@/?#]*@)?(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@?#]*)?)(?:\?[^@#]*)?"
)
_FORM = (
    "Write it as postgresql://user:password@host:5432/database, and percent-encode any "
    "@ / ? # or & in the password."
)

_PASSING = (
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
    """When it is collected, a connection tells the server to end it. In a child, it must not."""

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
    """The only holder of the DSN. `place` is the part of it that is safe to show."""

    def __init__(self, dsn: str, *, create: bool) -> None:
        # Strict, since a password that spills into the host or the path would be shown with them.
        parts = _DSN.fullmatch(dsn) if isinstance(dsn, str) and dsn.isprintable() else None
        if not parts:
            raise invalid(f"The PostgreSQL DSN cannot be read. {_FORM}")
        self._dsn, self._create = dsn, create
        self.place = f"postgresql://{parts['place']}"
        self.reached = False
        self.away = False
        self._migrated = False

    async def connect(self, *, writes: bool) -> asyncpg.Connection:
        """With `create=False`, only a connection that `writes` migrates an older store."""
        db = await self._dial()
        try:
            await db.execute(_SETTINGS)
            version = await self._version(db)
            # Tables that vanish under a process are not made again behind its back.
            if not version and (self.reached or not self._create):
                raise self._missing()
            if version < len(MIGRATIONS) and (writes or self._create):
                await self._migrate(db)
        except BaseException:
            db.terminate()
            raise
        self.reached = True
        return db

    async def mark_column(self, db: asyncpg.Connection) -> str:
        """A reader may be on a store in format 1, which has no marks until a writer migrates it."""
        if not self._migrated and await self._version(db) > 1:
            self._migrated = True
        return "follows_deleted" if self._migrated else "false"

    def may_pass(self, error: Exception) -> bool:
        """Whether to wait and try again. Until we have once connected, the DSN is in doubt."""
        lasting = asyncpg.QueryCanceledError, ssl.SSLCertVerificationError
        return self.reached and isinstance(error, _PASSING) and not isinstance(error, lasting)

    def explain(self, error: Exception) -> PurraError:
        if isinstance(error, PurraError):
            return error
        if isinstance(error, asyncpg.InvalidCatalogNameError):
            return self._missing()
        cause = "no answer" if isinstance(error, TimeoutError) else describe(error).rstrip(".")
        damage = asyncpg.UndefinedTableError, asyncpg.DataCorruptedError
        if isinstance(error, damage):
            return PurraError(
                "store_damaged",
                f"The store {self.place} is damaged: {cause}. Restore it from a backup.",
            )
        remedy = (
            "Committed events are safe: resume once the cause is mended."
            if self.reached
            else "Check the DSN, and that the server is up."
        )
        return PurraError("storage_failed", f"The store {self.place} failed: {cause}. {remedy}")

    async def _dial(self) -> asyncpg.Connection:
        try:
            return await asyncpg.connect(self._dsn, connection_class=_Connection)
        except (ValueError, OverflowError, IndexError):
            pass  # its words quote the DSN, so it must not even be chained
        raise invalid(f"The DSN of {self.place} has a bad host, port or option. {_FORM}")

    async def _version(self, db: asyncpg.Connection) -> int:
        tables = await db.fetchval(
            "SELECT ARRAY(SELECT tablename::text FROM pg_tables WHERE schemaname = 'purra')"
        )
        if not tables:
            return 0
        if "format" not in tables:
            raise PurraError(
                "not_a_store",
                f"{self.place} is not a Purra store: its schema purra has other tables. "
                "Name another database.",
            )
        version: int = await db.fetchval("SELECT version FROM purra.format")
        if version > len(MIGRATIONS):
            raise PurraError(
                "store_too_new",
                f"The store {self.place} has format {version}, and this Purra reads up to "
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
            "store_missing", f"There is no store at {self.place}. Check the database's name."
        )
