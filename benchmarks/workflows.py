"""Measures a workflow's steps on Purra and on DBOS, both on SQLite, and prints Markdown.

    python -m benchmarks.workflows [--rounds 3] [--purra-only] [--small]

The first run installs DBOS under .cache/peers/. The exit status is 1 if a system fails or gives a
wrong result; a missed target is only reported.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks import report
from benchmarks.environments import ROOT, python_with
from benchmarks.measure_steps import Figures

STEPS = {"chain": 500, "fan": 1000, "long": 10_000, "resume": 10_000}
SMALL_STEPS = {"chain": 20, "fan": 20, "long": 50, "resume": 50}
COLUMNS = {
    "step_ms": "A step in a row, ms",
    "commits": "Commits a step",
    "fan_ms": "{fan:,} side by side, ms",
    "late_over_early": "Step {long:,} over step 10",
    "resume_s": "Resuming after {long:,}, s",
    "replay_s": "Of which replay, s",
}
# Two stretches of the same work differ by about this much.
NOISE = 1.1


@dataclass(frozen=True)
class Form:
    """One way to take a step. The workloads in `once` are too slow for more than one round."""

    name: str
    module: str
    variant: str
    workloads: tuple[str, ...]
    once: tuple[str, ...] = ()

    @property
    def is_peer(self) -> bool:
        return self.module == "dbos_workflows"


LONG = "long", "resume"
STEP = Form("Purra, `flow.step`", "purra_workflows", "step", ("chain", "fan", *LONG))
READ = Form("Purra, `flow.call` of a read", "purra_workflows", "read", ("chain", "fan"), once=LONG)
FORMS = [
    STEP,
    READ,
    Form("Purra, `flow.call` of a write", "purra_workflows", "write", ("chain",), once=("fan",)),
    Form("DBOS, sync", "dbos_workflows", "sync", ("chain",), once=LONG),
    Form("DBOS, async", "dbos_workflows", "async", (), once=("chain", "fan")),
    Form("DBOS, async on 1 thread", "dbos_workflows", "async-1", (), once=("chain", "fan")),
    Form("DBOS, async on 4 threads", "dbos_workflows", "async-4", (), once=("fan",)),
]

# The figures of each round.
Samples = dict[Form, dict[str, list[float]]]


def sample(form: Form, workload: str, steps: int, folder: Path) -> Figures:
    folder.mkdir(exist_ok=True)
    python = str(python_with("dbos")) if form.is_peer else sys.executable
    arguments = form.module, form.variant, workload, str(steps), str(folder)
    command = [python, "-m", "benchmarks.measure_steps", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    if done.returncode != (-signal.SIGKILL if workload == "long" else 0):
        sys.exit(f"Failed: {form.name}: {workload}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def compare(forms: list[Form], sizes: dict[str, int], rounds: int, home: Path) -> Samples:
    """Rounds interleave, so noise falls on all alike."""
    samples: Samples = {form: defaultdict(list) for form in forms}
    for workload, index, form in product(sizes, range(rounds), forms):
        if workload in form.workloads or (workload in form.once and not index):
            print(f"{workload}: round {index + 1}: {form.name}", file=sys.stderr)
            folder = home / f"{'long' if workload in LONG else workload}-{index}-{form.variant}"
            for figure, value in sample(form, workload, sizes[workload], folder).items():
                samples[form][figure].append(value)
    return samples


def cell(values: list[float]) -> str:
    if not values:
        return ""
    middle, lowest, highest = (report.number(it(values)) for it in (median, min, max))
    return middle if lowest == highest else f"{middle} ({lowest}\N{EN DASH}{highest})"


def targets(samples: Samples, sizes: dict[str, int]) -> list[list[str]]:
    """Each is set for `flow.step` and for a read, against the fastest form of DBOS."""

    def ours(figure: str) -> list[float]:
        return [median(samples[form][figure]) for form in (STEP, READ)]

    def speed_ups(figure: str) -> list[float]:
        peers = [median(it[figure]) for form, it in samples.items() if form.is_peer and it[figure]]
        return [min(peers) / it for it in ours(figure)] if peers else []

    def row(name: str, values: list[float], least: float = 0, most: float = 1e9) -> list[str]:
        cells = [f"{it:.2f}, {'met' if least <= it <= most else '**missed**'}" for it in values]
        return [name.format(**sizes), *(cells or ["not measured"] * 2)]

    return [
        row("A step in a row: 3 times as fast", speed_ups("step_ms"), least=3),
        row("One commit a step", ours("commits"), most=1),
        row("{fan:,} side by side: 10 times as fast", speed_ups("fan_ms"), least=10),
        row(
            "Step {long:,} no dearer than step 10, to a tenth", ours("late_over_early"), most=NOISE
        ),
        row("Resuming after {long:,} steps: under 1 s", ours("resume_s"), most=1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure workflows on Purra and on DBOS.")
    parser.add_argument("--rounds", type=int, help="3, or 1 with --small")
    parser.add_argument("--purra-only", action="store_true", help="no peer")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check results")
    given = parser.parse_args()
    rounds = (1 if given.small else 3) if given.rounds is None else given.rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    sizes = SMALL_STEPS if given.small else STEPS
    forms = [it for it in FORMS if not (it.is_peer and given.purra_only)]
    peers = [] if given.purra_only else ["dbos"]
    for name in peers:
        python_with(name)  # now, so that a failed install costs no measurements

    with tempfile.TemporaryDirectory() as home:
        samples = compare(forms, sizes, rounds, Path(home))
    headings = [it.format(**sizes) for it in COLUMNS.values()]
    rows = [[form.name, *(cell(samples[form][it]) for it in COLUMNS)] for form in forms]
    print(report.table(["On SQLite", *headings], rows))
    print(report.table(["Target", "`flow.step`", "A read"], targets(samples, sizes)))
    print(report.setting(peers), end="")


if __name__ == "__main__":
    main()
