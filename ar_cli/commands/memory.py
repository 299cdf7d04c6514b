"""`ar memory` and its subcommands."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import Db, Json, Yes, one_value
from ar_cli.exits import command

if TYPE_CHECKING:
    from ar_cli.actions.memories import Memories

memory = typer.Typer(no_args_is_help=True, help="List, search and erase long-term memories.")

Owner = Annotated[str, typer.Argument(help="The owner of the memories, such as a user's id.")]
# It is a list so that `one_value` can see that it was repeated.
Source = Annotated[
    list[str] | None,
    typer.Option(
        "--source", metavar="SOURCE", help="Only memories from this source, such as a Run."
    ),
]


def _run(
    db: str, owner: str, as_json: bool, action: Callable[["Memories"], Awaitable[None]]
) -> None:
    with command() as console:
        from ar_cli.actions.memories import Memories, run_on_memory

        run_on_memory(db, lambda store: action(Memories(store, owner, console, as_json)))


@memory.command("list")
def list_memories(
    owner: Owner,
    db: Db,
    source: Source = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="Maximum number of memories. [default: 100 on a terminal, or else all]"
        ),
    ] = None,
    json: Json = False,
) -> None:
    """List an owner's memories, latest first."""
    _run(db, owner, json, lambda it: it.list(one_value("--source", source, only_reads=True), limit))


@memory.command()
def search(
    owner: Owner,
    query: Annotated[str, typer.Argument(help="The question or words to search for.")],
    db: Db,
    limit: Annotated[int, typer.Option(min=1, help="Maximum number of memories.")] = 10,
    json: Json = False,
) -> None:
    """Search an owner's memories by their words, best match first."""
    _run(db, owner, json, lambda it: it.search(query, limit))


@memory.command()
def forget(
    owner: Owner,
    db: Db,
    id: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="ID", help="Erase the memory with this full id."),
    ] = None,
    source: Source = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Erase all of the owner's memories.")
    ] = False,
    yes: Yes = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the memories, and erase nothing.")
    ] = False,
    json: Json = False,
) -> None:
    """Permanently erase one memory, the memories from a source, or all of an owner's."""
    if sum(map(bool, (id, source, everything))) != 1:
        raise typer.BadParameter("give one of --id ID, --source SOURCE and --all.")

    def act(memories: "Memories") -> Awaitable[None]:
        if (named := one_value("--id", id)) is not None:
            return memories.forget_one(named, dry_run=dry_run)
        return memories.forget_many(one_value("--source", source), yes=yes, dry_run=dry_run)

    _run(db, owner, json, act)
