"""The subcommands of `ar runs`, which inspect, cancel, delete and copy stored Runs."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from ar_cli.exits import Exit
from ar_cli.input.signals import run_loop
from ar_cli.input.user import login_name
from ar_cli.output import tables
from ar_cli.output.console import Console
from ar_cli.output.pending import changed_lines, decision_lines, pending_lines
from purra import PurraError, Run, RunRepository, RunSnapshot
from purra.core.values.errors import invalid
from purra.operations import listing
from purra.operations.amounts import event_json, to_json
from purra.operations.copying import copy_runs
from purra.operations.deciding import filtered_calls
from purra.operations.lookup import (
    find_retry,
    find_run,
    find_undo,
    is_fork,
    is_workflow,
    location_of,
    root_id,
    run_ahead_of,
    undo_target,
)
from purra.operations.sleeps import sleep_reason
from purra.operations.timeline import read_timeline
from purra.operations.times import read_past_time
from purra.operations.usage import Selection, add_up, check_grouping
from purra.repositories import open_repository


def run_on_store(
    console: Console, db: str, as_json: bool, action: Callable[["StoredRuns"], Awaitable[None]]
) -> None:
    """Open the store at `db`, which must exist, and run one subcommand on it."""

    async def act() -> None:
        async with open_repository(db, create=False) as repository:
            await action(StoredRuns(repository, console, as_json))

    run_loop(act())


@dataclass
class StoredRuns:
    """One method for each subcommand. An id may be given as a unique prefix."""

    repository: RunRepository
    console: Console
    as_json: bool

    async def list_runs(
        self, status: Any, agent: str | None, session: str | None, limit: int, after: str | None
    ) -> None:
        if after is not None:
            after = root_id(await find_run(self.repository, after))
        found = await self.repository.list_runs(
            status=status, agent=agent, session=session, limit=limit + 1, after=after
        )
        page = [await listing.complete(self.repository, info) for info in found[:limit]]
        data = [
            asdict(it.info) | {"sleep_reason": it.sleep_reason, "undo_of": it.undo_of}
            for it in page
        ]
        self._print(data, tables.run_table(page) if page else ["No Runs."])
        if len(found) > limit:
            self.console.note("There are more. Pass the last Run's id as --after.")

    async def usage(
        self, by: str, since: str | None, status: Any, agent: str | None, session: str | None
    ) -> None:
        check_grouping("--by", by)
        earliest = None if since is None else read_past_time("--since", since)
        selection = Selection(status=status, agent=agent, session=session, since=earliest)
        unreadable: list[str] = []

        def leave_out(run_id: str, error: PurraError) -> None:
            unreadable.append(run_id)
            self.console.error(error.code, f"Run {run_id} is not counted. {error.message}")

        report = await add_up(self.repository, by, selection, leave_out)
        groups = [{"name": name, **asdict(totals)} for name, totals in report.dearest_first]
        data = {"groups": groups, "total": report.total, "unreadable": unreadable}
        self._print(data, tables.usage_table(by, report) if groups else ["No Runs."])
        if report.total.unknown_cost_runs and not self.as_json:
            self.console.note("UNKNOWN counts the Runs with a call that COST leaves out.")
        if unreadable:
            raise SystemExit(Exit.FAILED)

    async def pending(self) -> None:
        items = await self.repository.pending()
        self._print(items, tables.pending_table(items) if items else ["Nothing is pending."])

    async def show(self, run_id: str, private: bool) -> None:
        run = await find_run(self.repository, run_id)
        snapshot = await run.snapshot()
        entries = await read_timeline(run, last_seq=snapshot.last_seq, private=private)
        data = await _summary(run, snapshot)
        table = tables.timeline(
            snapshot,
            entries,
            sleep_reason=data["sleep_reason"],
            retry=data["retry"],
            is_fork=data["is_fork"],
            queued_behind=data["queued_behind"],
            undo_of=data["undo_of"],
            undo=data["undo"],
            is_workflow=await is_workflow(run),
        )
        lines = [*table, *await self._describe_pending(run, snapshot)]
        if snapshot.blocked and snapshot.blocked.startswith("workflow_changed"):
            lines += "", *changed_lines(root_id(run), location_of(self.repository), "TARGET")
        self._print(data | {"timeline": entries}, lines)

    async def events(self, run_id: str, after: int, private: bool, follow: bool) -> None:
        run = await find_run(self.repository, run_id)
        async with aclosing(run.events(after=after, private=private, follow=follow)) as events:
            async for event in events:
                line = event_json(event) if self.as_json else tables.event_line(event)
                self.console.write_line(line)

    async def cancel(self, run_id: str, by: str | None) -> None:
        run = await find_run(self.repository, run_id)
        await run.cancel(by=by or login_name())
        # Do not wait for a child: only its root's driver can end it, and none may be running.
        snapshot = await (run.wait() if root_id(run) == run.id else run.snapshot())
        how = {
            "canceled": "is canceled",
            "completed": "had already completed",
            "failed": "had already failed",
        }.get(snapshot.status, "will stop as its root goes on, under `ar worker` or `ar resume`")
        lines = [f"Run {run.id} {how}.", *await self._describe_pending(run, snapshot)]
        self._print(await _summary(run, snapshot), lines)

    async def delete(self, run_id: str) -> None:
        run = await find_run(self.repository, run_id)
        if root_id(run) != run.id:
            raise invalid(f"Run {run.id} is a child. Delete its root, {root_id(run)}.")
        await self.repository.delete(run.id)
        self._print({"run_id": run.id, "deleted": True}, [f"Run {run.id} is deleted."])

    async def copy(self, to: str) -> None:
        async with open_repository(to) as target:
            report = await copy_runs(self.repository, target)
        for run_id, error in report.failures.items():
            self.console.error(error.code, f"Run {run_id} was not copied. {error.message}")
        data = {"copied": report.copied, "present": report.present, "failed": list(report.failures)}
        lines = [
            f"Copied {report.copied} Runs; {report.present} were there already.",
            "Use only the new store now: a Run that went on in both would write twice.",
        ]
        self._print(data, lines)
        if report.failures:
            raise SystemExit(Exit.FAILED)

    async def _describe_pending(self, run: Run[Any], snapshot: RunSnapshot[Any]) -> list[str]:
        db, lines = location_of(self.repository), list[str]()
        filtered = await filtered_calls(run) if snapshot.pending else set()
        for item in snapshot.pending:
            target = "TARGET" if item.call_id in filtered else None
            lines += "", *pending_lines(item), *decision_lines(item, db, target)
        return lines

    def _print(self, data: object, lines: Iterable[str]) -> None:
        for line in [to_json(data)] if self.as_json else lines:
            self.console.write_line(line)


async def _summary(run: Run[Any], snapshot: RunSnapshot[Any]) -> dict[str, Any]:
    error = snapshot.error
    return {
        "run_id": snapshot.run_id,
        "status": snapshot.status,
        "error": error and {"code": error.code, "message": error.message},
        "usage": snapshot.usage,
        "pending": snapshot.pending,
        "last_seq": snapshot.last_seq,
        "blocked": snapshot.blocked,
        "wake_at": snapshot.wake_at,
        "sleep_reason": snapshot.wake_at and await sleep_reason(run),
        "origin": snapshot.origin,
        "retry": await find_retry(run),
        "is_fork": bool(snapshot.origin) and await is_fork(run),
        "queued_behind": await run_ahead_of(run) if snapshot.status == "running" else None,
        "labels": snapshot.labels,
        "undo_of": await undo_target(run),
        "undo": await find_undo(run),
    }
