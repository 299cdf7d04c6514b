"""Undos among retries, forks and deletions."""

import asyncio
from itertools import combinations

import pytest

from ar_cli.output import undo_view
from purra import Later, MemoryRepository, PurraError, Run, Undone
from purra.operations.copying import copy_runs
from purra.operations.undoing import read_state
from tests.conversations.crashing import crashed
from tests.undo.hotel import call_ids, code_of, ended, output


async def test_a_retry_has_its_origins_writes(hotel, agent):
    run = await ended(agent.submit("a fail b"))
    hotel.is_down = False
    retry = await ended(agent.retry(run.id))
    assert await code_of(agent.undo(run.id)) == "already_retried"
    await agent.repository.delete(run.id)
    await output(agent.undo(retry.id))
    assert hotel.canceled == ["b", "a"]


@pytest.mark.parametrize("session", [None, "s"])
async def test_an_undone_run_is_forked_and_not_retried(hotel, either_repository, session):
    async with hotel.agent(repository=either_repository) as agent:
        run = await ended(agent.submit("a mail:a fail b", session=session))
        await output(agent.undo(run.id))
        assert await code_of(agent.retry(run.id)) == "already_undone"
        hotel.is_down = False
        fork = await ended(agent.fork(run.id))
        assert ((await fork.snapshot()).status, hotel.booked) == ("completed", list("aab"))
        assert len((await output(agent.undo(fork.id))).kept) == 1
    assert [it.number for it in hotel.cancellations] == [1, 3, 2]
    assert len({it.idempotency_key for it in hotel.contexts}) == 3


async def test_an_undone_write_frees_its_dedupe_key(hotel):
    async with hotel.agent(hotel.tool(dedupe=lambda room: "one each")) as agent:
        run = await ended(agent.submit("a b"))
        assert len((await output(agent.undo(run.id))).undone) == 1
        await output(agent.fork(run.id, input="c"))
    assert hotel.booked == ["a", "c"]


async def test_an_undo_with_nothing_to_undo_leaves_the_run_free(hotel, agent):
    run = await ended(agent.submit("mail:a fail b", session="s"))
    assert await output(agent.undo(run.id)) == Undone([], await call_ids(run))
    hotel.is_down = False
    retry = await ended(agent.retry(run.id))
    await output(agent.undo(retry.id))
    assert hotel.canceled == ["b"]


async def test_a_fork_still_takes_the_result_of_what_a_failed_undo_left(hotel, agent):
    hotel.faults["cancel", "a"] = ["refuse"]
    run = await ended(agent.submit("a b"))
    failed = await ended(agent.undo(run.id))
    fork = await hotel.finish(await agent.fork(run.id))
    assert hotel.booked == list("abb")
    await output(agent.undo(fork.id))
    assert await output(agent.retry(failed.id)) == Undone((await call_ids(run))[::-1], [])
    assert [it.number for it in hotel.cancellations] == [2, 3, 1]


async def test_undoing_a_fork_undoes_the_writes_that_it_borrowed_and_no_others(hotel, agent):
    run = await ended(agent.submit("clerk:a b"))
    fork = await hotel.finish(await agent.fork(run.id, input="c a"))
    (a, b), [c] = await call_ids(run), await call_ids(fork)
    assert await output(agent.undo(fork.id)) == Undone([c, a], [])
    assert sorted((await output(agent.undo(run.id))).undone) == sorted([a, b])
    assert hotel.canceled == list("cab")


async def test_a_borrowed_write_is_kept_if_its_run_is_gone(hotel, agent):
    run = await ended(agent.submit("a"))
    fork = await ended(agent.fork(run.id))
    await agent.repository.delete(run.id)
    undone = await output(agent.undo(fork.id))
    assert (undone.undone, len(undone.kept), hotel.canceled) == ([], 1, [])


