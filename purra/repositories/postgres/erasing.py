"""The SQL that erases marked Runs' copies of deleted text. The rules are in `copies`."""

from collections.abc import Collection

from asyncpg import Connection

from purra.repositories import agent_specs, copies
from purra.repositories.postgres.queries import SPEC
from purra.repositories.postgres.rows import to_columns
from purra.repositories.rules import key_of

# The id and session of each of the Runs $1 that has a lower number than $2.
OLDER = """
    SELECT run_id, session FROM purra.runs WHERE run_id = ANY($1) AND number + 0 < $2::int8
"""
_RUNS = "SELECT run_id, number FROM purra.runs WHERE run_id = ANY($1)"
_TRANSCRIPT = "SELECT transcript, whole FROM purra.runs WHERE run_id = $1"
_JOURNAL = f"SELECT first, last, data, {SPEC} FROM purra.segments WHERE run_id = $1 ORDER BY last"
_REWRITE = """
    UPDATE purra.segments SET data = new.data
    FROM unnest($2::int8[], $3::bytea[]) AS new (last, data)
    WHERE run_id = $1 AND segments.last = new.last
"""
_SET_TRANSCRIPT = "UPDATE purra.runs SET transcript = $2 WHERE run_id = $1"


async def erase_copies(db: Connection, run_ids: Collection[str]) -> None:
    """The transaction must have locked these Runs. Those that it has deleted are passed over."""
    for run_id, number in await db.fetch(_RUNS, list(run_ids)):
        transcript, whole = await db.fetchrow(_TRANSCRIPT, run_id)
        journal = [agent_specs.join(*row) for row in await db.fetch(_JOURNAL, run_id)]
        gone = copies.sources(run_id, journal)
        if gone:
            gone -= {id for id, _ in await db.fetch(OLDER, list(map(key_of, gone)), number)}
        erased = copies.erase(run_id, journal, gone, transcript, whole)
        if changes := [(it.last, it.data) for it in erased.segments]:
            await db.execute(_REWRITE, run_id, *to_columns(changes, 2))
        if erased.transcript is not None:
            await db.execute(_SET_TRANSCRIPT, run_id, erased.transcript)
