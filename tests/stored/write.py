"""`python -m tests.stored.write FORMAT` writes the fixtures of a format that is being released.

Until its release a format may change, and a fixture never does, so the number must be given, and
fixtures that exist are kept unless `--replace` is too. Beside each is a record of what was read
from it, with its digest and its format's kinds of event.
"""

import argparse
import asyncio
import logging
import shutil
import tempfile
from hashlib import sha256
from pathlib import Path

from purra.core.journal.events import KINDS
from purra.repositories import open_repository
from purra.repositories.postgres.schema import MIGRATIONS as POSTGRES_MIGRATIONS
from purra.repositories.sqlite.opening import MIGRATIONS as SQLITE_MIGRATIONS
from tests.servers import Postgres
from tests.stored import records
from tests.stored.format2 import store

HERE = Path(__file__).parent


async def write(location):
    """Returns what a reader then sees."""
    async with asyncio.timeout(300):
        await store.write(location)
        async with open_repository(location, create=False) as repository:
            seen = await records.observe(repository)
    if missing := set(KINDS.values()) - records.kinds_in(seen):
        raise SystemExit(f"No scene brought about {', '.join(sorted(missing))}.")
    return seen


def write_sqlite(path):
    return asyncio.run(write(path))


def write_postgres(path):
    with Postgres() as server:
        seen = asyncio.run(write(dsn := server.new_database()))
        # `dump` drops pg_dump's settings, but a function here comes before a table that it names.
        path.write_text(f"SET check_function_bodies = false;\n{server.dump(dsn)}", "utf-8")
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    current = {len(SQLITE_MIGRATIONS)} & {len(POSTGRES_MIGRATIONS)}
    parser.add_argument("format", type=int, choices=current)
    parser.add_argument("--replace", action="store_true", help="only before the format's release")
    arguments = parser.parse_args()
    logging.getLogger("purra").setLevel(logging.CRITICAL)  # the scenes go wrong on purpose
    number = arguments.format
    writers = {f"sqlite-{number}.db": write_sqlite, f"postgres-{number}.sql": write_postgres}
    for name, writer in writers.items():
        if (HERE / name).exists() and not arguments.replace:
            print(f"Kept {name}. If its format is not released, --replace writes it again.")
            continue
        with tempfile.TemporaryDirectory() as folder:  # so that a failure leaves nothing here
            seen = writer(draft := Path(folder, name))
            digest = sha256(draft.read_bytes()).hexdigest()
            shutil.copyfile(draft, HERE / name)
        records.save(HERE / name, {"sha256": digest, "kinds": sorted(KINDS.values()), "seen": seen})
        print(f"Wrote {name}.")


if __name__ == "__main__":
    main()
