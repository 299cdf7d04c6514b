"""One workload of workflow steps on one system, in a process of its own. It prints JSON.

python -m benchmarks.measure_steps MODULE FORM WORKLOAD STEPS FOLDER

`long` kills its own process in the step after the last, and `resume` goes on in the same FOLDER.
"""

import asyncio
import json
import os
import signal
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, Protocol
from unittest.mock import patch

Figures = dict[str, float]

# It loads what is loaded on first use, and takes the write-ahead log to its full size.
WARM_UP_STEPS = 400


@dataclass
class Probe:
    """The body of every step, and the times at which things began."""

    marks: list[float] = field(default_factory=list)
    function_began: float = 0.0
    at_step: dict[int, Callable[[], None]] = field(default_factory=dict)

    def add_one(self, number: int) -> int:
        self.marks.append(time.perf_counter())
        if action := self.at_step.get(number):
            action()
        return number + 1


class System(Protocol):
    async def chain(self, run_id: str, steps: int) -> int:
        """Give each step the result of the one before, from 0. Returns the last."""

    async def fan(self, run_id: str, steps: int) -> list[int]:
        """Take a step for each number below `steps`, side by side."""

    async def resume(self, run_id: str) -> tuple[float, int]:
        """Finish a chain whose process was killed. Returns when that began, and the result."""


class Connections:
    """Stands in for `sqlite3.connect`, to look at the connections that a system opens itself."""

    def __init__(self) -> None:
        self._connect, self._all = sqlite3.connect, list[sqlite3.Connection]()
        self.commits, self._is_counting = 0, False

    def __call__(self, *arguments: Any, **options: Any) -> sqlite3.Connection:
        db: sqlite3.Connection = self._connect(*arguments, **options)
        self._all.append(db)
        if self._is_counting:
            db.set_trace_callback(self._hear)
        return db

    def check_settings(self) -> None:
        settings = set()
        for db in self._all:
            with suppress(sqlite3.ProgrammingError):  # it is closed
                names = "journal_mode", "synchronous"
                settings.add(tuple(db.execute(f"PRAGMA {it}").fetchone()[0] for it in names))
        assert settings == {("wal", 2)}, f"not all are on WAL with synchronous=FULL: {settings}"

    def count_commits(self) -> None:
        """It slows each statement, so nothing is timed afterwards."""
        self._is_counting = True
        for db in self._all:
            with suppress(sqlite3.ProgrammingError):
                db.set_trace_callback(self._hear)

    def _hear(self, statement: str) -> None:
        self.commits += statement.strip() == "BEGIN IMMEDIATE"


async def chain(system: System, steps: int, probe: Probe, connections: Connections) -> Figures:
    began = time.perf_counter()
    result = await system.chain("timed", steps)
    took_s = time.perf_counter() - began
    assert result == len(probe.marks) == steps, (result, len(probe.marks))

    # The median from one step to the next leaves out the start, the end and any lease's renewal.
    counts = list[int]()
    probe.at_step = dict.fromkeys(range(50), lambda: counts.append(connections.commits))
    connections.count_commits()
    assert await system.chain("counted", 50) == 50
    commits = median(later - earlier for earlier, later in pairwise(counts))
    return {"step_ms": 1e3 * took_s / steps, "commits": commits}


async def fan(system: System, steps: int, probe: Probe, connections: Connections) -> Figures:
    await system.fan("warm-up, side by side", min(steps, 20))
    probe.marks.clear()
    began = time.perf_counter()
    results = await system.fan("timed", steps)
    took_s = time.perf_counter() - began
    assert (results, len(probe.marks)) == (list(range(1, steps + 1)), steps)
    return {"fan_ms": 1e3 * took_s}


async def long(system: System, steps: int, probe: Probe, connections: Connections) -> Figures:
    def report_and_die() -> None:
        marks, window = probe.marks, max(1, steps // 50)
        assert len(marks) == steps + 1, len(marks)
        early_s, late_s = marks[10 + window] - marks[10], marks[-1] - marks[-1 - window]
        print(json.dumps({"late_over_early": late_s / early_s}), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    connections.check_settings()
    probe.at_step[steps] = report_and_die
    await system.chain("long", steps + 1)
    raise AssertionError("the process has outlived its kill")


async def resume(system: System, steps: int, probe: Probe, connections: Connections) -> Figures:
    began, result = await system.resume("long")
    assert (result, len(probe.marks)) == (steps + 1, 1), (result, len(probe.marks))
    [reached] = probe.marks
    return {"resume_s": reached - began, "replay_s": reached - probe.function_began}


async def measure(module: str, form: str, workload: str, steps: int, folder: Path) -> Figures:
    probe, connections = Probe(), Connections()
    work = {it.__name__: it for it in (chain, fan, long, resume)}[workload]
    with patch("sqlite3.connect", connections), patch("sqlite3.dbapi2.connect", connections):
        start = import_module(f"benchmarks.systems.{module}").start
        async with start(folder / "runs.db", form, probe) as system:
            if work is not resume:
                await system.chain("warm-up", min(steps, WARM_UP_STEPS))
                probe.marks.clear()
            figures = await work(system, steps, probe, connections)
            connections.check_settings()
    return figures


if __name__ == "__main__":
    module, form, workload, steps, folder = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(module, form, workload, int(steps), Path(folder)))))
