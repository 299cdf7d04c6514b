"""Runs that release 0.1 left, adopted. `upgrade_trial` wrote the `states` fixtures with it."""

import shutil
from dataclasses import replace
from pathlib import Path

from purra import tool
from purra.repositories import open_repository
from purra.tools import ask_user
from tests.stored import scenes
from tests.stored.adopting import finish_every_state
from tests.stored.states import Ledger
from tests.support import journal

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


async def check_format_1(location):
    ledger = []

    async def pay(order: str, note: str = ""):
        ledger.append(order)
        return "paid"

    def adopting(agent, *tools):
        agent.model.capabilities = replace(agent.model.capabilities, model="new")
        return agent.replace(tools=tools, on_change="adopt")

    wider = tool(policy="write")(pay), tool(policy="confirm", name="refund")(pay)
    async with (
        open_repository(location) as repository,
        adopting(scenes.build(repository, []), ask_user, *wider) as agent,
        adopting(scenes.build_planner(repository, []), agent.as_tool()) as planner,
    ):
        run_ids = "approval", "uncertain", "question", "queued", "interrupted"
        runs = [await agent.resume(it) for it in run_ids]
        for run in [*runs, await planner.resume("child waits"), await agent.retry("canceled")]:
            assert (await scenes.finish(run)).status == "completed", run
            assert "run.reconfigured" in [event.kind for event in await journal(run)]
    assert ledger == ["c", "c", "d"]


async def test_the_runs_of_format_1_are_adopted_on_sqlite(tmp_path):
    await check_format_1(shutil.copy(HERE / "sqlite-1.db", tmp_path))


async def test_the_runs_of_format_1_are_adopted_on_postgres(postgres, postgres_dsn):
    postgres.restore((HERE / "postgres-1.sql").read_text("utf-8"), postgres_dsn)
    await check_format_1(postgres_dsn)
