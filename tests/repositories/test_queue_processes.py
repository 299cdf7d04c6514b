"""Several processes create, join, cancel and end the Runs of a few sessions at once."""

import pytest

from purra.testing.repository_suite.steps import new_run, start
from tests.repositories.processes import race

SESSIONS, PROCESSES, SENDERS, MESSAGES = 3, 3, 6, 8
# Each Run's transcript is the number of Runs that it found in the history. Two that held a session
# at once would find the same number. A parked Run waits for a notice, so a lost one hangs.
SCRIPT = f"""
    import random
    from purra.repositories import Summary, open_repository
    from purra.testing.repository_suite.steps import LONG_S, decision, new_run, owned

    async def take_turn(store, lease):
        notice = asyncio.Event()
        unwatch = store.watch(lease.run_id, lambda *_: notice.set())
        while not await store.join_session(lease, seq=1):
            while not (claimed := await store.claim(lease.run_id, LONG_S)):
                await notice.wait()
                notice.clear()
            lease = claimed
        unwatch()
        found = str(len(await store.history(lease.run_id))).encode()
        assert await store.append(owned(lease, 1, summary=Summary("completed", b"", found)))

    async def send(store, sender):
        chance = random.Random(sender)
        for n in range({MESSAGES}):
            session, entry = str(chance.randrange({SESSIONS})), chance.choice(["queue", "later"])
            doomed = new_run(f"doomed {{sender}} {{n}}", session=session, entry=entry, key=str(n))
            lease = await store.create(new_run(f"{{sender}} {{n}}", session=session, entry=entry))
            if await store.create(doomed):
                assert await store.append(decision(1, Summary("canceled"), run_id=doomed.run_id))
            await take_turn(store, lease)

    async def main():
        async with open_repository(path) as store:
            print(flush=True)
            input()
            await asyncio.gather(*(send(store, f"{{sys.argv[2]}}.{{n}}") for n in range({SENDERS})))

    asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)
async def test_one_run_at_a_time_holds_a_session_and_each_gets_its_turn(repository, location):
    await race(SCRIPT, location, PROCESSES)
    turns = 0
    for session in map(str, range(SESSIONS)):
        await start(repository, new_run(session, session=session))
        found = [int(it) for it in await repository.history(session)]
        assert found == list(range(len(found)))
        turns += len(found)
        canceled = await repository.list_runs(session=session, status="canceled")
        keys = [info.run_id.split()[-1] for info in canceled]
        assert 0 < len(keys) == len(set(keys))
    assert turns == PROCESSES * SENDERS * MESSAGES
