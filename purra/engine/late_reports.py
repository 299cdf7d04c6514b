"""Late reports: recording what became of a write, after its driver has stopped.

A driver that is replaced, or cut off from the store, may know that its write returned, never began,
or is still running. Without a report, the next owner would ask a person, or guess.
"""

import asyncio
import logging
from functools import partial
from typing import NamedTuple

from purra.core.journal.private_events import ToolReported
from purra.core.machine import commands
from purra.core.values.errors import PurraError
from purra.engine import commanding, journals
from purra.engine.activities.write_performer import WritePerformer
from purra.engine.outages import RETURN_S, Outages, is_transient
from purra.repositories.protocol import Commit, Lease, RunRepository

_log = logging.getLogger("purra")

_RETRY_S = 0.25


class UnstartedClaim(NamedTuple):
    """A commit that claims a write which has not begun. The commit itself may have failed."""

    commit: Commit
    call_id: str
    attempt: int


class LateReport(NamedTuple):
    """What one driver left behind: the last write that it started, and one that it did not."""

    lease: Lease
    write: WritePerformer | None
    claim: UnstartedClaim | None


class LateReports:
    """Delivers the reports of one Agent's drivers."""

    def __init__(self, repository: RunRepository, outages: Outages) -> None:
        self._repository, self._outages = repository, outages
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._closed = False

    def send(self, report: LateReport) -> None:
        """Deliver it in the background."""
        if not self._closed:
            task = asyncio.create_task(self._deliver_or_log(report), name="purra report")
            self._tasks[task] = None
            task.add_done_callback(self._tasks.pop)

    async def deliver(self, report: LateReport) -> None:
        """Try until the store takes it. A thread that is still running is reported again later."""
        if (write := report.write) and write.thread and write.is_on_a_thread:
            write.thread.ended.add_done_callback(lambda _: self.send(report))
        while True:
            try:
                return await self._record(report)
            except Exception as error:
                if not is_transient(error):
                    raise
            self._outages.note()
            await asyncio.sleep(_RETRY_S)

    async def aclose(self) -> None:
        """Give those that are on their way a moment to arrive, and drop the rest."""
        self._closed = True
        if tasks := list(self._tasks):
            await asyncio.wait(tasks, timeout=RETURN_S)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _deliver_or_log(self, report: LateReport) -> None:
        try:
            await self.deliver(report)
        except Exception as error:
            _log.warning("Could not report a write of Run %s: %s", report.lease.run_id, error)

    async def _record(self, report: LateReport) -> None:
        lease, write, claim = report
        if write and (event := await write.report_to_store()):
            await self._commit(lease, event)
        # If our claim was not committed, that same attempt may now be another owner's.
        if claim and await self._fence_and_check(claim.commit, lease):
            await self._commit(lease, ToolReported(claim.call_id, claim.attempt, "not_begun"))

    async def _commit(self, lease: Lease, event: ToolReported) -> None:
        command = partial(commands.report, event=event)
        try:
            await commanding.commit_command(self._repository, lease.run_id, command)
        except PurraError as error:
            if error.code != "run_too_new":
                raise
            # A report is safe after any events, so it can be added without reading them.
            await commanding.append_unread(self._repository, lease, event)

    async def _fence_and_check(self, commit: Commit, lease: Lease) -> bool:
        """Whether the commit was made. If not, releasing the lease makes sure that it never is."""
        if await journals.was_committed(self._repository, commit):
            return True
        await self._repository.release(lease)
        return await journals.was_committed(self._repository, commit)
