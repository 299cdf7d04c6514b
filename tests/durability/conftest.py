import pytest

from purra import MemoryRepository
from purra.repositories import open_repository


@pytest.fixture(params=["memory", pytest.param("sqlite", marks=pytest.mark.slow), "postgres"])
def _location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_store")
    return tmp_path / "r.db" if request.param == "sqlite" else None


@pytest.fixture
async def repository(_location):
    async with open_repository(_location) if _location else MemoryRepository() as store:
        yield store
