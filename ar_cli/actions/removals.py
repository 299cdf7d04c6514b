"""The subcommands of `ar runs` that cancel, delete and prune."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ar_cli.actions.batches import Batch
from ar_cli.actions.stored_runs import describe_pending
from ar_cli.input.user import login_name
from ar_cli.output import tables
from ar_cli.output.console import Console
from purra import RunRepository
from purra.operations import batches, listing, pruning
from purra.operations.amounts import to_json
from purra.operations.batches import Canceled, Matched
from purra.operations.lookup import find_run, location_of
from purra.operations.run_summary import summarise
from purra.operations.selection import Selection
from purra.operations.wording import count

_OUTCOMES = {
    "canceled": "is canceled",
    "completed": "had already completed",
    "failed": "had already failed",
}
_STOPPING = "will stop when its root continues, under `ar worker` or `ar resume`"
# How often progress is printed where it cannot be redrawn, such as in a log.
_PROGRESS_EVERY_S = 5.0


@dataclass
class Removals:
    """`cancel` and `delete` take the Runs with these ids, or with none, those of the selection."""

    repository: RunRepository
    console: Console
    as_json: bool

    async def cancel(
        self, ids: Sequence[str], selection: Selection, *, yes: bool, by: str | None
    ) -> None:
        repository, batch = self.repository, Batch(self.console, self.as_json, len(ids) == 1)

        async def find(prefix: str) -> str:
            return (await find_run(repository, prefix)).id

        if ids:
            run_ids = await batches.find_each(ids, find, batch.refuse)
        else:
            matched = await batches.match_active(repository, selection)
            await self._confirm(batch, matched, "Cancel {}?", yes)
            run_ids = await batches.still_stored(repository, matched, batch.refuse)
        report = partial(self._report_canceled, batch)
        await batches.cancel_each(repository, run_ids, by or login_name(), report, batch.refuse)
        batch.finish()

    async def _report_canceled(self, batch: Batch, canceled: Canceled) -> None:
        run, snapshot = canceled.run, canceled.snapshot
        summary = await summarise(run, snapshot)
        pending = await describe_pending(run, summary, location_of(self.repository))
        batch.report(
            summary, [f"Run {run.id} {_OUTCOMES.get(snapshot.status, _STOPPING)}.", *pending]
        )
        if canceled.had_ended:
            self.console.note(f"Run {run.id} had already ended, so nothing changed.")

    async def delete(self, ids: Sequence[str], selection: Selection, *, yes: bool) -> None:
        repository, batch = self.repository, Batch(self.console, self.as_json, len(ids) == 1)
        report = partial(_report_deleted, batch)
        if ids:
            await batches.delete_named(repository, ids, report, batch.refuse)
        else:
            matched = await batches.match_runs(repository, selection)
            if yes and not matched.runs:
                await batches.clear_files(repository)
            if session := batches.whole_session(selection):
                await self._delete_session(batch, session, matched, yes)
                return
            await self._confirm(batch, matched, "Delete {} for good?", yes)
            run_ids = await batches.still_stored(repository, matched, batch.refuse)
            await batches.delete_each(repository, run_ids, report, batch.refuse)
        batch.finish()

    async def _delete_session(self, batch: Batch, name: str, matched: Matched, yes: bool) -> None:
        await self._confirm(batch, matched, "Delete the whole session, with its {}, for good?", yes)
        await batches.delete_session(self.repository, name, matched)
        for info in matched.runs:
            _report_deleted(batch, info.run_id)
        batch.finish()

    async def _confirm(self, batch: Batch, matched: Matched, question: str, yes: bool) -> None:
        """The `question` has a place for the number of Runs."""
        if not matched.runs:
            self.console.note("No Run matches.")
            raise SystemExit
        listed = [await listing.complete(self.repository, info) for info in matched.runs]
        question = question.format(count(len(listed), "Run"))
        await batch.confirm(tables.run_table(listed), question, yes=yes)

    async def prune(self, older_than: str, labels: Sequence[str], *, dry_run: bool) -> None:
        progress = _Progress(self.console, "Found" if dry_run else "Pruned")
        number = await pruning.prune(
            self.repository,
            older_than=older_than,
            labels=labels,
            dry_run=dry_run,
            on_progress=progress.show,
        )
        self.console.unpin()
        line = f"{'Would prune' if dry_run else 'Pruned'} {count(number, 'Run')}."
        data = {"pruned": number, "dry_run": dry_run}
        self.console.write_line(to_json(data) if self.as_json else line)


def _report_deleted(batch: Batch, run_id: str) -> None:
    batch.report({"run_id": run_id, "deleted": True}, [f"Run {run_id} is deleted."])


@dataclass
class _Progress:
    """A count that is redrawn on a terminal, and otherwise printed now and then."""

    console: Console
    verb: str
    _next_at: float = 0.0

    def show(self, number: int) -> None:
        if self.console.can_pin or time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + _PROGRESS_EVERY_S
            self.console.pin([f"{self.verb} {count(number, 'Run')} so far."], 0)
