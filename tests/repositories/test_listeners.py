"""A listener that misbehaves costs neither the commit nor the other listeners."""

import pytest

from purra import MemoryRepository, SqliteRepository
from purra.testing.repository_suite.steps import owned, start


@pytest.fixture(params=["memory", "sqlite"])
async def repository(request, path):
    async with MemoryRepository() if request.param == "memory" else SqliteRepository(path) as store:
        yield store


async def test_a_listener_that_raises_is_logged(repository, caplog):
    lease, heard = await start(repository), []
    repository.watch("run", lambda seq, segment: 1 / 0)
    repository.watch("run", lambda seq, segment: heard.append(seq))
    assert await repository.append(owned(lease, 1))
    assert 2 in heard
    assert "ZeroDivisionError" in caplog.text


async def test_a_listener_may_leave_while_it_is_told_and_leave_twice(repository):
    lease, heard = await start(repository), []
    leave = repository.watch("run", lambda seq, segment: leave())
    repository.watch("run", lambda seq, segment: heard.append(segment and segment.last))
    assert await repository.append(owned(lease, 1))
    leave()
    assert await repository.append(owned(lease, 2))
    assert [last for last in heard if last] == [2, 3]