async def test_a_write_borrowed_from_a_later_turn_is_undone_with_that_turn(hotel, agent):
    first, second = [await ended(agent.submit(it, session="s")) for it in "ab"]
    fork = await ended(agent.fork(first.id, input="a b"))
    assert (len((await output(agent.undo(fork.id))).kept), hotel.canceled) == (1, ["a"])
    await output(agent.undo(second.id))
    assert hotel.canceled == ["a", "b"]


async def test_no_run_of_the_lineage_may_be_active_or_in_doubt(hotel, agent):
    hotel.faults["book", "b"] = ["after"]
    run = await ended(agent.submit("a"))
    fork = await agent.fork(run.id, input="b", session="branch")
    await hotel.operate(fork, (await fork.wait()).pending[0])
    [item] = (await fork.wait()).pending
    assert await code_of(agent.undo(run.id)) == "run_active"
    await fork.cancel()
    await fork.wait()
    assert await code_of(agent.undo(run.id)) == "outcome_uncertain"
    await hotel.operate(fork, item)
    hotel.faults["cancel", "a"] = [Later()]
    undo = await ended(agent.undo(run.id))
    for work in agent.fork(run.id), agent.undo(fork.id):
        assert await code_of(work) == "run_active"
    await hotel.finish(undo)
    assert await code_of(agent.retry(fork.id)) == "already_undone"


async def test_a_deleted_undo_is_never_repeated(hotel, agent):
    run = await ended(agent.submit("a fail"))
    await agent.repository.delete((await ended(agent.undo(run.id))).id)
    for work in agent.undo(run.id), agent.retry(run.id):
        assert await code_of(work) == "already_undone"
    [item] = (await (await agent.fork(run.id)).wait()).pending
    assert (item.kind, hotel.canceled) == ("approval", ["a"])


async def test_an_undo_outlives_its_run_but_its_retry_does_not(hotel, agent):
    hotel.faults["cancel", "c"], hotel.faults["cancel", "a"] = [Later()], ["refuse"]
    run = await ended(agent.submit("a b c", run_id="trip"))
    undo = await ended(agent.undo(run.id))
    await agent.repository.delete(run.id)
    await hotel.finish(undo)
    assert (await code_of(agent.retry(undo.id)), hotel.canceled) == ("unknown_run", ["c", "b"])
    await ended(agent.submit("d", run_id="trip"))
    assert await code_of(agent.retry(undo.id)) == "unknown_run"
    await output(agent.undo("trip"))
    assert hotel.canceled == list("cbd")


def subsets(names):
    return [it for size in range(len(names) + 1) for it in combinations(names, size)]


@pytest.mark.parametrize("deleted", subsets(["run", "retry", "fork", "undo"]), ids="-".join)
async def test_no_deletion_repeats_an_undo_or_revives_its_write(hotel, deleted):
    for undone in "retry", "fork":
        for then in "run", "retry", "fork":
            hotel.clear()
            hotel.is_down = True
            async with hotel.agent(hotel.tool()) as agent:
                runs = {"run": await ended(agent.submit("a fail"))}
                hotel.is_down = False
                runs["retry"] = await ended(agent.retry(runs["run"].id))
                runs["fork"] = await ended(agent.fork(runs["retry"].id))
                runs["undo"] = await ended(agent.undo(runs[undone].id))
                for name in deleted:
                    await agent.repository.delete(runs[name].id)
                if then not in deleted:
                    await asyncio.gather(ended(agent.undo(runs[then].id)), return_exceptions=True)
                    await hotel.finish(await agent.fork(runs[then].id))
                    assert (hotel.booked, hotel.canceled) == (["a", "a"], ["a"]), (undone, then)


async def test_a_fork_of_a_deleted_run_still_trusts_a_write_that_has_no_undo(hotel, agent):
    run = await ended(agent.submit("mail:a"))
    fork = await ended(agent.fork(run.id))
    await agent.repository.delete(run.id)
    again = await ended(agent.fork(fork.id))
    assert ((await again.snapshot()).status, await call_ids(again)) == ("completed", [])


async def branch_over_a_later_turn(hotel, agent, message):
    """A branch from a session's first turn, and the second turn, whose write the branch knows."""
    first = await ended(agent.submit(".", session="s"))
    second = await ended(agent.submit("a fail", session="s"))
    return await ended(agent.fork(first.id, input=message, session="branch")), second


