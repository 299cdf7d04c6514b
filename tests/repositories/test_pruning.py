"""What our stores add to `PruningConformance`: hidden links, races, kills and older stores."""

import asyncio
import random
import signal

import pytest

from purra import PurraError
from purra.repositories import Summary, pruner
from purra.testing.repository_suite.pruning import DAY_S, store_old, stored_ids
from purra.testing.repository_suite.quotas import reserve, tokens
from purra.testing.repository_suite.steps import COMPLETED, WAITING, decision, new_run, start
from tests.conversations.chat import at_rest, chat_agent, fail, say
from tests.repositories.processes import python
from tests.repositories.traces import stored_bytes
from tests.support import hold_call


def derived_from(origin):
    return b'[1.0,0,[{"kind":"run.continued","origin":"%s","driven_s":{}}]]' % origin.encode()


@pytest.mark.parametrize("kind", ["retry", "fork", "undo"])
async def test_a_run_that_is_not_yet_linked_keeps_its_origin(repository, kind):
    async with chat_agent(repository=repository) as agent:
        origin = await fail(agent, "a", None)
        created, go_on = hold_call(repository, "create", answered=True)
        starting = asyncio.create_task(getattr(agent, kind)(origin.id))
        await created.wait()
        assert await repository.prune(older_than_s=0) == 0
        go_on.set()
        assert (await (await at_rest(starting)).snapshot()).status == "completed"


async def test_a_lineage_is_one_though_a_deletion_has_cut_it(repository):
    async with chat_agent(repository=repository) as agent:
        first = await say(agent, "a", None)
        middle = await at_rest(agent.fork(first.id))
        last = await at_rest(agent.fork(middle.id, input="hold"))
        await repository.delete(middle.id)
        assert await repository.prune(older_than_s=0) == 0
        await last.cancel()
        await last.wait()
        assert await repository.prune(older_than_s=0) == 2


async def test_a_run_that_took_the_id_of_a_deleted_origin_is_not_tied_to_it(repository):
    await store_old(repository, "retry", WAITING, data=derived_from("reused"))
    await store_old(repository, "reused")
    assert await repository.prune(older_than_s=DAY_S) == 1


@pytest.mark.parametrize(
    "kind", [b'"run.continued", "cut short', b'"run.continued"},{"kind":"x"}]]']
)
async def test_an_unreadable_run_is_named_and_keeps_its_origin(repository, caplog, kind):
    for run_id in "origin", "unrelated":
        await store_old(repository, run_id)
    await store_old(repository, "odd", data=b'[1.0,0,[{"origin":"origin","kind":' + kind)
    assert await repository.prune(older_than_s=DAY_S) == 1
    assert await stored_ids(repository) == {"origin", "odd"}
    assert "Run odd and its lineage will not be pruned" in caplog.text


async def test_exactly_the_wholly_expired_units_go(repository, monkeypatch):
    """Against a plain model, in which being kept spreads until nothing changes."""
    monkeypatch.setattr(pruner, "_BATCH_BYTES", 60_000)
    chance, runs, ties = random.Random(1), {}, []
    for run_id in map(str, range(60)):
        session = chance.choice([None, f"s{chance.randrange(15)}"])
        origin = chance.choice([*runs]) if runs and chance.random() < 0.3 else None
        days, data = chance.choices([2, 0], [9, 1])[0], derived_from(origin) if origin else b"first"
        await store_old(repository, run_id, days=days, session=session, data=data)
        runs[run_id] = days
        ties += [{run_id, it} for it in (session, origin) if it]
    kept = {run_id for run_id, days in runs.items() if not days}
    while more := [it for it in ties if it & kept and not it <= kept]:
        kept = kept.union(*more)
    counts = [await repository.prune(older_than_s=DAY_S, dry_run=it) for it in (True, False)]
    assert await stored_ids(repository) == kept & runs.keys() != set()
    assert counts == [len(runs.keys() - kept)] * 2 != [0, 0]


