import shutil
from pathlib import Path

import pytest

from purra import Image, Run
from purra.core.journal.events import KINDS
from purra.repositories import open_repository
from tests.stored import scenes
from tests.support import journal

HERE = Path(__file__).parent
SINCE_FORMAT_2 = {
    "answer.extracted",
    "answer.requested",
    "approval.amended",
    "approval.expired",
    "input.checked",
    "input.checking",
    "message.read",
    "message.received",
    "message.stored",
    "model.admitted",
    "model.deferred",
    "model.paused",
    "quota.refused",
    "run.undoing",
    "run.undone",
    "model.progress",
    "model.resumed",
    "model.switched",
    "output.checked",
    "output.checking",
    "output.refused",
    "pending.notified",
    "pending.notifying",
    "run.admitted",
    "run.blocked",
    "run.continued",
    "run.forked",
    "run.guarded",
    "run.heartbeat",
    "run.inherited",
    "run.linked",
    "run.queued",
    "run.reconfigured",
    "run.recovered",
    "run.retried",
    "run.rewound",
    "run.scheduled",
    "run.sleeping",
    "run.unblocked",
    "run.woken",
    "setup.completed",
    "setup.failed",
    "setup.resumed",
    "setup.started",
    "step.interrupted",
    "tool.deferred",
    "tool.delivered",
    "tool.detached",
    "tool.filtering",
    "tool.reported",
    "tool.resolved",
    "tool.reviewed",
    "tool.reviewing",
    "child.reopened",
    "step.result",
    "workflow.advanced",
    "workflow.paused",
    "workflow.raised",
    "workflow.resumed",
    "workflow.returned",
    "workflow.unloaded",
    "tool.sleeping",
    "tool.woken",
}


@pytest.fixture(params=["sqlite-1.db", "postgres-1.sql"])
def location(request, tmp_path):
    if request.param.startswith("sqlite"):
        return shutil.copy(HERE / request.param, tmp_path)
    postgres = request.getfixturevalue("postgres")
    dsn = postgres.new_database()
    postgres.restore((HERE / request.param).read_text("utf-8"), dsn)
    return dsn


@pytest.fixture
async def stored(location):
    async with open_repository(location, create=False) as repository:
        yield repository


async def test_it_opens_whole(stored):
    statuses = {info.run_id: info.status for info in await stored.list_runs()}
    assert statuses == {
        **dict.fromkeys(["completed", "retry", "planned", "picture", "long", "mute"], "completed"),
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
    kinds.add("child.configured")  # which is always wrapped
    assert kinds == set(KINDS.values()) - SINCE_FORMAT_2
    result = await (await Run.open(stored, "completed")).result()
    assert (result.output, result.usage.tool_calls) == ("Done.", 3)
    assert result.messages[-1].provider_state == {"signature": "c2ln"}
    picture = await (await Run.open(stored, "picture")).result()
    assert picture.messages[0].content == ("\ud83c", Image(b"\x89PNG"))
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
