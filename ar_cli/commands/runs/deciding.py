"""The subcommands of `ar runs` that decide pending items, or steer a Run."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import By, Db, Json, RunId, Yes
from ar_cli.commands.runs.options import (
    AgentName,
    Labels,
    Session,
    ToolName,
    WaitingSince,
    check_ids_or_filter,
    item_filter,
)
from ar_cli.exits import command

if TYPE_CHECKING:
    from ar_cli.actions.decisions import Decisions

Ids = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ID",
        help="A Run's id and a call's id (prefixes work), or the full ids of several Runs. "
        "Leave the call out if only one is pending. Give no ids with a filter.",
    ),
]
CallId = Annotated[
    str | None,
    typer.Argument(help="The call's id or a prefix. Leave it out if only one is pending."),
]
HookTarget = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="The Agent or Workflow, as for `ar run`. It is needed if its hooks or types must "
        "check what you give.",
    ),
]


def _decide(
    action: Callable[["Decisions"], Awaitable[None]],
    db: str,
    target: str | None,
    by: str | None,
    as_json: bool,
) -> None:
    with command() as console:
        from ar_cli.actions.decisions import Decisions
        from ar_cli.actions.stores import run_on_store
        from ar_cli.input.user import login_name
        from purra.operations.loading import load_runner

        runner, by = None if target is None else load_runner(target), by or login_name()
        run_on_store(db, lambda store: action(Decisions(store, runner, by, console, as_json)))


def approve(
    db: Db,
    ids: Ids = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Replace all of the call's arguments.")
    ] = None,
    tool: ToolName = None,
    agent: AgentName = None,
    session: Session = None,
    label: Labels = None,
    since: WaitingSince = None,
    yes: Yes = False,
    target: HookTarget = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Approve pending tool calls, by id or by a filter."""
    filters = tool, agent, session, label, since
    named = check_ids_or_filter(ids, *filters)
    _decide(
        lambda it: it.approve(named, item_filter(*filters), arguments, yes=yes),
        db,
        target,
        by,
        json,
    )


def reject(
    db: Db,
    ids: Ids = None,
    reason: Annotated[str, typer.Option(help="The reason to give the model.")] = "",
    tool: ToolName = None,
    agent: AgentName = None,
    session: Session = None,
    label: Labels = None,
    since: WaitingSince = None,
    yes: Yes = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Reject pending tool calls, by id or by a filter. Their Runs continue."""
    filters = tool, agent, session, label, since
    named = check_ids_or_filter(ids, *filters)
    _decide(lambda it: it.reject(named, item_filter(*filters), reason, yes=yes), db, None, by, json)


def answer(
    run_id: RunId,
    value: Annotated[str, typer.Option(help="The answer.")],
    db: Db,
    call_id: CallId = None,
    target: HookTarget = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Answer a question from a model or a workflow."""
    _decide(lambda it: it.answer(run_id, call_id, value), db, target, by, json)


def resolve(
    run_id: RunId,
    db: Db,
    call_id: CallId = None,
    result: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The result, which the model reads.")
    ] = None,
    error: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Report that the call failed with this error, and had no effect."
        ),
    ] = None,
    target: HookTarget = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Deliver the result of a tool call that waits for an outside system."""
    if (result is None) == (error is None):
        raise typer.BadParameter("give either --result TEXT or --error TEXT.")
    _decide(lambda it: it.resolve(run_id, call_id, result, error), db, target, by, json)


def steer(
    run_id: RunId,
    message: Annotated[
        str, typer.Argument(help="The message. The model reads it at its next call.")
    ],
    db: Db,
    key: Annotated[
        str | None, typer.Option(help="An idempotency key. Repeating it adds no second message.")
    ] = None,
    target: HookTarget = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Add a user's message to a Run that has not ended."""
    _decide(lambda it: it.steer(run_id, message, key), db, target, by, json)


def reconcile(
    run_id: RunId,
    db: Db,
    call_id: CallId = None,
    happened: Annotated[
        str | None, typer.Option(metavar="RESULT", help="The write took effect, with this result.")
    ] = None,
    not_happened: Annotated[
        bool,
        typer.Option(
            "--not-happened", help="The write did not take effect, and never will. Run it again."
        ),
    ] = False,
    target: HookTarget = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Record whether an uncertain write took effect."""
    if (happened is not None) == not_happened:
        raise typer.BadParameter("give either --happened RESULT or --not-happened.")
    _decide(lambda it: it.reconcile(run_id, call_id, happened), db, target, by, json)
