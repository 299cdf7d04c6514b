import pytest

from tests.workflows.shop import Shop


@pytest.fixture
def shop():
    return Shop()
