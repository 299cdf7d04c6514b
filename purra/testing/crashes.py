"""The crash kit: one Run for each instant at which a crash could matter."""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, Literal, Unpack

from purra.agent import Agent, RunOptions
from purra.core.machine.submission import Input
from purra.core.values.budgets import Budgets
from purra.core.values.errors import PurraError
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunSnapshot
from purra.core.values.typevars import Output
from purra.repositories.protocol import Commit, Lease, NewRun, RunRepository
from purra.run import Run
from purra.testing import scripted
from purra.tools import callbacks

Decide = Callable[[Run[Any], Pending], object]


@dataclass(frozen=True, slots=True, kw_only=True)
class Crash(Generic[Output]):
    """A Run that crashed `when` its commit number `commit` was made, and was then resumed."""

    commit: int
    when: Literal["before", "after", "never"]
    run: Run[Output]
    snapshot: RunSnapshot[Output]


async def _approve(run: Run[Any], item: Pending) -> None:
    if item.kind == "approval":
        await run.approve(item.call_id, by="crash kit")


async def crash_points(
    agent: Agent[Output],
    input: Input,
    *,
    decide: Decide = _approve,
    budgets: Budgets | None = None,
    **options: Unpack[RunOptions],
) -> AsyncGenerator[Crash[Output], None]:
    """Crash a new Run before and after each commit in turn, resume it, and yield how it came out.

    Check and reset the outside effects in the body of your loop. The last Run never crashes.
    `decide(run, item)` acts as the host; by default it approves, and leaves the rest waiting.
    """
    played: scripted.Played = {}
    whens: tuple[Literal["before", "after"], ...] = "before", "after"
    for commit in count(1):
        for when in whens:
            doomed = _Doomed(agent.repository, commit, when)
            run_id = f"crash-{os.urandom(8).hex()}"
            with scripted.replaying(played):
                for repository in doomed, agent.repository:
                    try:
                        async with agent.replace(repository=repository) as life:
                            terms = budgets or agent.budgets or Budgets(None)
                            run = await life.submit(input, run_id=run_id, budgets=terms, **options)
                            snapshot = await _see_through(run, decide)
                    except PurraError:
                        if repository is not doomed or not doomed.dead:
                            raise
                    await doomed.lapse()
            yield Crash(
                commit=commit, when=when if doomed.dead else "never", run=run, snapshot=snapshot
            )
            if not doomed.dead:
                return


async def _see_through(run: Run[Output], decide: Decide) -> RunSnapshot[Output]:
    """Decide until the Run has nothing pending, or the host leaves all of it as it is."""
    while True:
        snapshot = await run.wait()
        for item in snapshot.pending:
            await callbacks.call(decide, run, item)
            if (await run.snapshot()).last_seq != snapshot.last_seq:
                break
        else:
            return snapshot


class _Doomed:
    """A repository as one process sees it, which from one commit on can do nothing more."""

    def __init__(self, repository: RunRepository, commit: int, when: str) -> None:
        self._repository, self._commits_left, self._when = repository, commit, when
        self._leases: list[Lease] = []
        self.dead = False

    def __getattr__(self, name: str) -> Any:
        self._check_alive()
        return getattr(self._repository, name)

    async def create(self, run: NewRun) -> Lease | None:
        async def create() -> Lease | None:
            return self._note(await self._repository.create(run))

        lease: Lease | None = await self._commit(create)
        return lease

    async def append(self, commit: Commit) -> bool:
        return bool(await self._commit(lambda: self._repository.append(commit)))

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        self._check_alive()
        return self._note(await self._repository.claim(run_id, lease_s))

    async def lapse(self) -> None:
        """What time does to the leases of the dead."""
        while self._leases:
            await self._repository.release(self._leases.pop())

    async def _commit(self, commit: Callable[[], Awaitable[Any]]) -> Any:
        self._commits_left -= 1
        fatal = self._commits_left == 0
        self.dead |= fatal and self._when == "before"
        self._check_alive()
        result = await commit()
        self.dead |= fatal
        self._check_alive()
        return result

    def _note(self, lease: Lease | None) -> Lease | None:
        if lease:
            self._leases.append(lease)
        return lease

    def _check_alive(self) -> None:
        if self.dead:
            # Not `storage_failed`, which the engine would go on trying for a lease's length.
            raise PurraError("closed", "The crash kit has stopped this process.")
