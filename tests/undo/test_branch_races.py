"""An undo against a branch from an earlier turn, which knows the writes that it would take back."""

from tests.undo.hotel import code_of, ended, output


def just_before(monkeypatch, repository, method, kind, action):
    """Do something as the first commit that has this kind of event is on its way to the store."""
    original = getattr(repository, method)

    async def delayed(commit):
        if kind in commit.data:
            monkeypatch.setattr(repository, method, original)
            await action()
        return await original(commit)

    monkeypatch.setattr(repository, method, delayed)


async def test_an_undo_that_a_branch_overtakes_does_nothing(hotel, agent, monkeypatch):
    first, second = [await ended(agent.submit(it, session="s")) for it in ".a"]
    branches = []

    async def branch():
        branches.append(await ended(agent.fork(first.id, input="b a", session="new")))

    just_before(monkeypatch, agent.repository, "create", b"run.undoing", branch)
    undo = await ended(agent.undo(second.id))
    assert (await code_of(undo.result()), hotel.canceled) == ("undo_overtaken", [])
    await hotel.finish(branches[0])
    await output(agent.retry(undo.id))
    assert hotel.canceled == ["a"]


async def test_a_branch_that_is_recorded_after_an_undo_does_nothing(hotel, agent, monkeypatch):
    first, second = [await ended(agent.submit(it, session="s")) for it in ".a"]

    async def undo():
        await output(agent.undo(second.id))

    just_before(monkeypatch, agent.repository, "append", b"run.forked", undo)
    assert await code_of(output(agent.fork(first.id, input="a", session="new"))) == "already_forked"
    await output(agent.fork(first.id, input="a", session="another"))
    assert hotel.booked == ["a", "a"]
