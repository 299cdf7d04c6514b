"""Runs each workload on Purra and its peers in turn, and prints Markdown. It needs Linux.

The first run installs the peers under .cache/peers/. The exit status is 1 if a system fails or
gives a wrong result; a missed target is only reported.
"""

import argparse
import compileall
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks import report
from benchmarks.environments import ROOT, python_with
from benchmarks.workloads import SYSTEMS, WORKLOADS, Cell, Workload

LEGEND = """Each figure is a median, with the lowest and highest of its rounds. A very slow system
runs one round only. Wall and CPU times are for all of a row's Runs.
"""
SMALL = "Sizes were cut by --small: this checks results, and its figures and ratios mean little.\n"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, help="3, or 1 with --small")
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="may be repeated")
    parser.add_argument("--purra-only", action="store_true", help="Purra and the floor; no peers")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check results")
    parser.add_argument("--chart", type=Path, metavar="PATH", help="write an SVG chart")
    given = parser.parse_args()
    if given.rounds is None:
        given.rounds = 1 if given.small else 3
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    if given.chart and not given.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {given.chart.parent}")
    return given


@contextmanager
def http_server() -> Iterator[dict]:
    command = [sys.executable, "-m", "benchmarks.http_server"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            # With no URL, a client would fall back on its provider's.
            base_url = server.stdout.readline().strip() or sys.exit("The HTTP server failed.")
            yield {"base_url": base_url}
        finally:
            server.terminate()


def sample(cell: Cell, options: dict) -> dict[str, float]:
    module, variant, peer = SYSTEMS[cell.system]
    python = python_with(peer) if peer else sys.executable
    command = [python, "-m", "benchmarks.measure", module, variant, json.dumps(options)]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    figures, runs = json.loads(done.stdout.splitlines()[-1]), options["runs"]
    return figures | {
        "runs": runs,
        "call_ms": 1e3 * figures["wall_s"] / (runs * (options["turns"] + 1)),
        "deltas_per_s": runs * options["deltas"] / figures["wall_s"],
    }


def compare(workload: Workload, rounds: int, small: bool) -> tuple[report.Samples, list[str]]:
    """The samples, and the cells that failed. Rounds interleave, so noise falls on all alike."""
    samples, failed = {}, []
    with http_server() if workload.served else nullcontext({}) as address:
        for index in range(rounds):
            for cell in workload.cells:
                if cell.name in failed or (cell.once and index):
                    continue
                print(f"{workload.title}: round {index + 1}: {cell.name}", file=sys.stderr)
                try:
                    figures = sample(cell, workload.options_for(cell, small) | address)
                except subprocess.CalledProcessError:
                    failed.append(cell.name)
                    samples.pop(cell.name, None)
                else:
                    samples.setdefault(cell.name, []).append(figures)
    return samples, failed


def main() -> None:
    given = arguments()
    workloads = [it for name, it in WORKLOADS.items() if name in (given.only or WORKLOADS)]
    if given.purra_only:
        workloads = [workload.without_peers() for workload in workloads]
    peers = sorted({cell.peer for it in workloads for cell in it.cells if cell.peer})
    # All at the start, so that a failed install costs no measurements.
    for name in peers + (["matplotlib"] if given.chart else []):
        try:
            python_with(name)
        except subprocess.CalledProcessError:
            sys.exit(f"Could not install {name}.")

    # pip has compiled the peers, and an editable Purra must not start at a disadvantage.
    for package in "purra", "benchmarks":
        compileall.compile_dir(ROOT / package, quiet=1)

    print(LEGEND + (SMALL if given.small else ""))
    panels, failures = [], []
    for workload in workloads:
        samples, failed = compare(workload, given.rounds, given.small)
        print(report.section(workload, samples), flush=True)
        failures += [f"Failed: {workload.title}: {name}" for name in failed]
        panels.append(report.panel(workload, samples))
    print(report.setting(peers), end="", flush=True)
    if given.chart and (drawn := [panel for panel in panels if panel["bars"]]):
        command = [python_with("matplotlib"), "-m", "benchmarks.chart", given.chart.resolve()]
        subprocess.run(command, input=json.dumps(drawn), text=True, check=True, cwd=ROOT)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
