"""Runs that release 0.1 left in every state. `upgrade_trial` wrote these fixtures with it."""

import shutil
from pathlib import Path

from purra.repositories import open_repository
from tests.stored.adopting import finish_every_state
from tests.stored.states import Ledger

HERE = Path(__file__).parent


async def check(location, fixture, folder):
    ledger = Ledger(shutil.copy(f"{fixture}.ledger", folder))
    async with open_repository(location) as repository:
        await finish_every_state(repository, ledger)


async def test_each_is_adopted_and_pays_once_on_sqlite(tmp_path):
    fixture = HERE / "states-0.1.db"
    await check(shutil.copy(fixture, tmp_path), fixture, tmp_path)


async def test_each_is_adopted_and_pays_once_on_postgres(postgres, postgres_dsn, tmp_path):
    fixture = HERE / "states-0.1.sql"
    postgres.restore(fixture.read_text("utf-8"), postgres_dsn)
    await check(postgres_dsn, fixture, tmp_path)
