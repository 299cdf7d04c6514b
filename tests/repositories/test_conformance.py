import pytest

from purra import MemoryRepository, SqliteRepository
from purra.testing import RepositoryConformance


class TestMemory(RepositoryConformance):
    @pytest.fixture
    def repository(self):
        return MemoryRepository()


class TestSqlite(RepositoryConformance):
    @pytest.fixture
    async def repository(self, tmp_path):
        async with SqliteRepository(tmp_path / "runs.db") as repository:
            yield repository

    @pytest.fixture
    async def peer(self, tmp_path):
        async with SqliteRepository(tmp_path / "runs.db") as peer:
            yield peer
