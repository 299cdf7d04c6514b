"""Kills a booking at each commit: `python -m tests.examples.killed_trip FOLDER DEPARTS`.

Each booking has a process of its own, and a folder in FOLDER. The last is not killed.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

from examples import trip
from examples.airline import Airline
from purra import RunSnapshot, SqliteRepository, Workflow
from purra.repositories.protocol import Commit, Lease, NewRun
from purra.testing import Clock, ScriptedModel

NOTE = "See the opera house."


@contextmanager
def scripted(**changes: Any) -> Iterator[Workflow[trip.Trip, str]]:
    """The example's workflow, with a scripted guide."""
    guide = trip.guide.replace(model=ScriptedModel(lambda request: NOTE))
    with patch.object(trip, "guide", guide):
        yield trip.booking.replace(agents=[guide], **changes)


async def book(store: SqliteRepository, folder: Path, departs: datetime) -> RunSnapshot[str]:
    """Start the booking, or go on with it, to its end."""
    with scripted(repository=store, deps=Airline(folder / "airline.db"), lease_s=2) as booking:
        async with store, booking:
            with Clock(booking) as clock:
                run = await booking.submit(trip.Trip("Ada", "Oslo", departs), run_id="trip")
                await clock.advance(0)
                for item in (await run.snapshot()).pending:
                    await run.approve(item.call_id)
                await clock.advance((departs - clock.now()).total_seconds())
                return await run.wait()


class DyingRepository(SqliteRepository):
    """It kills its process at one of the moments just before and just after each commit."""

    def __init__(self, path: Path, moment: int) -> None:
        super().__init__(path)
        self._moments_left = moment

    async def create(self, run: NewRun) -> Lease | None:
        self._pass_moment()
        lease = await super().create(run)
        self._pass_moment()
        return lease

    async def append(self, commit: Commit) -> bool:
        self._pass_moment()
        is_stored = await super().append(commit)
        self._pass_moment()
        return is_stored

    def _pass_moment(self) -> None:
        self._moments_left -= 1
        if self._moments_left == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def book_until(moment: int, folder: Path, departs: datetime) -> None:
    folder.mkdir()
    asyncio.run(book(DyingRepository(folder / "runs.db", moment), folder, departs))


def main(folder: Path, departs: datetime) -> None:
    forking = multiprocessing.get_context("fork")  # so that all is imported only once
    for moment in count(1):
        arguments = moment, folder / f"{moment:03}", departs
        process = forking.Process(target=book_until, args=arguments)
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            sys.exit(process.exitcode)


if __name__ == "__main__":
    main(Path(sys.argv[1]), datetime.fromisoformat(sys.argv[2]))
