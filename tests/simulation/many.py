"""Checks many seeds on several processes, which must be able to import the work by name."""

import gc
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

_CHUNK = 50


def check_chunk(seeds, play):
    """The totals of some seeds, and a line for each check that one of them failed."""
    totals, lines = Counter(), []
    for seed in seeds:
        history = play(seed)
        totals += history.totals
        totals["seeds", "failed" if history.failures else "passed"] += 1
        for check, text in dict(reversed(history.failures)).items():
            totals["failure", check] += 1
            lines.append(f"seed {seed}: {check}: {text}")
    gc.collect()  # the collector is off during a history, so it seldom gets to old ones
    return totals, lines


def check_many(seeds, jobs, play):
    began, totals = time.monotonic(), Counter()
    chunks = [seeds[start : start + _CHUNK] for start in range(0, len(seeds), _CHUNK)]
    with ProcessPoolExecutor(jobs) as pool:
        for more, lines in pool.map(partial(check_chunk, play=play), chunks):
            totals += more
            for line in lines:
                print(line, flush=True)
    for (group, name), count in sorted(totals.items()):
        print(f"{count:>9}  {group}: {name}")
    print(f"{len(seeds)} seeds in {time.monotonic() - began:.1f} s")
    return bool(totals["seeds", "failed"])
