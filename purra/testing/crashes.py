"""The crash kit: it crashes and resumes a Run before and after each of its commits."""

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
from purra.process import callbacks
from purra.repositories.protocol import Commit, Lease, NewRun, RunRepository
from purra.run import Run
from purra.testing import scripted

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
            crashing = _CrashingRepository(agent.repository, commit, when)
            run_id = f"crash-{os.urandom(8).hex()}"
            with scripted.replaying(played):
                for repository in crashing, agent.repository:
                    try:
                        async with agent.replace(repository=repository) as process:
                            run_budgets = budgets or agent.budgets or Budgets(None)
                            run = await process.submit(
                                input, run_id=run_id, budgets=run_budgets, **options
                            )
                            snapshot = await _decide_pending(run, decide)
                    except PurraError:
                        if repository is not crashing or not crashing.crashed:
                            raise
                    await crashing.expire_leases()
            yield Crash(
                commit=commit,
                when=when if crashing.crashed else "never",
                run=run,
                snapshot=snapshot,
            )
            if not crashing.crashed:
                return


async def _decide_pending(run: Run[Output], decide: Decide) -> RunSnapshot[Output]:
    """Call `decide` on pending items until there are none, or it leaves them all undecided."""
    while True:
        snapshot = await run.wait()
        for item in snapshot.pending:
            await callbacks.call(decide, run, item)
            if (await run.snapshot()).last_seq != snapshot.last_seq:
                break
        else:
            return snapshot


class _CrashingRepository:
    """Wraps a repository to simulate a crash: from the chosen commit on, every call fails."""

    def __init__(self, repository: RunRepository, commit: int, when: str) -> None:
        self._repository, self._commits_left, self._when = repository, commit, when
        self._leases: list[Lease] = []
        self.crashed = False

    def __getattr__(self, name: str) -> Any:
        self._check_alive()
        return getattr(self._repository, name)

    async def create(self, run: NewRun) -> Lease | None:
        async def create() -> Lease | None:
            return self._track(await self._repository.create(run))

        lease: Lease | None = await self._commit(create)
        return lease

    async def append(self, commit: Commit) -> bool:
        return bool(await self._commit(lambda: self._repository.append(commit)))

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        self._check_alive()
        return self._track(await self._repository.claim(run_id, lease_s))

    async def expire_leases(self) -> None:
        """Release the crashed process's leases, as if they had expired."""
        while self._leases:
            await self._repository.release(self._leases.pop())

    async def _commit(self, commit: Callable[[], Awaitable[Any]]) -> Any:
        self._commits_left -= 1
        fatal = self._commits_left == 0
        self.crashed |= fatal and self._when == "before"
        self._check_alive()
        result = await commit()
        self.crashed |= fatal
        self._check_alive()
        return result

    def _track(self, lease: Lease | None) -> Lease | None:
        if lease:
            self._leases.append(lease)
        return lease

    def _check_alive(self) -> None:
        if self.crashed:
            # Not `storage_failed`, which the engine would retry for as long as the lease lasts.
            raise PurraError("closed", "The crash kit has stopped this process.")
