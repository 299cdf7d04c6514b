"""Opens an Agent on the store that `--db` names."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from purra import Agent, MemoryRepository
from purra.core.values.errors import invalid
from purra.operations.loading import without_creating
from purra.repositories import open_repository


@asynccontextmanager
async def open_agent(
    agent: Agent[Any], db: str | None, *, create: bool
) -> AsyncIterator[Agent[Any]]:
    """Open the Agent, with the store at `db` in place of its own repository if `db` is given.

    Without `create`, an older store is migrated only by a write, so a mistyped id does no harm.
    """
    repository = None if db is None else open_repository(db, create=create)
    if db is None and not create:
        reopened = without_creating(agent.repository)
        repository = reopened if type(reopened) is type(agent.repository) else None  # no subclass
    async with AsyncExitStack() as stack:
        if repository is not None:
            agent = agent.replace(repository=await stack.enter_async_context(repository))
        yield await stack.enter_async_context(agent)


def require_store(agent: Agent[Any], db: str | None) -> None:
    """Raise `invalid_argument` if the Agent's Runs would be kept only in memory."""
    if db is None and isinstance(agent.repository, MemoryRepository):
        raise invalid("This Agent keeps its Runs in memory. Name a store with --db or PURRA_DB.")
