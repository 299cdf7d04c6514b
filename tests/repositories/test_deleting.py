"""A `whole` transcript holds the words of earlier Runs, so it is withheld once one is deleted."""

import asyncio

import pytest

from purra import MemoryRepository, Message, PostgresRepository, SqliteRepository
from purra.operations.copying import copy_runs
from purra.repositories import Summary, open_repository
from purra.testing import ScriptedModel
from purra.testing.repository_suite.steps import new_run, owned, start, store
from tests.support import agent_of


def ended(run_id):
    """A Run with a capital letter has compacted."""
    return Summary("completed", b"", run_id.encode(), whole=run_id.isupper())


async def fill(repository, run_ids, session="chat"):
    for run_id in run_ids:
        await store(repository, new_run(run_id, session=session), ended(run_id))


@pytest.mark.parametrize(
    ("deleted", "history"),
    [
        ("", [b"D", b"e"]),
        ("a", [b"", b"e"]),
        ("c", [b"", b"e"]),
        ("D", [b"B", b"c", b"e"]),
        ("aD", [b"", b"c", b"e"]),
        ("BD", [b"a", b"c", b"e"]),
        ("e", [b"D"]),
        ("x", [b"D", b"e"]),
    ],
)
async def test_only_what_may_hold_the_deleted_words_is_withheld(repository, deleted, history):
    await fill(repository, "x", session="other")
    await fill(repository, "aBcDe")
    await start(repository, new_run("next", session="chat"))
    await asyncio.gather(*map(repository.delete, deleted))
    assert await repository.history("next") == history


async def test_an_active_run_stays_marked_and_a_later_one_is_not(repository):
    await fill(repository, "a")
    lease = await start(repository, new_run("B", session="chat"))
    await repository.delete("a")
    await repository.renew(lease, 60)
    await repository.append(owned(lease, 1, summary=ended("B")))
    await fill(repository, "Cd")
    assert [await repository.history(run_id) for run_id in "Cd"] == [[b""], [b"C"]]


async def test_a_run_that_saw_the_words_as_they_were_deleted_is_marked(postgres_store, caplog):
    async def race(n):
        first, second, third = f"a{n}", f"B{n}", f"c{n}"
        await fill(one, [first], session=str(n))

        async def go_on():
            lease = await start(other, new_run(second, session=str(n)))
            saw = await other.history(second)
            await other.append(owned(lease, 1, summary=ended(second)))
            return saw

        saw, _ = await asyncio.gather(go_on(), one.delete(first))
        await start(one, new_run(third, session=str(n)))
        assert not saw or await one.history(third) == [b""]

    async with open_repository(postgres_store) as one, open_repository(postgres_store) as other:
        for n in range(60):
            await race(n)
    assert not caplog.text  # a deadlock would be retried, with a warning


async def test_a_marked_run_is_not_written_again(postgres, postgres_store):
    query = "SELECT xmin FROM purra.runs WHERE run_id = 'c'"
    async with PostgresRepository(postgres_store) as repository:
        await fill(repository, "abc")
        await repository.delete("a")
        written_by = postgres.sql(query, postgres_store)
        await repository.delete("b")
        assert postgres.sql(query, postgres_store) == written_by


@pytest.mark.parametrize("onward", [False, True], ids=["as target", "as source too"])
async def test_a_copy_does_not_bring_the_words_back(repository, path, onward):
    model = ScriptedModel(lambda request: "Noted.", context_window=2000)
    long = [Message(role, "word " * 650) for role in ("user", "assistant")]
    async with SqliteRepository(path) as source, agent_of(model, repository=source) as agent:
        for run_id, input in ("secret", "4111"), ("compacts", [*long, Message("user", "So?")]):
            await (await agent.submit(input, run_id=run_id, session="chat")).result()
        await source.delete("secret")
        assert (await copy_runs(source, repository)).copied == 1
    if onward:
        await copy_runs(repository, repository := MemoryRepository())
    await agent_of(model, repository=repository).submit(
        "Hi", run_id="next", session="chat", start=False
    )
    assert await repository.history("next") == [b""]
