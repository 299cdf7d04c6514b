import argparse
import asyncio
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.trial import Trial
from tests.servers import Postgres
from tests.temporal_server import TemporalServer

parser = argparse.ArgumentParser(description="Kill and stop workers, then audit what they did.")
parser.add_argument("--kills", type=int, default=1000, help="at least this many")
parser.add_argument("--runs", type=int, default=0, help="at least this many")
parser.add_argument("--workers", type=int, default=3)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--postgres", action="store_true", help="use PostgreSQL, and restart it too")
parser.add_argument("--temporal", action="store_true", help="have Temporal place the work")
options = vars(parser.parse_args())

with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
    folder = Path(name)
    options["postgres"] = options["postgres"] and servers.enter_context(Postgres())
    options["temporal"] = options["temporal"] and servers.enter_context(TemporalServer(folder))
    figures, faults = asyncio.run(Trial(folder, **options).run())
for name, count in (figures | faults).items():
    print(f"{name}: {count}")
sys.exit(any(faults.values()))
