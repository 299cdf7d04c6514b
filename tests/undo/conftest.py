import pytest

from tests.durability.conftest import _location, either_repository, repository
from tests.undo.hotel import Hotel

__all__ = ["_location", "either_repository", "repository"]


@pytest.fixture
def hotel():
    return Hotel()


@pytest.fixture
async def agent(hotel):
    async with hotel.agent() as agent:
        yield agent
