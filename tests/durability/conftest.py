import pytest

from purra import MemoryRepository, SqliteRepository


@pytest.fixture(params=["memory", "sqlite"])
async def repository(request, tmp_path):
    store = MemoryRepository() if request.param == "memory" else SqliteRepository(tmp_path / "r.db")
    async with store:
        yield store
