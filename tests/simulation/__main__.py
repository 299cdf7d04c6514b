import argparse
import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.simulate import simulate

_CHUNK = 50


def parse():
    parser = argparse.ArgumentParser(description="Play seeded histories with faults; check them.")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seed", type=int, help="print the history of this seed")
    which.add_argument("--seeds", type=int, metavar="COUNT", help="check this many seeds")
    parser.add_argument("--first", type=int, default=0, help="the first of those seeds")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--eager", action="store_true", help="start tasks eagerly")
    parser.add_argument("--workflows", action="store_true", help="play the seeds of workflows")
    options = parser.parse_args()
    if options.eager and sys.version_info < (3, 12):
        parser.error("--eager needs Python 3.12 or later")
    return options


def show(seed, play):
    history = play(seed)
    print(*history.lines, f"digest {history.digest}", sep="\n")
    return bool(history.failures)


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


if __name__ == "__main__":
    options = parse()
    play = partial(simulate, eager=options.eager, workflows=options.workflows)
    if options.seed is not None:
        sys.exit(show(options.seed, play))
    seeds = range(options.first, options.first + options.seeds)
    sys.exit(check_many(seeds, options.jobs, play))
