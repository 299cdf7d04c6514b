"""`Clock`: lets a test move time on, so that a day's wait takes none."""

import asyncio
import math
import sys
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from purra.core.values.checks import check_type, check_wait
from purra.core.values.errors import invalid
from purra.core.values.snapshot import ENDED
from purra.engine.drivers import Drivers
from purra.process import clock
from purra.runner import Runner
from purra.testing import skipping


class _Resting(NamedTuple):
    drivers: Drivers
    run_id: str
    due_at: float
    seq: int
    is_waiting: bool

    def still_rests(self, seq: int) -> bool:
        """One that is `running` and never due may be queued, and get its turn with no commit."""
        is_stable = self.is_waiting or self.due_at < math.inf
        return is_stable and seq == self.seq and self.due_at > clock.now()


class Clock:
    """A fake clock for tests, which skips the waits of these Agents' or Workflows' Runs.

    Use it as `with Clock(agent) as clock:`. It moves sleeps, schedules, retry delays and expiries
    for the whole process, until the block ends. Leases, deadlines, a tool's `timeout_s` and the
    `time` module keep real time.
    """

    def __init__(self, agent: Runner[Any], /, *others: Runner[Any]) -> None:
        self._agents = agent, *others
        for it in self._agents:
            check_type("The argument of Clock", it, Runner, "an Agent or a Workflow")
        self._ahead_s_before: list[float] = []

    def __enter__(self) -> Self:
        self._ahead_s_before.append(clock.ahead_s)
        return self

    def __exit__(self, *exc_info: object) -> None:
        clock.ahead_s = self._ahead_s_before.pop()

    def now(self) -> datetime:
        """Return the time as Runs see it. Compute a `start_at` from this."""
        return datetime.fromtimestamp(clock.now(), UTC)

    async def advance(self, seconds: float) -> None:
        """Move the clock forward, and return once everything that came due has happened.

        The clock stands still while any Run is working, and due Runs are executed as a worker would
        execute them. So `advance(0)` waits until each Run has ended, is waiting or is asleep.
        """
        check_wait("seconds", seconds, zero=True)
        if not self._ahead_s_before:
            raise invalid("A Clock moves only inside its block: `with Clock(agent) as clock:`.")
        goal_s = clock.ahead_s + seconds
        resting: list[_Resting] = []
        while resting := await self._come_to_rest(resting):
            first_s = skipping.ahead_s_to_reach(min(it.due_at for it in resting))
            if first_s > goal_s:
                break
            skipping.put_ahead(first_s)
            await _wake([it for it in resting if it.due_at <= clock.now()])
        skipping.put_ahead(goal_s)
        if seconds:  # the others are due sooner than their stores and alarms think
            await _wake(resting)
            await self._come_to_rest(resting)

    async def _come_to_rest(self, resting: list[_Resting]) -> list[_Resting]:
        """Wait until no Run moves. One may start another, or pass a session on to it.

        `resting` is what was last found. Without it, each due time would read every Run's journal.
        """
        await asyncio.sleep(0)  # an `invoke` in a new task has yet to begin
        before = await self._unended()
        while True:
            known, resting = {(it.drivers, it.run_id): it for it in resting}, []
            for (drivers, run_id), seq in before.items():
                if run_id is None:
                    await asyncio.sleep(0.001)
                elif (last := known.get((drivers, run_id))) and last.still_rests(seq):
                    resting.append(last)
                else:
                    tree, due_at = await skipping.come_to_rest(drivers, run_id)
                    is_waiting = tree.status == "waiting"
                    resting.append(_Resting(drivers, run_id, due_at, tree.seq, is_waiting))
            after = await self._unended()
            if after == before and len(resting) == len(after):
                return resting
            before = after

    async def _unended(self) -> dict[tuple[Drivers, str | None], int]:
        """The last `seq` of each Run. The id is None for an `invoke` that has not yet made one."""
        found: dict[tuple[Drivers, str | None], int] = {}
        for agent in self._agents:
            for drivers in agent._drivers, *agent._unstored_drivers:
                infos = await drivers.repository.list_runs(agent=agent.name, limit=sys.maxsize)
                if not infos and drivers is not agent._drivers:
                    found[drivers, None] = 0
                found |= {
                    (drivers, it.run_id): it.last_seq for it in infos if it.status not in ENDED
                }
        return found


async def _wake(resting: list[_Resting]) -> None:
    for it in resting:
        await skipping.wake(it.drivers, it.run_id)