async def test_what_changes_after_it_was_chosen_is_kept(repository, monkeypatch):
    async def choose_and_change(*arguments):
        chosen = await next_batch(*arguments)
        if "late" not in await stored_ids(repository):
            await start(repository, new_run("late", session="chat"))
            await repository.append(decision(2, COMPLETED, run_id="retry"))
        return chosen

    next_batch = pruner._next_batch
    monkeypatch.setattr(pruner, "_next_batch", choose_and_change)
    for run_id, session in ("turn", "chat"), ("origin", None), ("alone", None):
        await store_old(repository, run_id, session=session)
    await store_old(repository, "retry", data=derived_from("origin"))
    assert await repository.prune(older_than_s=DAY_S) == 1
    assert await stored_ids(repository) == {"turn", "late", "origin", "retry"}


async def test_it_goes_past_a_page_of_kept_runs_and_leaves_no_row(repository, location):
    async def add(n):
        fields = {"session": f"gone {n}", "key": "gone", "labels": {"gone": "gone"}}
        await store_old(repository, f"gone {n}", Summary("completed", b"", b"gone"), **fields)

    await asyncio.gather(*(start(repository, new_run(str(n))) for n in range(pruner.PAGE_RUNS)))
    await asyncio.gather(*map(add, range(300)))
    counts = []
    assert await repository.prune(older_than_s=DAY_S, on_progress=counts.append) == 300
    assert len(counts) > 1
    assert b"gone" not in await stored_bytes(repository, location)


@pytest.mark.usefixtures("no_counts")
async def test_an_open_reservation_is_settled(repository):
    await store_old(repository, "run")
    await repository.change_quotas([reserve(1, 3)])
    assert await repository.prune(older_than_s=DAY_S) == 1
    assert await tokens(repository) == (3, 0)


@pytest.mark.parametrize(
    "bad", [{"labels": {"a": 1}}, {"dry_run": "no"}, {"on_progress": 1}, {"older_than_s": 10**400}]
)
@pytest.mark.parametrize("location", ["memory"], indirect=True)
async def test_a_bad_argument_is_refused(repository, bad):
    with pytest.raises(PurraError) as raised:
        await repository.prune(**{"older_than_s": 0} | bad)
    assert raised.value.code == "invalid_argument"


_KILLED = """
    import os, signal, sqlite3
    import asyncpg
    from purra.repositories import open_repository

    def die_before(statement):
        seen.append(statement)
        if statement == "COMMIT" and any("DELETE FROM" in it for it in seen[-200:]):
            seen.clear()
            commits.append(statement)
            if len(commits) == 2:
                os.kill(os.getpid(), signal.SIGKILL)

    def connect(*arguments, connect=sqlite3.connect, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(die_before)
        return db

    def traced(method):
        return lambda db, query, *values: die_before(query) or method(db, query, *values)

    async def main():
        await open_repository(path).prune(older_than_s=0)

    seen, commits, sqlite3.connect, db = [], [], connect, asyncpg.Connection
    db.execute, db.fetch = traced(db.execute), traced(db.fetch)
    asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)
async def test_a_kill_leaves_each_unit_whole_or_gone(repository, location):
    async def add(n):
        await store_old(repository, f"{n} a", session=str(n))
        await store_old(repository, f"{n} b", session=str(n))
        await store_old(repository, f"{n} c", session=f"branch {n}", data=derived_from(f"{n} a"))

    await asyncio.gather(*map(add, range(60)))
    async with python(_KILLED, location) as process:
        assert await process.wait() == -signal.SIGKILL, await process.stderr.read()
    left = await stored_ids(repository)
    assert 0 < len(left) < 180
    assert left == {f"{it.split()[0]} {turn}" for it in left for turn in "abc"}
    assert await repository.prune(older_than_s=0) == len(left)
