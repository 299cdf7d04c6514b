"""Runs a trial from the command line, on a new store."""

import asyncio
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.servers import Postgres


def run_trial(trial, parser):
    """Give the trial the parser's options, print its figures, and exit with 1 if it had a fault."""
    parser.add_argument("--postgres", action="store_true", help="use PostgreSQL, and not SQLite")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        folder = Path(name)
        postgres = options.pop("postgres") and servers.enter_context(Postgres())
        db = postgres.new_database() if postgres else str(folder / "runs.db")
        figures, faults = asyncio.run(trial(folder, db, **options).run())
    for name, count in (figures | faults).items():
        print(f"{name}: {count}")
    sys.exit(any(faults.values()))
