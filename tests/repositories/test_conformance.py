import pytest

from purra import MemoryRepository, PostgresRepository, SqliteRepository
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


class TestPostgres(RepositoryConformance):
    @pytest.fixture
    async def repository(self, postgres_store):
        async with PostgresRepository(postgres_store) as repository:
            yield repository

    @pytest.fixture
    async def peer(self, postgres_store):
        async with PostgresRepository(postgres_store) as peer:
            yield peer