async def test_a_fork_learns_of_an_undo_through_a_later_retry(hotel, agent):
    branch, second = await branch_over_a_later_turn(hotel, agent, "a")
    retry = await ended(agent.retry(second.id))
    await output(agent.undo(retry.id))
    await output(agent.fork(branch.id))
    assert hotel.booked == ["a", "a"]


async def test_a_write_is_not_undone_while_a_branch_could_take_its_result(hotel, agent):
    branch, second = await branch_over_a_later_turn(hotel, agent, "b a")
    assert await code_of(agent.undo(second.id)) == "run_active"
    await output(agent.undo((await ended(agent.submit("c", session="s"))).id))
    await hotel.finish(branch)
    await output(agent.undo(second.id))
    assert hotel.canceled == ["c", "a"]


@pytest.mark.parametrize("is_retried", [False, True])
async def test_a_branch_from_a_deleted_turn_still_holds_the_undo_back(
    hotel, either_repository, is_retried
):
    async with hotel.agent(repository=either_repository) as agent:
        branch, second = await branch_over_a_later_turn(hotel, agent, "b a")
        await agent.repository.delete((await branch.snapshot()).origin)
        if is_retried:
            second = await ended(agent.retry(second.id))
        assert await code_of(agent.undo(second.id)) == "run_active"
        await hotel.finish(branch)
        await output(agent.undo(second.id))
    assert hotel.canceled == ["a"]


@pytest.mark.parametrize("faults", [[], [Later()]])
async def test_a_branch_that_an_undo_overtakes_does_nothing(hotel, agent, faults):
    hotel.faults["cancel", "a"] = list(faults)
    first, second = [await ended(agent.submit(it, session="s")) for it in ".a"]
    assert await crashed(agent, 1, "after", lambda it: it.fork(first.id, input="a", session="new"))
    [branch] = await agent.repository.list_runs(session="new")
    await ended(agent.undo(second.id))
    assert await code_of(output(agent.resume(branch.run_id))) == "already_forked"


async def test_a_fork_is_not_retried_once_a_write_that_it_knows_is_undone(hotel, agent):
    branch, second = await branch_over_a_later_turn(hotel, agent, "fail a")
    await output(agent.undo(second.id))
    assert await code_of(agent.retry(branch.id)) == "already_undone"


async def test_an_undo_that_lost_a_race_does_nothing_until_it_is_retried(hotel, agent):
    run = await ended(agent.submit("a"))
    assert await crashed(agent, 1, "after", lambda it: it.undo(run.id))
    await output(agent.fork(run.id))
    undo = await ended(agent.undo(run.id))
    assert ((await undo.snapshot()).error.code, hotel.canceled) == ("undo_overtaken", [])
    await output(agent.retry(undo.id))
    assert hotel.canceled == ["a"]


@pytest.mark.parametrize(
    ("verb", "code"), [("retry", "already_undone"), ("fork", "already_forked")]
)
async def test_a_retry_or_fork_that_lost_to_an_undo_does_nothing(hotel, agent, verb, code):
    run = await ended(agent.submit("a fail b"))
    hotel.is_down = False
    assert await crashed(agent, 1, "after", lambda it: getattr(it, verb)(run.id))
    [loser] = await agent.repository.list_runs(status="running")
    await output(agent.undo(run.id))
    assert (await (await agent.resume(loser.run_id)).wait()).error.code == code
    await asyncio.gather(ended(agent.undo(loser.run_id)), return_exceptions=True)
    assert (hotel.booked, hotel.canceled) == (["a"], ["a"])


async def test_two_undos_of_a_write_meet_at_its_home_when_deletions_split_the_lineage(hotel, agent):
    first = await ended(agent.submit("."))
    home = await ended(agent.fork(first.id, input="a"))
    between = await ended(agent.fork(home.id))
    last = await ended(agent.fork(between.id))
    for run in first, between:
        await agent.repository.delete(run.id)
    assert await crashed(agent, 1, "after", lambda it: it.undo(last.id))
    await output(agent.undo(home.id))
    assert (await code_of(output(agent.undo(last.id))), hotel.canceled) == ("undo_overtaken", ["a"])


