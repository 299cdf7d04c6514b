import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from tests.chaos.trial import Trial

parser = argparse.ArgumentParser(description="Kill workers at random, then audit what they did.")
parser.add_argument("--kills", type=int, default=1000, help="at least this many")
parser.add_argument("--runs", type=int, default=0, help="at least this many")
parser.add_argument("--workers", type=int, default=3)
parser.add_argument("--seed", type=int, default=1)

with tempfile.TemporaryDirectory() as folder:
    figures, faults = asyncio.run(Trial(Path(folder), **vars(parser.parse_args())).run())
for name, count in (figures | faults).items():
    print(f"{name}: {count}")
sys.exit(any(faults.values()))
