from purra import Run, SqliteRepository
from purra.core.journal import workflow_events
from purra.core.journal.events import KINDS
from tests.stored import scenes, workflows
from tests.support import journal


async def test_a_new_fixture_has_each_event_of_a_workflow_and_runs_to_resume(tmp_path):
    async with SqliteRepository(path := tmp_path / "fixture.db") as repository:
        await workflows.write(repository)
    async with SqliteRepository(path) as stored, workflows.build(stored, ledger := []) as workflow:
        infos = await stored.list_runs(agent=workflow.name)
        journals = [await journal(await Run.open(stored, it.run_id)) for it in infos]
        wanted = {kind for it, kind in KINDS.items() if it.__module__ == workflow_events.__name__}
        assert wanted <= {event.kind for events in journals for event in events}

        unended = {it.run_id: it.status for it in infos if it.status in ("running", "waiting")}
        assert unended == {"workflow slow": "running", "workflow approval": "waiting"}
        for run_id in unended:
            assert (await scenes.finish(await workflow.resume(run_id))).status == "completed"
        assert ledger == [7, 11]
