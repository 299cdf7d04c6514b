"""Retries many Runs, a few at a time, and reports how each comes out."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any

from purra.core.machine import lineage
from purra.core.values.budgets import Budgets
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunSnapshot
from purra.engine import journals
from purra.operations.batches import find_each
from purra.operations.following import Follower
from purra.operations.lookup import find_root, retry_of_undo, undo_target
from purra.operations.selection import Selection, each_run
from purra.operations.sleeps import sleep_reason
from purra.repositories.protocol import RunRepository
from purra.run import Run
from purra.runner import Runner


@dataclass(frozen=True)
class Retried:
    """The retry of `origin`, as it was left. It is `repeated` if it had been made before."""

    origin: str
    snapshot: RunSnapshot[Any]
    sleep_reason: str | None
    repeated: bool
    is_undo: bool


@dataclass(frozen=True)
class NotRetried:
    """The retry of `origin` was refused, or could not be driven."""

    origin: str
    error: PurraError


@dataclass(frozen=True)
class SkippedUndo:
    """An undo that has failed. Nothing is undone unasked, so it is retried only if it is named."""

    run_id: str


Outcome = Retried | NotRetried | SkippedUndo


@dataclass(frozen=True)
class Retrier:
    """Drives each retry until it ends, waits or sleeps, and then calls `report`.

    A `max_cost` replaces that of the `budgets`, or with none, that of each origin's own.

    When cancelled, it starts no more, hands back those that it is driving, and reports them too.
    """

    runner: Runner[Any]
    report: Callable[[Outcome], None]
    budgets: Budgets | None
    max_cost: Decimal | None
    concurrency: int

    async def retry_named(self, prefixes: Iterable[str]) -> None:
        """All are looked up first, since a retry's id could make a prefix ambiguous."""
        find = partial(find_root, self.runner.repository, verb="Retry")
        await self._retry_all(await find_each(prefixes, find, self._refuse))

    async def retry_failed(self, since: datetime | None) -> None:
        """Retry the Agent's failed Runs that have no retry, oldest first.

        All are chosen first, so a retry that fails now is left for the next time.
        """
        failed = Selection(statuses=("failed",), agent=self.runner.name)
        run_ids = [
            info.run_id
            async for info in each_run(self.runner.repository, failed)
            if not since or info.updated_at >= since
        ]
        await self._retry_all([it for it in reversed(run_ids) if await self._is_wanted(it, since)])

    def _refuse(self, origin: str, error: PurraError) -> None:
        self.report(NotRetried(origin, error))

    async def _is_wanted(self, run_id: str, since: datetime | None) -> bool:
        try:
            tree = await journals.load(self.runner.repository, run_id)
            # Not `updated_at`, which moves when a write is reconciled after the end.
            if since and not await self._ended_since(run_id, since):
                return False
            if tree.undoing and not await retry_of_undo(self.runner.repository, tree):
                self.report(SkippedUndo(run_id))
            return not (tree.undoing or lineage.has_no_turn(tree))
        except PurraError as error:
            if error.code != "unknown_run":  # which means that it has just been deleted
                self._refuse(run_id, error)
            return False

    async def _ended_since(self, run_id: str, since: datetime) -> bool:
        run = await Run.open(self.runner.repository, run_id)
        return [event.at async for event in run.events(follow=False)][-1] >= since

    async def _retry_all(self, run_ids: list[str]) -> None:
        queue = iter(run_ids)
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(self.concurrency, len(run_ids))):
                    tasks.create_task(self._retry_in_turn(queue))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _retry_in_turn(self, queue: Iterator[str]) -> None:
        # An open Agent wakes the Runs that it has left asleep, however many those are. So each task
        # has an Agent of its own, which it closes after each retry.
        runner = self.runner.replace()
        for origin in queue:
            try:
                await self._retry(runner, origin)
            except PurraError as error:
                self._refuse(origin, error)

    async def _retry(self, runner: Runner[Any], origin: str) -> None:
        repository = runner.repository
        run_id = lineage.retry_id(await journals.load_start(repository, origin))
        repeated = bool(await repository.read(run_id, 0))
        budgets = await retry_budgets(repository, origin, self.budgets, self.max_cost)
        try:
            async with runner:
                async for _ in Follower(await runner.retry(origin, budgets=budgets)).events():
                    pass
            outcome = await self._outcome(origin, run_id, repeated)
        except asyncio.CancelledError:
            with suppress(PurraError):  # it may never have been made
                self.report(await self._outcome(origin, run_id, repeated))
            raise
        self.report(outcome)

    async def _outcome(self, origin: str, run_id: str, repeated: bool) -> Retried:
        run = await Run.open(self.runner.repository, run_id)
        snapshot = await run.snapshot()
        reason = await sleep_reason(run) if snapshot.wake_at else None
        return Retried(origin, snapshot, reason, repeated, await undo_target(run) is not None)


async def retry_budgets(
    repository: RunRepository, origin: str, budgets: Budgets | None, max_cost: Decimal | None
) -> Budgets | None:
    """The budgets for a retry. It keeps the origin's `max_cost` unless it is given another."""
    if max_cost is None and (budgets is None or budgets.max_cost is not None):
        return budgets
    own = (await journals.load(repository, origin)).root.request.budgets
    return replace(budgets or own, max_cost=own.max_cost if max_cost is None else max_cost)
