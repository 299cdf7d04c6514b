"""The figures as Markdown, and as the panels of a chart."""

import os
import platform
import sqlite3
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.environments import pins
from benchmarks.workloads import Target, Workload

# The figures of each round, by the name of the cell.
Samples = dict[str, list[dict[str, float]]]

# The pins worth printing; the rest are what these depend on.
NAMED = "agno==", "aiohttp==", "dbos", "langgraph", "openai", "pydantic-ai", "pydantic_ai"

HEADINGS = {
    "call_ms": "ms a model call",
    "late_over_early": "Late turn over early",
    "file_mb": "File, MB",
    "own_cpu_s": "CPU s, once asyncio is up",
    "deltas_per_s": "Deltas a second",
    "wall_s": "Wall, s",
    "cpu_s": "CPU, s",
    "peak_mib": "Peak, MiB",
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def spread(rounds: list[dict[str, float]], figure: str) -> tuple[float, float, float]:
    values = [figures[figure] for figures in rounds]
    return median(values), min(values), max(values)


def with_spread(rounds: list[dict[str, float]], figure: str) -> str:
    middle, low, high = map(number, spread(rounds, figure))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def verdict(target: Target, samples: Samples) -> list[str]:
    bound = f"at least {target.at_least}" if target.at_least else f"at most {target.at_most}"
    if not samples.keys() >= {*target.over, target.under} - {None}:
        return [target.claim, bound, "", "not measured"]
    ratio = min(spread(samples[name], target.figure)[0] for name in target.over)
    if target.under:
        ratio /= spread(samples[target.under], target.figure)[0]
    met = target.at_least <= ratio <= target.at_most
    return [target.claim, bound, number(ratio), "met" if met else "missed"]


def section(workload: Workload, samples: Samples) -> str:
    figures = list(dict.fromkeys([*workload.figures, "wall_s", "cpu_s", "peak_mib"]))
    rows = [
        [name, f"{rounds[0]['runs']:,}", str(len(rounds))]
        + [with_spread(rounds, figure) for figure in figures]
        for name, rounds in samples.items()
    ]
    measured = table(["System", "Runs", "Rounds", *(HEADINGS[it] for it in figures)], rows)
    verdicts = [verdict(target, samples) for target in workload.targets]
    targets = table(["Ratio", "Target", "Measured", "Result"], verdicts)
    return f"## {workload.title}\n\n{measured}\n{targets}"


def setting(peers: list[str]) -> str:
    _, _, processor = Path("/proc/cpuinfo").read_text().partition("model name")
    processor = processor.partition("\n")[0].strip("\t :") or platform.machine()
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    rows = [
        ["Hardware", f"{len(os.sched_getaffinity(0))} cores of {processor}, {gib:.0f} GiB"],
        ["System", f"{platform.system()} {platform.release()}"],
        ["Python", f"{platform.python_version()}, with SQLite {sqlite3.sqlite_version}"],
        ["Purra", version("purra-ar")],
    ]
    for peer in peers:
        named = [line for line in pins(peer).read_text().splitlines() if line.startswith(NAMED)]
        rows.append([f"peers/{peer}.txt", ", ".join(named).replace("==", " ")])
    return f"## Versions and hardware\n\n{table(['What', 'Version'], rows)}"


def panel(workload: Workload, samples: Samples) -> dict:
    """A cell of another size is left out: its bar would not compare with the rest."""
    figure = workload.figures[0]
    names = [cell.name for cell in workload.cells if cell.name in samples and not cell.suffix]
    bars = [(name, *spread(samples[name], figure)) for name in names]
    bars = [(*bar, number(bar[1])) for bar in sorted(bars, key=lambda bar: bar[1])]
    return {"title": f"{workload.title} ({HEADINGS[figure]})", "bars": bars}
