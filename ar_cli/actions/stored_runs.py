"""The subcommands of `ar runs` that only read their store."""

import shlex
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from ar_cli.exits import Exit
from ar_cli.output import tables
from ar_cli.output.console import Console
from ar_cli.output.pending import changed_lines, decision_lines, pending_lines
from ar_cli.output.requests import request_lines
from purra import PurraError, Run, RunRepository
from purra.operations import exports, listing, sent_requests
from purra.operations.amounts import event_json, to_json
from purra.operations.copying import copy_runs
from purra.operations.deciding import filtered_calls
from purra.operations.export_paths import export_path
from purra.operations.lookup import find_root, find_run, is_workflow, location_of, root_id
from purra.operations.pending_items import ItemSelection, pending_page, with_details
from purra.operations.run_summary import RunSummary, summarise
from purra.operations.selection import Selection
from purra.operations.timeline import read_timeline
from purra.operations.usage import add_up, check_grouping
from purra.operations.wording import count
from purra.repositories import open_repository

_PENDING_ON_A_TERMINAL = 100


@dataclass
class StoredRuns:
    """One method for each subcommand. An id may be given as a unique prefix."""

    repository: RunRepository
    console: Console
    as_json: bool

    async def list_runs(self, selection: Selection, limit: int, after: str | None) -> None:
        page, has_more = await listing.list_page(self.repository, selection, limit, after)
        data = [
            asdict(it.info)
            | {"sleep_reason": it.sleep_reason, "undo_of": it.undo_of}
            | {"input": it.input, "unreadable": it.unreadable}
            for it in page
        ]
        self._print(data, tables.run_table(page) if page else ["No Runs."])
        if has_more:
            self.console.note("There are more. Pass the last Run's id as --after.")

    async def usage(self, by: str, selection: Selection) -> None:
        check_grouping("--by", by)
        unreadable: list[str] = []

        def leave_out(run_id: str, error: PurraError) -> None:
            unreadable.append(run_id)
            self.console.error(error.code, f"Run {run_id} is not counted. {error.message}")

        report = await add_up(self.repository, by, selection, leave_out)
        groups = [{"name": name, **asdict(totals)} for name, totals in report.costliest_first]
        data = {"groups": groups, "total": report.total, "unreadable": unreadable}
        self._print(data, tables.usage_table(by, report) if groups else ["No Runs."])
        if report.total.unknown_cost_runs and not self.as_json:
            self.console.note("UNKNOWN counts the Runs with a call that COST leaves out.")
        if unreadable:
            raise SystemExit(Exit.FAILED)

    async def pending(self, selection: ItemSelection, limit: int | None, after: str | None) -> None:
        if limit is None and self.console.is_terminal and not self.as_json:
            limit = _PENDING_ON_A_TERMINAL  # a script that gives no limit expects every item
        items, has_more = await pending_page(self.repository, selection, limit, after)
        if not self.as_json:
            items = [await with_details(self.repository, item) for item in items]
        self._print(items, tables.pending_table(items) if items else ["Nothing is pending."])
        if has_more:
            self.console.note(f"There are more. Add --after {shlex.quote(items[-1].run_id)}")

    async def show(self, run_id: str, private: bool) -> None:
        run = await find_run(self.repository, run_id)
        snapshot = await run.snapshot()
        entries = await read_timeline(run, last_seq=snapshot.last_seq, private=private)
        data = await summarise(run, snapshot)
        table = tables.timeline(snapshot, data, entries, is_workflow=await is_workflow(run))
        db = location_of(self.repository)
        lines = [*table, *await describe_pending(run, data, db)]
        if snapshot.blocked and snapshot.blocked.startswith("workflow_changed"):
            lines += "", *changed_lines(root_id(run), db, "TARGET")
        self._print({**data, "timeline": entries}, lines)

    async def events(self, run_id: str, after: int, private: bool, follow: bool) -> None:
        run = await find_run(self.repository, run_id)
        async with aclosing(run.events(after=after, private=private, follow=follow)) as events:
            async for event in events:
                line = event_json(event) if self.as_json else tables.event_line(event)
                self.console.write_line(line)

    async def requests(self, run_id: str, number: int | None) -> None:
        run = await find_run(self.repository, run_id)
        found = await sent_requests.read_requests(run)
        for child_id, total in found.children.items():
            self.console.note(f"Its child {child_id} has {count(total, 'request')} of its own.")
        chosen = found.numbered(number)
        if self.as_json:
            self._print_array(sent_requests.as_data(*it) for it in chosen)
            return
        for place, sent, parts in sent_requests.abridge(chosen):
            if place != chosen[0][0]:
                self.console.write_line("")
            self.console.write_lines(request_lines(place, sent, parts, is_whole=number is not None))
        if not chosen:
            self.console.write_line(f"Run {run.id} has sent no request of its own.")
        elif number is None:
            self.console.note("To see one request whole, with its tools, add --number N.")

    async def export(self, run_id: str, to: str | None) -> None:
        root = await find_root(self.repository, run_id, verb="Export")
        path = export_path(self.repository, root, to)
        await exports.export(self.repository, root, path)
        self._print({"run_id": root, "path": path}, [f"Run {root} is exported to {path}"])
        self.console.note("The file holds private text, so only you can read it.")

    async def copy(self, db: str, to: str) -> None:
        from ar_cli.actions.memories import has_memories  # which no other command need load

        async with open_repository(to) as target:
            report = await copy_runs(self.repository, target)
        for run_id, error in report.failures.items():
            self.console.error(error.code, f"Run {run_id} was not copied. {error.message}")
        data = {"copied": report.copied, "present": report.present, "failed": list(report.failures)}
        present = count(report.present, "was", "were")
        lines = [
            f"Copied {count(report.copied, 'Run')}; {present} there already.",
            "Use only the new store now: a Run that continued in both would repeat its writes.",
        ]
        self._print(data, lines)
        if await has_memories(db):
            self.console.note("Long-term memory was not copied. Keep the old store for that.")
        if report.failures:
            raise SystemExit(Exit.FAILED)

    def _print(self, data: object, lines: Iterable[str]) -> None:
        self.console.write_lines([to_json(data)] if self.as_json else lines)

    def _print_array(self, items: Iterable[object]) -> None:
        """One item to a line, so that all of them are never in memory at once."""
        line = "["
        for index, item in enumerate(items):
            self.console.write_line(f"{line}," if index else line)
            line = to_json(item)
        self.console.write_line(f"{line}]")


async def describe_pending(run: Run[Any], summary: RunSummary, db: str | None) -> list[str]:
    """Each pending item of the summary, with the commands that decide it."""
    lines: list[str] = []
    filtered = await filtered_calls(run) if summary["pending"] else set()
    for item in summary["pending"]:
        lines += "", *pending_lines(item)
        if why := summary["why_uncertain"].get(item.call_id):
            lines.append(f"  Why: {why}")
        lines += decision_lines(item, db, "TARGET", filtered)
    return lines
