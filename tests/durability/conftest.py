import pytest

from purra import MemoryRepository
from purra.repositories import open_repository
from tests.repositories.plain import PlainRepository


@pytest.fixture(params=["memory", pytest.param("sqlite", marks=pytest.mark.slow), "postgres"])
def _location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_store")
    return tmp_path / "r.db" if request.param == "sqlite" else None


@pytest.fixture
async def repository(_location):
    async with open_repository(_location) if _location else MemoryRepository() as store:
        yield store


@pytest.fixture(params=[MemoryRepository, PlainRepository])
def either_repository(request):
    """One of ours, or a user's that has only the methods of release 0.1."""
    return request.param()
