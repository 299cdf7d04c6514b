"""`ar run` and `ar resume`."""

from enum import StrEnum
from typing import Annotated

import typer

from ar_cli.commands.options import AgentDb, ExistingAgentDb, RunId, Target
from ar_cli.exits import command


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


class Planning(StrEnum):
    AUTO = "auto"
    REACTIVE = "reactive"
    PLANNED = "planned"


EventsAsJson = Annotated[bool, typer.Option("--json", help="The same as --output json.")]
Format = Annotated[
    Output, typer.Option(help="Print the answer as text, or each public event as a line of JSON.")
]


def run(
    target: Target,
    message: Annotated[
        str | None,
        typer.Argument(
            help="The message, or - to read it from stdin. Leave it out to chat. For a Workflow, "
            "give its input as JSON, here or on stdin."
        ),
    ] = None,
    db: AgentDb = None,
    output: Format = Output.TEXT,
    json: EventsAsJson = False,
    planning: Annotated[
        Planning,
        typer.Option(
            help="When to plan: if the model asks (auto), never (reactive) or always (planned)."
        ),
    ] = Planning.AUTO,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start or continue this conversation.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Label each Run. Repeatable.")
    ] = None,
) -> None:
    """Send an agent one message, chat with it, or run a workflow.

    The answer streams to stdout. The plan, tool activity and questions go to stderr.

    Exit codes: 0 completed, 1 failed, 2 usage, 4 left waiting, 130 interrupted.
    """
    with command() as console:
        from ar_cli.actions.conversation import run_target

        code = run_target(
            console,
            target,
            message,
            db=db,
            as_json=json or output is Output.JSON,
            planning=planning.value,
            session=session,
            labels=label or [],
        )
        raise SystemExit(code)


def resume(
    target: Target,
    run_id: RunId,
    db: ExistingAgentDb = None,
    output: Format = Output.TEXT,
    json: EventsAsJson = False,
) -> None:
    """Continue a stored Run.

    Output and exit codes are those of `ar run`, but Ctrl-C leaves the Run resumable.
    """
    with command() as console:
        from ar_cli.actions.conversation import resume_run

        as_json = json or output is Output.JSON
        raise SystemExit(resume_run(console, target, run_id, db=db, as_json=as_json))
