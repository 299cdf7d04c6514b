"""The SQL that stores and removes the descriptions of Agents. `agent_specs` says what they are.

A transaction that adds a Run holds a shared lock from when it stores the description until it
commits. So whoever has the exclusive lock sees every Run that uses one. Each takes its lock last,
so neither can deadlock.
"""

from collections.abc import Mapping

from asyncpg import Connection

from purra.repositories.postgres.rows import to_columns
from purra.repositories.postgres.server import LOCKS, Server

_LOCK = f"{LOCKS}, -2"
_ADD = """
    INSERT INTO purra.specs SELECT * FROM unnest($1::bytea[], $2::bytea[]) ON CONFLICT DO NOTHING
"""
_UNUSED = "purra.specs WHERE NOT EXISTS (SELECT FROM purra.runs WHERE spec = digest OFFSET 0)"


async def add(db: Connection, by_digest: Mapping[bytes, bytes]) -> None:
    """They go in order, since two transactions that add the same one wait for each other."""
    await db.execute(f"SELECT pg_advisory_xact_lock_shared({_LOCK})")
    await db.execute(_ADD, *to_columns(sorted(by_digest.items()), 2))


async def remove_unused(db: Connection, server: Server) -> None:
    """Call this after a deletion has committed. If it is cut short, the next one does the work."""
    await server.begin(db)
    if await server.has_format_2(db) and await db.fetchval(f"SELECT true FROM {_UNUSED} LIMIT 1"):
        await db.execute(f"SELECT pg_advisory_xact_lock({_LOCK})")
        await db.execute(f"DELETE FROM {_UNUSED}")
    await db.execute("COMMIT")
