"""What Runs share about a gateway that is failing, or has told them to wait."""

import asyncio
import gc
import time
import weakref

import pytest

from purra import Retries, RunFailed
from purra.testing import ScriptedModel
from tests.durability.outage import Provider, away, until_listed
from tests.support import agent_of, first, journal, kinds, until, working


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
    free = [it.payload.free for it in await journal(run) if it.kind == "model.paused"]
    assert free == [False, True, True, True, True]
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


async def test_a_worker_leaves_its_queue_alone_while_each_run_would_fail_uncalled(clock):
    model = Provider()
    await close(model, 600)
    agent = agent_of(model, lease_s=0.03)
    run, looks, list_runs = await agent.submit("go", start=False), [], agent.repository.list_runs
    agent.repository.list_runs = lambda **options: looks.append(1) or list_runs(**options)
    async with working(agent):
        await until(lambda: len(looks) > 3)
        assert (await run.snapshot()).last_seq == 2
        clock.skip(600)
        assert (await run.wait()).status == "completed"


async def test_calls_that_have_failed_before_leave_the_probes_to_new_ones():
    def reply(request):
        return "done" if request.messages[-1].text == "good" else away()

    agent = agent_of(reply, retries=Retries(max_retries=0, backoff_s=0, patience_s=3600))
    async with agent:
        for _ in range(3):
            await agent.submit("bad")
        await until(lambda: len(agent.model.requests) == 4)  # which is a probe
        good = await agent.submit("good")
        await good.result()
        assert "run.sleeping" not in await kinds(good)
        # Now that others are being served, their failures are their own.
        served = len(agent.model.requests)
        await until(lambda: len(agent.model.requests) > served + 5)
        runs = [await agent.submit("good") for _ in range(5)]
        assert {(await run.result()).usage.model_calls for run in runs} == {1}
        assert not any(["run.sleeping" in await kinds(run) for run in runs])


async def test_a_gateway_that_is_well_again_is_not_kept_alive(clock):
    model = Provider()
    await close(model, 1)
    gone = weakref.ref(model)
    del model
    clock.skip(10_000_000)
    await agent_of(Provider()).invoke("go")
    gc.collect()
    assert gone() is None
