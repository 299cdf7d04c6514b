"""Opens the store that `--db` names, or an Agent or a Workflow on it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar, cast

from ar_cli.input.signals import run_loop
from purra import MemoryRepository, RunRepository
from purra.core.values.errors import invalid
from purra.operations.loading import kind_of, without_creating
from purra.repositories import open_repository
from purra.runner import Runner

R = TypeVar("R", bound=Runner[Any])


def run_on_store(db: str, action: Callable[[RunRepository], Awaitable[None]]) -> None:
    """Run one subcommand on the store at `db`, which must exist. Only a write migrates it."""

    async def act() -> None:
        async with open_repository(db, create=False) as repository:
            await action(repository)

    run_loop(act())


@asynccontextmanager
async def open_runner(runner: R, db: str | None, *, create: bool) -> AsyncIterator[R]:
    """Open the runner, with the store at `db` in place of its own repository if `db` is given.

    Without `create`, an older store is migrated only by a write, so a mistyped id does no harm.
    """
    repository = None if db is None else open_repository(db, create=create)
    if db is None and not create:
        reopened = without_creating(runner.repository)
        repository = reopened if type(reopened) is type(runner.repository) else None  # no subclass
    async with AsyncExitStack() as stack:
        if repository is not None:
            await stack.enter_async_context(repository)
            runner = cast(R, runner.replace(repository=repository))
        async with runner:
            yield runner


def require_store(runner: Runner[Any], db: str | None) -> None:
    """Raise `invalid_argument` if the runner's Runs would be kept only in memory."""
    if db is None and isinstance(runner.repository, MemoryRepository):
        kind = kind_of(runner)
        raise invalid(f"This {kind} keeps its Runs in memory. Name a store with --db or PURRA_DB.")
