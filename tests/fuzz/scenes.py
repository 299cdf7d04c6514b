"""Runs with the kinds of event that the fixture of format 1 lacks."""

from purra import Budgets, ModelError, Retries, Run
from purra.models import Fallback
from purra.testing import ScriptedModel
from tests.stored import scenes
from tests.support import first, working


def failing(count, model, retry_after=None):
    """A gateway that fails this many times, and then answers."""
    error = ModelError("rate_limited", "Busy.", retryable=True, retry_after=retry_after)
    return ScriptedModel([*[error] * count, "Done.", "Done."], model=model)


async def write(repository):
    await _outages(repository)
    await _deploys(repository)
    await _retries(repository)


async def _outages(repository):
    agent = scenes.build(repository, [])
    retries = Retries(max_retries=1, backoff_s=0, patience_s=60)
    model = Fallback(failing(3, "first"), failing(2, "second"))
    async with agent.replace(model=model, retries=retries) as patient:
        await scenes.finish(await patient.submit("hi", run_id="sleeps"))
    async with agent.replace(model=failing(1, "limited", retry_after=0.2)) as limited:
        await first(run := await limited.submit("hi", run_id="told to wait"), "model.paused")
        await scenes.finish(await limited.submit("hi", run_id="queues"))
        await scenes.finish(run)


async def _deploys(repository):
    async with scenes.build(repository, []) as old:
        await (await old.submit("approval", run_id="adopted")).wait()
    run = await Run.open(repository, "adopted")
    await run.approve((await run.snapshot()).pending[0].call_id)
    async with old.replace(tools=[]) as new, working(new):
        await first(run, "run.blocked")
    async with new.replace(on_change="adopt", version=1) as adopter:
        await scenes.finish(await adopter.resume(run.id))


async def _retries(repository):
    async with scenes.build(repository, []) as agent, scenes.build_planner(repository, []) as lead:
        for owner, scene in (agent, "approval"), (lead, "planned"):
            run = await owner.submit(scene, run_id=f"retried {scene}", session=scene)
            for budgets in None, Budgets(5000):
                await run.wait()
                await run.cancel()
                run = await owner.retry(run.id, budgets=budgets)
            await scenes.finish(run)
