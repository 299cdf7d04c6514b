import asyncio
import os
import signal
import subprocess
import sys

import pytest

from purra import NotHappened, SqliteRepository, tool
from purra.testing import call
from tests.chaos.processes import ROOT
from tests.chaos.trial import Trial
from tests.support import agent_of, by_turn, journal
from tests.temporal_server import temporal_server  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow

ALSO_TRIED = "graceful stops", "writes that outlasted a stop", "forked workers"


async def test_racing_workers_are_killed_and_nothing_is_repeated_lost_or_stranded(tmp_path):
    figures, faults = await Trial(tmp_path, kills=40).run()
    assert not any(faults.values()), faults
    assert figures["writes in doubt"] > 0
    assert figures["takeovers with work in flight"] > 10
    assert all(figures[name] for name in ALSO_TRIED), figures


@pytest.mark.timeout(300)
@pytest.mark.parametrize("placer", ["work", "temporal"])
async def test_a_fleet_survives_kills_and_a_database_restart(tmp_path, postgres, placer, request):
    temporal = request.getfixturevalue("temporal_server") if placer == "temporal" else None
    figures, faults = await Trial(
        tmp_path, kills=5, runs=30, backlog=20, postgres=postgres, temporal=temporal
    ).run()
    assert not any(faults.values()), faults
    assert min(figures["database restarts"], figures["takeovers with work in flight"]) > 0
    assert all(figures[name] for name in ALSO_TRIED), figures


OWNER = """
import asyncio, os, signal, sys
from purra import SqliteRepository, tool
from purra.testing import call
from tests.support import agent_of

async def pause():
    os.kill(os.getpid(), signal.SIGSTOP)

@tool(policy="write")
async def pay():
    print("the stale owner paid")

async def main(path, moment):
    async with SqliteRepository(path) as repository:
        append = repository.append

        async def append_then_pause(commit):
            committed = await append(commit)
            if b"tool.started" in commit.data:
                await pause()
            return committed

        if moment == "after its claim":
            repository.append = append_then_pause
        reply = [pause, call("pay")] if moment == "before its claim" else call("pay")
        agent = agent_of([reply], pay, repository=repository, lease_s=0.6)
        print((await (await agent.submit("go", run_id="r")).result()).output)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("moment", ["before its claim", "after its claim"])
async def test_an_owner_paused_past_its_lease_commits_nothing_and_writes_nothing(tmp_path, moment):
    path, paid = tmp_path / "runs.db", []

    @tool(policy="write", reconcile=lambda ctx: NotHappened())
    async def pay():
        paid.append("once")

    command = [sys.executable, "-c", OWNER, path, moment]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as owner:
        try:
            await asyncio.to_thread(os.waitid, os.P_PID, owner.pid, os.WSTOPPED)
            async with SqliteRepository(path) as repository:
                agent = agent_of(by_turn(call("pay"), "done"), pay, repository=repository)
                run = await agent.resume("r")
                await run.result()
                ended = await journal(run)
                owner.send_signal(signal.SIGCONT)
                assert (await asyncio.to_thread(owner.communicate))[0] == "done\n"
                assert (await journal(run), paid) == (ended, ["once"])
        finally:
            owner.kill()
