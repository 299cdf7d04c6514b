"""Opens an Agent on the store that `--db` names."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from purra import Agent, MemoryRepository
from purra.core.values.errors import invalid
from purra.repositories import open_repository


@asynccontextmanager
async def open_agent(
    agent: Agent[Any], db: str | None, *, create: bool
) -> AsyncIterator[Agent[Any]]:
    """Open the Agent, with the store at `db` in place of its own repository if `db` is given."""
    async with AsyncExitStack() as stack:
        if db is not None:
            repository = await stack.enter_async_context(open_repository(db, create=create))
            agent = agent.replace(repository=repository)
        yield await stack.enter_async_context(agent)


def require_store(agent: Agent[Any], db: str | None) -> None:
    """Raise `invalid_argument` if the Agent's Runs would be kept only in memory."""
    if db is None and isinstance(agent.repository, MemoryRepository):
        raise invalid("This Agent keeps its Runs in memory. Name a store with --db or PURRA_DB.")
