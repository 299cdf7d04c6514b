"""The SQL stores keep one copy of a long description of an Agent, for as long as a Run needs it."""

import asyncio

import pytest
from msgspec.structs import replace

from purra import Run
from purra.repositories import open_repository
from purra.testing import ScriptedModel
from purra.testing.repository_suite.steps import new_run
from tests.repositories.traces import stored_bytes
from tests.support import agent_of

pytestmark = pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)

RULES = "Never refund a kumquat. " + "Be brief. " * 150


async def finished(repository, instructions=RULES, **options):
    model = ScriptedModel(lambda _: "Fine.")
    async with agent_of(model, instructions=instructions, repository=repository) as agent:
        run = await agent.submit("Hello", **options)
        await run.result()
    return run.id


async def instructions_of(repository, run_id):
    [request] = await (await Run.open(repository, run_id)).requests()
    return request.messages[0].text


async def copies(repository, location):
    """It is closed first, so that SQLite's WAL holds no earlier version of a page."""
    await repository.aclose()
    return (await stored_bytes(repository, location)).count(b"kumquat")


async def test_runs_share_one_copy(repository, location):
    texts = [RULES, "Other. " * 300, RULES, "Short.", RULES]
    run_ids = [await finished(repository, text) for text in texts]
    assert [await instructions_of(repository, it) for it in run_ids] == texts
    assert await copies(repository, location) == 1


@pytest.mark.parametrize("prunes", [False, True])
async def test_the_copy_goes_with_its_last_run(repository, location, prunes):
    first, last = await finished(repository), await finished(repository)
    await repository.delete(first)
    assert await instructions_of(repository, last) == RULES
    await (repository.prune(older_than_s=0) if prunes else repository.delete(last))
    assert await copies(repository, location) == 0


async def test_a_fork_keeps_it_through_an_erasure(repository):
    model = ScriptedModel(lambda _: "Fine.")
    first, second = [await finished(repository, session="chat") for _ in range(2)]
    async with agent_of(model, instructions=RULES, repository=repository) as agent:
        await (fork := await agent.fork(second)).result()
    await repository.delete(first)
    assert await instructions_of(repository, fork.id) == RULES


@pytest.mark.parametrize(
    "data", [b"\0\xff" * 2000, b"[" * 4000, b'[1,2,[{"agents":"\0%s"}]]' % (b"a" * 2000)], ids=len
)
async def test_the_bytes_of_a_wrapper_come_back_as_they_went_in(repository, data):
    await repository.create(replace(new_run("a"), data=data))
    assert [it.data for it in await repository.read("a", 0)] == [data]


async def test_no_run_loses_it_to_another_process_that_deletes(repository, location):
    async def come_and_go(store):
        for _ in range(15):
            run_id = await finished(store)
            assert await instructions_of(store, run_id) == RULES
            await store.delete(run_id)

    async with open_repository(location) as other:
        await asyncio.gather(come_and_go(repository), come_and_go(other))
    assert await copies(repository, location) == 0