async def outcome(starting):
    try:
        snapshot = await (await starting).wait()
    except PurraError as error:
        return error.code
    return snapshot.error.code if snapshot.error else snapshot.status


@pytest.mark.parametrize("rival", ["undo", "undo the fork", "retry", "fork"])
async def test_two_agents_at_once(hotel, repository, rival):
    async with hotel.agent(repository=repository) as one, one.replace() as other:
        for session, order in (None, 1), (None, -1), ("s", 1), ("t", -1):
            hotel.clear()
            hotel.is_down = True
            run = target = await ended(one.submit("a fail", session=session))
            hotel.is_down = False
            if rival == "undo the fork":
                target = await ended(one.fork(run.id))
            both = [outcome(one.undo(run.id)), outcome(getattr(other, rival.split()[0])(target.id))]
            ours, theirs = (await asyncio.gather(*both[::order]))[::order]
            assert "completed" in (ours, theirs)
            assert hotel.canceled == ["a"] * (ours == "completed" or rival.startswith("undo"))
            if rival == "undo":
                assert ours == theirs
            if rival == "retry":
                assert ours != theirs


async def test_a_copy_of_an_undone_lineage_goes_on_where_it_was(hotel, agent, repository):
    hotel.faults["cancel", "b"], hotel.faults["cancel", "a"] = ["refuse"], ["after"]
    run = await ended(agent.submit("a clerk:b c", session="s"))
    failed = await ended(agent.undo(run.id))
    waiting = await ended(agent.retry(failed.id))
    assert (await copy_runs(agent.repository, repository)).failures == {}
    assert await repository.history(waiting.id) == await agent.repository.history(waiting.id)
    async with agent.replace(repository=repository) as moved:
        assert (await moved.undo(run.id)).id == failed.id
        await hotel.finish(await moved.retry(failed.id))
        await output(moved.fork(run.id))
    assert (hotel.canceled, hotel.booked) == (list("cba"), list("abcabc"))
    assert (await copy_runs(repository, back := MemoryRepository())).failures == {}
    assert len((await (await Run.open(back, waiting.id)).result()).output.undone) == 3


@pytest.mark.parametrize("forks_again", [False, True])
async def test_a_fork_that_a_deletion_has_cut_off_still_holds_the_undo_back(
    hotel, agent, forks_again
):
    run = await ended(agent.submit("a"))
    between = await ended(agent.fork(run.id))
    fork = await ended(agent.fork(between.id, input="z a"))
    await agent.repository.delete(between.id)
    if forks_again:
        await output(agent.fork(run.id, input="."))
    assert await code_of(agent.undo(run.id)) == "run_active"
    await hotel.finish(fork)
    await output(agent.undo(run.id))
    assert hotel.canceled == ["a"]


async def test_a_branch_that_links_while_an_undo_is_unlinked_stops_that_undo(hotel, agent):
    first, second = [await ended(agent.submit(it, session="s")) for it in ".a"]
    assert await crashed(agent, 1, "after", lambda it: it.fork(first.id, input="z a", session="b"))
    assert await crashed(agent, 1, "after", lambda it: it.undo(second.id))
    [branch] = await agent.repository.list_runs(session="b")
    assert (await (await agent.resume(branch.run_id)).wait()).status == "waiting"
    assert (await code_of(output(agent.undo(second.id))), hotel.canceled) == ("undo_overtaken", [])


async def test_an_undo_that_comes_while_a_branch_links_stops_that_branch(hotel):
    class Racing(MemoryRepository):
        async def append(self, commit):
            if b"run.forked" in commit.data and not hotel.canceled:
                await output(agent.undo(second.id))
            return await super().append(commit)

    async with hotel.agent(repository=Racing()) as agent:
        first, second = [await ended(agent.submit(it, session="s")) for it in ".a"]
        branch = agent.fork(first.id, input="a", session="b")
        assert (await code_of(output(branch)), hotel.canceled) == ("already_forked", ["a"])


