import argparse
import sys
from functools import partial

from tests.simulation.many import check_many
from tests.simulation.simulate import simulate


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


if __name__ == "__main__":
    options = parse()
    play = partial(simulate, eager=options.eager, workflows=options.workflows)
    if options.seed is not None:
        sys.exit(show(options.seed, play))
    seeds = range(options.first, options.first + options.seeds)
    sys.exit(check_many(seeds, options.jobs, play))
