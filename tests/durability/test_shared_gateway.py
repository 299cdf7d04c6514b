"""What Runs share about a gateway that is failing, or has told them to wait."""

import asyncio
import time

import pytest

from purra import Retries, RunFailed
from purra.testing import ScriptedModel
from tests.durability.outage import Provider, away, until_listed
from tests.support import agent_of, first, journal, until, working


async def close(model, seconds):
    """Have one Run be told to wait."""
    model.error = away(seconds, "rate_limited")
    with pytest.raises(RunFailed):
        await agent_of(model, retries=0).invoke("go")
    model.error = None


async def test_after_a_retry_after_no_run_calls_until_then_and_they_come_back_gradually(clock):
    times, slow = [], asyncio.Event()

    async def reply(request):
        if model.error:
            return model.error
        times.append(time.time())
        await slow.wait()
        return "done"

    model = ScriptedModel(reply)
    began = time.time()
    await close(model, 50)
    agent = agent_of(model, lease_s=3600)  # another Agent, on the same gateway
    runs = [await agent.submit("go") for _ in range(8)]
    for run in runs:
        await first(run, "model.deferred")
    assert (times, (await runs[0].snapshot()).usage.model_calls) == ([], 0)
    clock.skip(49.9)
    await until(lambda: len(times) == 8)
    slow.set()
    assert began + 50 <= times[0]
    assert began + 50.6 <= times[-1]  # the eighth turn is three doublings later
    assert [(await run.result()).usage.model_calls for run in runs] == [1] * 8


async def test_one_gateway_holds_back_no_other():
    await close(Provider(), 50)
    assert (await agent_of(Provider()).invoke("go")).output == "done"


async def test_a_run_that_cannot_wait_that_long_fails_or_sleeps_without_calling(clock):
    model = Provider()
    await close(model, 1000)
    failed = await (await agent_of(model).submit("go")).wait()
    assert (failed.error.code, failed.usage.model_calls) == ("rate_limited", 0)
    assert "away" not in failed.error.message  # which is another Run's text
    run = await agent_of(model, retries=Retries(patience_s=2000)).submit("go")
    await clock.follow(run)
    assert ((await run.result()).usage.model_calls, len(model.requests)) == (1, 2)


async def test_an_absurd_retry_after_closes_a_gateway_for_an_hour(clock):
    model = Provider()
    await close(model, 1e9)
    clock.skip(3600)
    assert (await agent_of(model).invoke("go")).output == "done"


async def test_a_run_that_is_handed_back_from_the_queue_is_charged_nothing():
    model = Provider()
    await close(model, 50)
    async with agent_of(model) as agent:
        run = await agent.submit("go")
        await first(run, "model.deferred")
    usage = (await (await agent.replace(model=Provider()).resume(run.id)).result()).usage
    assert (usage.model_calls, usage.estimated_input_tokens) == (1, 0)


async def test_losing_the_race_for_a_gateway_that_serves_others_uses_up_no_retry():
    refusals = 5

    async def reply(request):
        nonlocal refusals
        if request.messages[-1].text == "other" or not refusals:
            return "done"
        refusals -= 1
        return away(0.01, "rate_limited")

    model = ScriptedModel(reply)
    retries = Retries(max_retries=1, backoff_s=0.1, max_wait_s=0.1)
    agent = agent_of(model, retries=retries)
    run = await agent.submit("go")
    while not (await run.snapshot()).ended:
        await agent.invoke("other")
    assert (await run.result()).output == "done"
    spared = [it.payload.spared for it in await journal(run) if it.kind == "model.paused"]
    assert spared == [False, True, True, True, True]
    refusals = 5  # with nobody else served, the retries run out
    assert (await (await agent.submit("go")).wait()).error.code == "rate_limited"


async def test_a_worker_does_not_burn_its_queue_on_a_failing_gateway(clock):
    model = Provider(error=away())
    agent = agent_of(model, retries=0, lease_s=0.3)
    runs = [await agent.submit("go", start=False) for _ in range(100)]
    async with working(agent, concurrency=4):
        await until(lambda: len(model.requests) >= 6)
        model.error = None
        snapshots = [await run.wait() for run in runs]
    assert 6 <= sum(it.status == "failed" for it in snapshots) <= 8


async def test_patient_runs_leave_a_failing_gateway_to_one_probe_at_a_time(clock):
    bad, retries = Provider(error=away()), Retries(max_retries=0, backoff_s=100, patience_s=3600)
    agent = agent_of(bad, retries=retries)
    runs = [await agent.submit("go") for _ in range(50)]
    await until_listed(agent.repository, lambda infos: all(it.wake_at for it in infos))
    assert len(bad.requests) < 10
    # A Run with no patience has nothing to gain by staying away.
    bad.error = None
    assert (await agent_of(bad).invoke("go")).output == "done"
    clock.skip(101)
    assert [(await run.result()).output for run in runs] == ["done"] * 50
