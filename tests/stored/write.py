"""`python -m tests.stored.write` writes the fixtures for the current formats, if they are new."""

import asyncio
from pathlib import Path

from purra.repositories import postgres_server, sqlite_file
from tests.servers import Postgres
from tests.stored import scenes

HERE = Path(__file__).parent

if not (path := HERE / f"sqlite-{len(sqlite_file.MIGRATIONS)}.db").exists():
    asyncio.run(scenes.write(path))
if not (path := HERE / f"postgres-{len(postgres_server.MIGRATIONS)}.sql").exists():
    with Postgres() as server:
        dsn = server.new_database()
        asyncio.run(scenes.write(dsn))
        path.write_text(server.dump(dsn), "utf-8")