async def test_a_later_run_with_the_first_ones_id_is_no_part_of_the_lineage(hotel, agent):
    await ended(agent.submit("a fail", run_id="nightly"))
    retry = await ended(agent.retry("nightly"))
    await agent.repository.delete("nightly")
    await ended(agent.submit("z fail", run_id="nightly"))
    await output(agent.undo(retry.id))
    hotel.is_down = False
    assert (await output(agent.retry("nightly")), hotel.canceled) == ("Done.", ["a"])


async def test_a_write_of_another_lineage_is_kept_until_its_own_run_is_undone(hotel, agent):
    first, second = [await ended(agent.submit(it, session="s")) for it in ".a"]
    fork, write = await ended(agent.fork(first.id, input="a")), await call_ids(second)
    undo = await ended(agent.undo(fork.id))
    assert (await undo.result()).output == Undone([], write)
    shown = list(undo_view.write_lists(await read_state(agent, fork.id)))
    assert shown[0] == f"Kept, since it belongs to Run {second.id}:"
    await agent.repository.delete(undo.id)
    await output(agent.undo(second.id))
    assert (await output(agent.undo(fork.id)), hotel.canceled) == (Undone(write, []), ["a"])


async def test_an_undo_that_did_nothing_does_not_hide_a_later_retry(hotel, agent):
    run = await ended(agent.submit("fail a"))
    assert await output(agent.undo(run.id)) == Undone([], [])
    hotel.is_down = False
    await output(agent.retry(run.id))
    assert await code_of(agent.undo(run.id)) == "already_retried"


async def test_an_ended_undo_is_returned_again_after_a_deploy(hotel, agent):
    run = await ended(agent.submit("a"))
    undo = await ended(agent.undo(run.id))
    async with hotel.agent(model="new", repository=agent.repository) as deployed:
        again = await deployed.undo(run.id)
        assert (again.id, (await again.result()).usage.cost) == (undo.id, 0)


async def test_an_undo_does_not_hide_that_a_fork_was_deleted(hotel, agent):
    run = await ended(agent.submit("a"))
    await hotel.finish(fork := await agent.fork(run.id, input="b"))
    await agent.repository.delete(fork.id)
    await output(agent.undo(run.id))
    pending = (await (await agent.fork(run.id, input="b")).wait()).pending
    assert ([it.kind for it in pending], hotel.booked) == (["approval"], ["a", "b"])


async def test_a_refused_fork_does_not_keep_a_retried_write_from_being_undone(hotel, agent):
    run = await ended(agent.submit("a fail", session="s"))
    create = agent.repository.create

    async def create_late(new):
        del agent.repository.create
        hotel.is_down = False
        await output(agent.retry(run.id))
        return await create(new)

    agent.repository.create = create_late
    assert (await (await agent.fork(run.id)).wait()).error.code == "session_moved_on"
    fork = await ended(agent.fork(run.id))
    assert (await output(agent.undo(fork.id))).kept == []
    assert (hotel.booked, hotel.canceled) == (["a"], ["a"])


async def test_an_undo_is_not_refused_for_a_run_that_is_deleted_as_it_is_listed(
    hotel, agent, monkeypatch
):
    first, second = [await ended(agent.submit(it, session="s")) for it in (".", "a")]
    await agent.repository.delete(first.id)
    other, list_runs = await agent.submit("b", start=False), agent.repository.list_runs

    async def list_and_delete(**filters):
        page = await list_runs(**filters)
        if page and page[-1].run_id == other.id:
            await other.cancel()
            await other.wait()
            await agent.repository.delete(other.id)
        return page

    monkeypatch.setattr(agent.repository, "list_runs", list_and_delete)
    await output(agent.undo(second.id))
    assert hotel.canceled == ["a"]
    assert other.id not in [it.run_id for it in await list_runs()]
