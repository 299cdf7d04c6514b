"""The SQL that erases a marked Run's copies of deleted text. The rules are in `copies`."""

import json
from sqlite3 import Connection

from purra.repositories import agent_specs, copies
from purra.repositories.sqlite.opening import MAX_SEQ

# For a row of `segments` beside its Run's row, the description that was cut from it.
SPEC = "CASE WHEN first = 1 THEN (SELECT CAST(data AS BLOB) FROM specs WHERE digest = spec) END"
_JOURNAL = f"""
    SELECT first, place & {MAX_SEQ}, CAST(data AS BLOB), {SPEC}
    FROM runs CROSS JOIN segments ON place BETWEEN number << 32 AND (number << 32) + {MAX_SEQ}
    WHERE number = ? ORDER BY place
"""
# The id and session of each Run in a JSON array that has a lower number than the one given.
OLDER = """
    SELECT run_id, session FROM json_each(?) CROSS JOIN runs ON run_id = value WHERE number < ?
"""


def erase_copies(db: Connection, number: int) -> bool:
    """Return whether it had any. This runs on the writer's thread, inside a transaction."""
    query = "SELECT run_id, transcript, whole FROM runs WHERE number = ?"
    run_id, transcript, whole = db.execute(query, (number,)).fetchone()
    start = number << 32
    journal = [agent_specs.join(*row) for row in db.execute(_JOURNAL, (number,))]
    gone = copies.sources(run_id, journal)
    if gone:
        gone -= {id for id, _ in db.execute(OLDER, (json.dumps([*gone]), number))}
    erased = copies.erase(run_id, journal, gone, transcript, whole)
    changes = [(it.data, start + it.last) for it in erased.segments]
    db.executemany("UPDATE segments SET data = ? WHERE place = ?", changes)
    if erased.transcript is not None:
        db.execute("UPDATE runs SET transcript = ? WHERE number = ?", (erased.transcript, number))
    return bool(changes) or erased.transcript is not None
