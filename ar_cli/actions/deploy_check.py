"""`ar runs check`: lists the unfinished Runs that an Agent or a Workflow could not continue."""

from typing import Any

from ar_cli.actions.stores import require_store
from ar_cli.exits import Exit
from ar_cli.input.signals import run_loop
from ar_cli.output import tables
from ar_cli.output.console import Console
from purra.operations.loading import as_workflow, kind_of, load_runner, open_to_read
from purra.runner import Runner


def check_runs(console: Console, target: str, *, db: str | None, as_json: bool) -> Exit:
    runner = load_runner(target)
    require_store(runner, db)
    return run_loop(_check(console, runner, db, as_json))


async def _check(console: Console, runner: Runner[Any], db: str | None, as_json: bool) -> Exit:
    async with open_to_read(runner, db) as reader:
        stranded = await reader.stranded()
        has_runs = bool(await reader.repository.list_runs(agent=runner.name, limit=1))
    if as_json:
        console.write_json(stranded)
    else:
        console.write_lines(
            tables.stranded_table(stranded) if stranded else ["No Run would be stranded."]
        )
    if not has_runs:  # the check passes, but may have looked in the wrong place
        kind = kind_of(runner)
        one = "a Workflow" if as_workflow(runner) else "an Agent"
        console.note(
            f"warning: this store has no Run of {one} named {runner.name!r}. "
            f"If the {kind} was renamed, it cannot drive the Runs of its old name."
        )
    return Exit.FAILED if stranded else Exit.OK
