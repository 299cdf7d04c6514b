"""Random histories of submits, retries, forks, undos, cancels, crashes and deletions."""

import json
from contextlib import suppress
from random import Random

import pytest

from purra import Later, PurraError, Run
from purra.core.journal.private_events import ToolResult
from tests.conversations.crashing import crashed
from tests.support import journal
from tests.undo.hotel import Booking, Hotel

# The codes with which a step may be refused, or a Run may fail.
EXPECTED = {
    *("run_active", "run_completed", "outcome_uncertain", "unknown_run", "invalid_argument"),
    *("session_busy", "session_moved_on", "already_retried", "already_forked", "already_undone"),
    *("undo_failed", "undo_overtaken", "authentication_failed"),
}
WORDS = "a", "b", "c", "a+b", "clerk:a,c", "mail:a", "fail", "fail"


class History:
    def __init__(self, seed):
        self.random, self.hotel = Random(seed), Hotel()
        self.agent = self.hotel.agent()
        self.steps, self.seen, self.branches = [], set(), 0

    async def step(self):
        random, hotel = self.random, self.hotel
        infos = await self.agent.repository.list_runs()
        verbs = ["submit", *["retry", "fork", "undo"] * 2, "delete", "cancel", *["finish"] * 3]
        verb = random.choice(verbs) if infos else "submit"
        info = infos and random.choice([infos[0], random.choice(infos)])
        if verb in ("cancel", "finish"):
            info = next((it for it in infos if it.status in ("running", "waiting")), info)
        elif verb == "retry":
            info = next((it for it in infos if it.status in ("failed", "canceled")), info)
        hotel.is_down = random.random() < 0.6
        hotel.faults.clear()
        for action in random.sample(["book", "cancel", "cancel", None], 2):
            fault = random.choice(["refuse", "refuse", "before", "after", Later()])
            hotel.faults[action, random.choice("abc")] = [fault]
        undone = set(hotel.cancellations)
        self.steps.append((verb, info and len(infos) - infos.index(info) - 1))
        try:
            await self._do(verb, info and info.run_id)
        except PurraError as error:
            assert error.code in EXPECTED, self.steps
        await self._check(undone)

    async def _do(self, verb, run_id):
        agent, random = self.agent, self.random
        if verb == "delete":
            await agent.repository.delete(run_id)
        elif verb == "cancel":
            await (run := await Run.open(agent.repository, run_id)).cancel()
            await run.wait()
        elif verb == "finish":
            await self._finish(await agent.resume(run_id))
        else:
            start = self._start(verb, run_id)
            commit = random.randint(1, 6) if random.random() < 0.2 else 1000
            await crashed(agent, commit, random.choice(["before", "after"]), start)

    def _start(self, verb, run_id):
        message = " ".join(self.random.sample(WORDS, self.random.randint(2, 4)))
        if verb == "submit":
            session = self.random.choice([None, "s"])
            return lambda it: it.submit(message, session=session)
        if verb == "fork":
            self.branches += 1
            options = self.random.choice([{}, {"input": message}, {"session": f"{self.branches}"}])
            return lambda it: it.fork(run_id, **options)
        return lambda it: getattr(it, verb)(run_id)

    async def _finish(self, run):
        while (snapshot := await run.wait()).pending:
            await self.hotel.operate(run, snapshot.pending[0])
        assert snapshot.error is None or snapshot.error.code in EXPECTED, self.steps

    async def _check(self, undone_before):
        cancellations = self.hotel.cancellations
        assert len(set(cancellations)) == len(cancellations), self.steps
        assert set(cancellations) <= set(self.hotel.bookings), self.steps
        for info in await self.agent.repository.list_runs():
            if (info.run_id, info.created_at, info.last_seq) not in self.seen:
                self.seen.add((info.run_id, info.created_at, info.last_seq))
                taken = await self._new_results(await Run.open(self.agent.repository, info.run_id))
                assert not taken & undone_before, self.steps

    async def _new_results(self, run):
        """The bookings that a model has been given since the last step."""
        events, found = [it.payload for it in await journal(run)], set()
        for event in (getattr(it, "event", it) for it in events):
            if type(event) is ToolResult and (run.id, event.call_id) not in self.seen:
                self.seen.add((run.id, event.call_id))
                with suppress(ValueError):
                    found.add(Booking(**json.loads(event.content)))
        return set() if type(events[1]).__name__ == "RunUndoing" else found


async def play(seed, steps=25):
    history = History(seed)
    async with history.agent:
        for _ in range(steps):
            await history.step()
    return history


@pytest.mark.parametrize("seed", range(25))
async def test_no_write_is_undone_twice_or_given_to_a_fork_once_undone(seed):
    await play(seed)
