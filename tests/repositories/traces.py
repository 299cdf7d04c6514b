"""Searching everything that a store holds, beneath the repository."""

import subprocess
from pathlib import Path

from purra.testing.repository_suite.steps import journal

_EVERY_ROW = """
    SELECT query_to_xml(format('SELECT it::text FROM purra.%I AS it', tablename), false, true, '')
    FROM pg_tables WHERE schemaname = 'purra'
"""


def file_bytes(path):
    """The file, its WAL and its index. Reading them here would drop this process's locks."""
    files = sorted(Path(path).parent.glob(f"{Path(path).name}*"))
    return subprocess.run(["cat", *files], capture_output=True, check=True).stdout


async def stored_bytes(repository, location):
    if isinstance(location, Path):
        return file_bytes(location)
    if location is None:
        run_ids = [it.run_id for it in await repository.list_runs()]
        histories = [await repository.history(it) for it in run_ids]
        journals = [await journal(repository, it) for it in run_ids]
        return repr([histories, journals, vars(repository)]).encode()
    import asyncpg

    db = await asyncpg.connect(location, server_settings={"bytea_output": "escape"})
    try:
        return "".join(rows for (rows,) in await db.fetch(_EVERY_ROW)).encode()
    finally:
        await db.close()
