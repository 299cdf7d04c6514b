"""examples/trip.py books and pays once, whatever happens to its process."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

from examples import local_model as llama
from examples.airline import Airline
from examples.trip import DAY, Trip
from purra import MemoryRepository, Pending, Run, SqliteRepository
from purra.testing import Clock, crash_points
from tests import ROOT
from tests.examples.killed_trip import NOTE, book, scripted

RESERVED, RELEASED = "Reserved 12A to Oslo for Ada", "Released 12A"
CHARGED, SENT = "Charged Ada $99.00", "Sent to Ada: Your seat is 12A. "
BOOKED = "Ada flies to Oslo in seat 12A.", [RESERVED, CHARGED, SENT + NOTE]
NOT_BOOKED = "Nothing was charged, and seat 12A is free again.", [RESERVED, RELEASED]


@pytest.fixture
def airline(tmp_path: Path) -> Airline:
    return Airline(tmp_path / ".demo" / "airline.db")


@pytest.fixture
def trip() -> Trip:
    return Trip("Ada", "Oslo", datetime.now(UTC) + 30 * DAY)


def run_example(folder: Path, base_url: str, answer: str) -> str:
    settings = {
        "PYTHONPATH": str(ROOT),
        "PURRA_MODEL": f"openai:{llama.MODEL}",
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_KEY": "unused",
    }
    command, env = [sys.executable, "-m", "examples.trip"], os.environ | settings
    done = subprocess.run(
        command, input=answer, capture_output=True, text=True, cwd=folder, env=env
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()[-1]


@pytest.mark.timeout(600)
def test_a_real_model_writes_the_note(local_model: str, tmp_path: Path, airline: Airline) -> None:
    assert run_example(tmp_path, local_model, "y") == BOOKED[0]
    reserved, charged, sent = airline.ledger()
    assert (reserved, charged) == (RESERVED, CHARGED)
    assert sent.startswith(SENT)
    assert len(sent.removeprefix(SENT).split()) > 2


@pytest.mark.slow
def test_a_rejected_charge_releases_the_seat(tmp_path: Path, airline: Airline) -> None:
    no_model = "http://127.0.0.1:1/v1"  # it is never called
    assert (run_example(tmp_path, no_model, "n"), airline.ledger()) == NOT_BOOKED


async def test_the_reminder_comes_a_day_before_the_trip(airline: Airline, trip: Trip) -> None:
    with scripted(deps=airline, repository=MemoryRepository()) as booking, Clock(booking) as clock:
        async with booking:
            run = await booking.submit(trip)
            [payment] = (await run.wait()).pending
            assert airline.ledger() == [RESERVED]
            await run.approve(payment.call_id)
            await clock.advance((28.9 * DAY).total_seconds())
            assert airline.ledger() == [RESERVED, CHARGED]
            await clock.advance((0.2 * DAY).total_seconds())
            assert ((await run.result()).output, airline.ledger()) == BOOKED


@pytest.mark.parametrize("approves", [True, False])
async def test_a_crash_at_any_commit_repeats_nothing(
    airline: Airline, trip: Trip, approves: bool
) -> None:
    async def decide(run: Run[Any], item: Pending) -> None:
        await (run.approve if approves else run.reject)(item.call_id)

    with scripted(deps=airline, repository=MemoryRepository()) as booking:
        async for crash in crash_points(booking, trip, decide=decide):
            outcome = crash.snapshot.final_output, airline.ledger()
            assert outcome == (BOOKED if approves else NOT_BOOKED), crash
            airline.path.unlink()
    assert crash.commit > 5


@pytest.mark.slow
async def test_a_kill_at_any_commit_repeats_nothing(tmp_path: Path, trip: Trip) -> None:
    command = "-m", "tests.examples.killed_trip", str(tmp_path), trip.departs.isoformat()
    host = await asyncio.create_subprocess_exec(sys.executable, *command, cwd=ROOT)
    assert await host.wait() == 0
    cut_off_at = set()
    for folder in sorted(tmp_path.iterdir()):
        airline = Airline(folder / "airline.db")
        cut_off_at.add(len(airline.ledger()))
        snapshot = await book(SqliteRepository(folder / "runs.db"), folder, trip.departs)
        assert (snapshot.final_output, airline.ledger()) == BOOKED, folder.name
    assert cut_off_at == {0, 1, 2, 3}
