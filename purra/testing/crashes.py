"""The crash kit: it crashes and resumes a Run before and after each of its commits."""

import math
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

from purra.agent import Agent, RunOptions
from purra.core.machine.state import Tree
from purra.core.machine.submission import Input
from purra.core.values.budgets import Budgets
from purra.core.values.checks import check_name, check_type
from purra.core.values.errors import PurraError, invalid
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunSnapshot, Undone
from purra.core.values.typevars import Output
from purra.engine.drivers import Drivers
from purra.process import callbacks
from purra.repositories.protocol import Commit, Lease, NewRun, RunRepository
from purra.run import Run
from purra.runner import Runner
from purra.testing import scripted, skipping
from purra.testing.clock import Clock

if TYPE_CHECKING:
    from purra.workflow import Workflow

T = TypeVar("T")

Decide = Callable[[Run[Any], Pending], object]
# Starts the Run that is to crash, or resumes it if it is stored already.
_Start = Callable[[Any, str], Awaitable[Run[Any]]]

# A `setup` that raises is tried for ever. After this many times in a row, its Run is left blocked.
_MOST_SETUPS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Crash(Generic[Output]):
    """One trial of `crash_points`: a Run that was crashed and then resumed.

    It crashed "before" or "after" its commit number `commit`, or "never" in the last trial.
    `snapshot` is its state at the end of the trial.
    """

    commit: int
    when: Literal["before", "after", "never"]
    run: Run[Output]
    snapshot: RunSnapshot[Output]


async def _approve(run: Run[Any], item: Pending) -> None:
    if item.kind == "approval":
        await run.approve(item.call_id, by="crash kit")


class _KitOptions(TypedDict, total=False):
    decide: Decide
    expire: bool
    budgets: Budgets | None
    start_at: datetime | None


class _Options(_KitOptions, RunOptions, total=False):
    session: str | None


class _WorkflowOptions(_KitOptions, total=False):
    scope: Any
    labels: Mapping[str, str] | None


@overload
def crash_points(
    agent: Agent[Output], input: Input, *, undo: Literal[False] = False, **options: Unpack[_Options]
) -> AsyncGenerator[Crash[Output], None]: ...
@overload
def crash_points(
    agent: Agent[Any], input: Input, *, undo: Literal[True], **options: Unpack[_Options]
) -> AsyncGenerator[Crash[Undone], None]: ...
@overload
def crash_points(
    agent: Agent[Any], input: Input, *, undo: bool, **options: Unpack[_Options]
) -> AsyncGenerator[Crash[Any], None]: ...
@overload
def crash_points(
    agent: "Workflow[T, Output]",
    input: T,
    *,
    undo: Literal[False] = False,
    **options: Unpack[_WorkflowOptions],
) -> AsyncGenerator[Crash[Output], None]: ...
@overload
def crash_points(
    agent: "Workflow[T, Any]", input: T, *, undo: bool, **options: Unpack[_WorkflowOptions]
) -> AsyncGenerator[Crash[Any], None]: ...
async def crash_points(
    agent: Runner[Any],
    input: Any,
    *,
    decide: Decide = _approve,
    expire: bool = False,
    undo: bool = False,
    budgets: Budgets | None = None,
    session: str | None = None,
    start_at: datetime | None = None,
    **options: Unpack[RunOptions],
) -> AsyncGenerator[Crash[Any], None]:
    """Test crash recovery: run the input many times, with a crash at a different point in each.

    Each trial crashes a new Run before or after one of its commits to the store, resumes it, and
    yields a `Crash`. The last trial has no crash. In the body of your loop, check the side effects
    and then reset them. Sleeps, retry delays and `start_at` are skipped.

    - `decide(run, item)` is called for each `Pending` item. The default approves approvals, and
      leaves the others waiting.
    - `expire=True` lets an item that `decide` leaves open time out.
    - `undo=True` lets each Run end normally, and crashes and yields its undo instead.
    - `session` is a prefix: each Run gets a new session whose name begins with it.
    - The other options are those of `submit`.
    """
    check_type("expire", expire, bool, "True or False")
    check_type("undo", undo, bool, "True or False")
    if session is not None:
        check_name("session", session)
        if agent._runtime.spec.is_workflow:
            raise invalid("A workflow's Runs have no session. Leave session out.")
    played: scripted.Played = {}

    async def submit(process: Any, run_id: str) -> Run[Any]:
        run: Run[Any] = await process.submit(
            input,
            run_id=run_id,
            budgets=budgets or agent._budgets_or_default,
            start_at=start_at,
            **({"session": f"{session}-{run_id}"} if session else {}),
            **options,
        )
        return run

    async def play(
        start: _Start, repository: RunRepository, run_id: str
    ) -> tuple[Run[Any], RunSnapshot[Any]]:
        """One process, from its start until it crashes or can do no more."""
        async with agent.replace(repository=repository) as process:
            run = await start(process, run_id)
            await _act_as_host(process._drivers, run, decide, expire)
            return run, await run.snapshot()

    start: _Start = Runner.undo if undo else submit
    whens: tuple[Literal["before", "after"], ...] = "before", "after"
    for commit in count(1):
        for when in whens:
            crashing = _CrashingRepository(agent.repository, commit, when)
            run_id = f"crash-{os.urandom(8).hex()}"
            with scripted.replaying(played, run_id), Clock(agent):
                if undo:
                    await play(submit, agent.repository, run_id)
                try:
                    await play(start, crashing, run_id)
                except PurraError:
                    if not crashing.crashed:
                        raise
                await crashing.expire_leases()
                run, snapshot = await play(start, agent.repository, run_id)
            yield Crash(
                commit=commit,
                when=when if crashing.crashed else "never",
                run=run,
                snapshot=snapshot,
            )
            if not crashing.crashed:
                return


async def _act_as_host(drivers: Drivers, run: Run[Any], decide: Decide, expire: bool) -> None:
    """Each time that the Run comes to rest, decide an item, or else skip to its next due time."""
    while True:
        tree, due_at = await skipping.come_to_rest(drivers, run.id)
        if await _decide_one(run, tree, decide):
            continue
        is_blocked = any(it.setup_failures >= _MOST_SETUPS for it in tree.active.values())
        if due_at == math.inf or is_blocked or (tree.status == "waiting" and not expire):
            return
        skipping.put_ahead(skipping.ahead_s_to_reach(due_at))
        await skipping.wake(drivers, run.id)


async def _decide_one(run: Run[Any], tree: Tree, decide: Decide) -> bool:
    """Call `decide` on the pending items until it changes the Run. Returns whether it did."""
    for item in tree.pending:
        await callbacks.call(decide, run, item)
        if (await run.snapshot()).last_seq != tree.seq:
            return True
    return False


class _CrashingRepository:
    """Wraps a repository to simulate a crash: from the chosen commit on, every call fails."""

    def __init__(self, repository: RunRepository, commit: int, when: str) -> None:
        self._repository, self._commits_left, self._when = repository, commit, when
        self._leases: list[Lease] = []
        self.crashed = False

    def __getattr__(self, name: str) -> Any:
        """An optional method is there only if the repository has it, even after the crash.

        None of them gives a lease. Those that end one leave a token that `release` ignores.
        """
        found = getattr(self._repository, name)
        if not callable(found):
            return found

        def unless_crashed(*arguments: Any, **keywords: Any) -> Any:
            self._check_alive()
            return found(*arguments, **keywords)

        return unless_crashed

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
