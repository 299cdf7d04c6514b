"""`GET /runs/ID/events`."""

import asyncio
from contextlib import aclosing

from httpx_sse import aconnect_sse

from purra import PurraError, Run
from tests.support import agent_of, forever, until
from tests.web.service import frames, refusal, submit, waiting
from tests.web.shop import shop


async def test_a_stream_goes_on_from_any_event(store, serve):
    service = await serve(shop(repository=store))
    run_id = await submit(service.ada, "Hello")
    whole = await frames(service.ada, run_id)
    stored = [event async for event in (await Run.open(store, run_id)).events()]
    assert [(it.id, it.event, it.data) for it in whole] == [
        (str(it.seq), it.kind, it.to_json()) for it in stored
    ]
    for place, frame in enumerate(whole[:-1]):
        rest = await frames(service.ada, run_id, after=frame.id)
        assert [it.data for it in rest] == [it.data for it in whole[place + 1 :]]

    path, last = f"/runs/{run_id}/events", whole[-1].id
    assert (await service.ada.get(path, params={"after": whole[-2].id})).text.count("event:") == 1
    # A browser reconnects with the header, and with the query that it began with.
    for after in last, "999999999999":
        again = await service.ada.get(f"{path}?after=0", headers={"Last-Event-ID": after})
        assert again.status_code == 204
    for wrong in "x", "-1", "1.5", "9" * 30:
        response = await service.ada.get(path, headers={"Last-Event-ID": wrong})
        assert refusal(response) == (400, "invalid_argument")


async def test_a_quiet_stream_is_kept_alive_and_is_not_buffered(serve):
    service = await serve(shop(), keep_alive_s=0.01)
    run_id, _ = await waiting(service.ada)
    async with service.ada.stream("GET", f"/runs/{run_id}/events?after=999") as response:
        assert response.headers["cache-control"] == "no-store"
        assert response.headers["x-accel-buffering"] == "no"
        async with aclosing(response.aiter_lines()) as lines:
            assert (await anext(lines)).startswith(": ping")


async def test_a_client_that_leaves_frees_its_watch_and_stops_nothing(serve):
    go = asyncio.Event()
    service = await serve(agent := agent_of([["It is ", go.wait, "done."]]))
    run_id = await submit(service.ada)
    watch, watching = agent.repository.watch, []

    def counted(run_id, listener):
        unwatch = watch(run_id, listener)
        watching.append(listener)
        return lambda: (unwatch(), watching.remove(listener))

    agent.repository.watch = counted
    async with aconnect_sse(service.ada, "GET", f"/runs/{run_id}/events"):
        await until(lambda: watching)
    await until(lambda: not watching)
    go.set()
    assert (await (await Run.open(agent.repository, run_id)).result()).output == "It is done."


async def test_a_stream_takes_over_the_run_of_a_replica_that_has_left(store, serve):
    first = await serve(leaving := agent_of([["It is ", forever]], repository=store))
    second = await serve(agent_of(["It is done."], repository=store))
    run_id = await submit(first.ada)
    begun = await frames(first.ada, run_id, to="output.delta")
    await leaving.aclose()
    rest = await frames(second.ada, run_id, after=begun[-1].id)
    assert (rest[0].event, rest[-1].event) == ("output.retracted", "run.completed")
    assert refusal(await first.ada.post("/runs", json={"message": "Hi"})) == (503, "closed")


async def test_an_error_in_the_middle_is_the_last_frame(serve):
    async def fail(run_id, after):
        raise PurraError("storage_failed", "db.internal is down.")

    service = await serve(agent := shop())
    run_id, _ = await waiting(service.ada)
    resume = agent.resume

    async def resume_and_then_fail(run_id):
        run, agent.repository.read = await resume(run_id), fail
        return run

    agent.resume = resume_and_then_fail
    [frame] = await frames(service.ada, run_id)
    assert (frame.event, frame.json()["code"]) == ("error", "storage_failed")
    assert "db.internal" not in frame.data
