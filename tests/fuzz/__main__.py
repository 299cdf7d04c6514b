import argparse
import asyncio
import itertools
import sys
import time

from tests.fuzz.runner import NAMES, fuzz

parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
parser.add_argument("name", choices=NAMES)
parser.add_argument("--seconds", type=float, default=120)
parser.add_argument("--seed", type=int, default=0, help="the first seed; each input has its own")
options = parser.parse_args()

end = time.monotonic() + options.seconds
later = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(options.seed + 1))
outcomes, faults = asyncio.run(fuzz(options.name, itertools.chain([options.seed], later)))
print(*faults, f"{options.name}: {outcomes.total()} inputs, {dict(outcomes)}", sep="\n")
sys.exit(bool(faults))
