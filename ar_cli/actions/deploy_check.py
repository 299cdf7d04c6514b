"""`ar runs check`: lists the Runs that an Agent's code would strand."""

from typing import Any

from ar_cli.actions.stores import require_store
from ar_cli.exits import Exit
from ar_cli.input.signals import run_loop
from ar_cli.output import tables
from ar_cli.output.console import Console
from purra import Agent
from purra.core.values import jsontext
from purra.operations.loading import load_agent, open_to_read


def check_runs(console: Console, target: str, *, db: str | None, as_json: bool) -> Exit:
    agent = load_agent(target)
    require_store(agent, db)
    return run_loop(_check(console, agent, db, as_json))


async def _check(console: Console, agent: Agent[Any], db: str | None, as_json: bool) -> Exit:
    async with open_to_read(agent, db) as reader:
        stranded = await reader.stranded()
        has_runs = bool(await reader.repository.list_runs(agent=agent.name, limit=1))
    if as_json:
        console.write_line(jsontext.encode(stranded).decode())
    else:
        for line in tables.stranded_table(stranded) if stranded else ["No Run would be stranded."]:
            console.write_line(line)
    if not has_runs:  # the check passes, but may have looked in the wrong place
        console.note(
            f"warning: this store has no Run of an Agent named {agent.name!r}. "
            "If the Agent was renamed, it cannot drive the Runs of its old name."
        )
    return Exit.FAILED if stranded else Exit.OK
