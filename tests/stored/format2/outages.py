"""Ended Runs that met a failing provider, a rate limit, a full quota or their deadline."""

from purra import Budgets, Hooks, ModelError, Quota, Retries, Setup
from purra.models import Fallback
from purra.testing import ScriptedModel
from tests.stored.format2 import cast
from tests.support import agent_of, first, forever

AWAY = ModelError("provider_error", "Overloaded.", retryable=True)


async def write(repository):
    model = Fallback(ScriptedModel([AWAY, AWAY]), ScriptedModel([AWAY, "Done."], model="spare"))
    retries = Retries(max_retries=0, backoff_s=0.01, patience_s=3600)
    async with agent_of(model, name="patient", retries=retries, repository=repository) as agent:
        await (await agent.submit("Go.", run_id="outage")).result()

    async with agent_of([[forever]], name="slow", repository=repository) as agent:
        await (await agent.submit("Go.", run_id="late", budgets=Budgets(None, deadline_s=2))).wait()

    await _rate_limit(repository)
    await _full_quota(repository)


async def _rate_limit(repository):
    faults = [ModelError("rate_limited", "Slow down.", retryable=True, retry_after=3)]
    model = ScriptedModel(lambda request: faults.pop() if faults else "Done.")
    async with agent_of(model, name="limited", repository=repository) as agent:
        await first(told := await agent.submit("Go.", run_id="told to wait"), "model.paused")
        await (await agent.submit("Go.", run_id="held back")).result()
        await told.result()


async def _full_quota(repository):
    hooks = Hooks(setup=lambda ctx: Setup(quotas=[Quota("trial", per="month", requests=1)]))
    async with cast.metered(repository, []) as agent:
        async with agent.replace(hooks=hooks) as on_trial:
            await (await on_trial.submit("book", run_id="over quota")).wait()
        await (await agent.retry("over quota", budgets=Budgets(None, max_cost="1"))).result()
