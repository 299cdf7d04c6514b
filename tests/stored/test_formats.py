import shutil
from pathlib import Path

import pytest

from purra import Run, SqliteRepository
from purra.core.events import KINDS
from tests.stored import scenes
from tests.support import journal

HERE = Path(__file__).parent


@pytest.fixture(params=["sqlite-1.db", "sqlite-2.db"])
async def stored(request, tmp_path):
    async with SqliteRepository(shutil.copy(HERE / request.param, tmp_path)) as repository:
        yield repository


async def test_it_opens_whole(stored):
    statuses = {info.run_id: info.status for info in await stored.list_runs()}
    assert statuses == {
        **dict.fromkeys(["completed", "retry", "planned", "long", "mute"], "completed"),
        **dict.fromkeys(["approval", "uncertain", "question", "child waits"], "waiting"),
        **dict.fromkeys(["queued", "interrupted"], "running"),
        "failed": "failed",
        "canceled": "canceled",
    }
    assert [item.kind for item in await stored.pending()] == [
        "approval",
        "uncertain",
        "input",
        "approval",
    ]
    kinds = {event.kind for id in statuses for event in await journal(await Run.open(stored, id))}
    assert kinds | {"child.configured"} == set(KINDS.values())  # that one is always wrapped
    result = await (await Run.open(stored, "completed")).result()
    assert (result.output, result.usage.tool_calls) == ("Done.", 3)
    assert result.messages[2].content == '{"status":"已发货\\u0000"}'


async def test_its_runs_resume_and_its_session_goes_on(stored):
    ledger = []
    async with (
        scenes.build(stored, ledger) as agent,
        scenes.build_planner(stored, ledger) as planner,
    ):
        for info in await stored.list_runs():
            if info.status in ("running", "waiting"):
                snapshot = await scenes.finish(
                    await (agent if info.agent == "agent" else planner).resume(info.run_id)
                )
                assert snapshot.status == "completed", info
        assert ledger == ["c", "c"]
        await (await agent.submit("more", session="s", scope={"tenant": "t"})).result()
        assert agent.model.requests[-1].messages[1].content == "completed"
