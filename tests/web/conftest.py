from contextlib import AsyncExitStack

import pytest

from purra import MemoryRepository, SqliteRepository, web
from purra.repositories import open_repository
from tests.web.service import authorize, serving


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def unopened_store(request, tmp_path):
    if request.param == "postgres":
        return open_repository(request.getfixturevalue("postgres_store"))
    return MemoryRepository() if request.param == "memory" else SqliteRepository(tmp_path / "db")


@pytest.fixture
async def store(unopened_store):
    async with unopened_store:
        yield unopened_store


@pytest.fixture
async def serve():
    """Serves an Agent, and closes both at the test's end. Ask for `store` before this."""
    async with AsyncExitStack() as stack:

        async def start(agent, **options):
            await stack.enter_async_context(agent)
            app = web.app(agent, **{"authorize": authorize} | options)
            return await stack.enter_async_context(serving(app))

        yield start
